from functools import partial

import torch
import torch.nn.functional as F

from tests.handles.tables import case, table_test

SHAPE, N = (3, 5), 3 * 5

test_forward = table_test(
    {
        "sum": case(torch.sum, SHAPE, flops=N - 1),
        "sum_rows": case(lambda x: x.sum(1), SHAPE, flops=3 * (5 - 1)),
        "sum_of_nothing": case(lambda x: x.sum(1), (3, 0)),
        "sum_of_integers": case(torch.sum, torch.arange(5)),
        "max": case(lambda x: x.max(0)[0], SHAPE, flops=5 * (3 - 1)),
        "mean": case(lambda x: x.mean(1), SHAPE, flops=N),
        "variance": case(lambda x: x.var(1), SHAPE, flops=4 * N),
        "deviation": case(lambda x: x.std(1), SHAPE, flops=4 * N + 3),
        "logsumexp": case(lambda x: x.logsumexp(1), SHAPE, flops=4 * N),
        "cumsum": case(lambda x: x.cumsum(1), SHAPE, flops=3 * (5 - 1)),
        "norm": case(lambda x: x.norm(dim=1), SHAPE, flops=2 * N),
        "norm_1": case(partial(torch.linalg.vector_norm, ord=1, dim=1), SHAPE, flops=2 * N - 3),
        "norm_3": case(partial(torch.linalg.norm, ord=3, dim=1), SHAPE, flops=3 * N),
        "normalize": case(F.normalize, SHAPE, flops=2 * N + 3 + N),
        "distances": case(torch.cdist, (3, 7), (5, 7), flops=3 * (3 * 5 * 7)),
        "distances_by_product": case(
            torch.cdist,
            (30, 7),
            (5, 7),
            macs=30 * 5 * 7,
            flops=2 * 30 * 5 * 7 + 2 * (30 + 5) * 7 + 5 * 30 * 5,
            activations=30 * 5,
            category="matmul",
        ),
    }
)
