from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.handles.tables import backward_test, case, table_test

SHAPE, N = (3, 5), 3 * 5
INDEX = torch.tensor([[0, 1, 1, 4], [2, 2, 2, 0], [3, 0, 1, 1]])
ROWS = torch.tensor([0, 2, 2, 1])
LABELS = torch.tensor([4, 0, 2])

test_reductions = table_test(
    {
        "sum": case(torch.sum, SHAPE, flops=N - 1),
        "sum_rows": case(lambda x: x.sum(1), SHAPE, flops=3 * (5 - 1)),
        "sum_of_nothing": case(lambda x: x.sum(1), (3, 0)),
        "sum_of_integers": case(torch.sum, INDEX),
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

test_indexing = table_test(
    {
        "scatter": case(lambda x, i, s: x.scatter(1, i, s), SHAPE, INDEX, (3, 4)),
        "scatter_add": case(lambda x, i, s: x.scatter_add(1, i, s), SHAPE, INDEX, (3, 4), flops=3 * 4),
        "scatter_mean": case(lambda x, i, s: x.scatter_reduce(1, i, s, "mean"), SHAPE, INDEX, (3, 4), flops=3 * 4 + N),
        "index_add": case(lambda x, i, s: x.index_add(0, i, s), SHAPE, ROWS, (4, 5), flops=4 * 5),
        "index_put": case(lambda x, i, s: x.index_put((i,), s), SHAPE, ROWS, (5,)),
        "index_put_accumulating": case(lambda x, i, s: x.index_put((i,), s, True), SHAPE, ROWS, (5,), flops=4 * 5),
        "bags": case(nn.EmbeddingBag(5, 7, mode="mean"), INDEX, flops=3 * 4 * 7 + 3 * 7),
        "fold": case(nn.Fold((4, 5), 2), (1, 3 * 4, 12), flops=3 * 4 * 12),
    }
)

test_losses = table_test(
    {
        "mse": case(F.mse_loss, SHAPE, SHAPE, flops=2 * N + N),
        "l1_sum": case(nn.L1Loss(reduction="sum"), SHAPE, SHAPE, flops=2 * N + N - 1),
        "huber_unreduced": case(nn.HuberLoss(reduction="none"), SHAPE, SHAPE, flops=4 * N),
        "binary": case(F.binary_cross_entropy, SHAPE, SHAPE, flops=8 * N + N),
        "binary_logits": case(F.binary_cross_entropy_with_logits, SHAPE, SHAPE, (5,), flops=(6 + 1) * N + N),
        "nll": case(F.nll_loss, SHAPE, LABELS, flops=3 + 3),
        "cross_entropy": case(F.cross_entropy, SHAPE, LABELS, flops=3 * (5 * 5 - 1) + 3 + 3),
        "cross_entropy_soft": case(F.cross_entropy, SHAPE, SHAPE, flops=3 * (5 * 5 - 1) + 2 * N + 3 + 3),
        "cross_entropy_dense": case(F.cross_entropy, (3, 5, 4), INDEX, flops=12 * (5 * 5 - 1) + 12 + 12),
    }
)

test_transforms = table_test(
    {
        "fft": case(torch.fft.fft, torch.ones(3, 16, dtype=torch.cfloat), flops=3 * 5 * 16 * 4),
        "rfft": case(torch.fft.rfft, (3, 16), flops=3 * 5 * 16 * 4 // 2),
        "rfft_padded": case(partial(torch.fft.rfft, n=32), (3, 16), flops=3 * 5 * 32 * 5 // 2),
        "rfft2": case(torch.fft.rfft2, (3, 4, 16), flops=3 * 5 * 64 * 6 // 2),
        "irfft": case(torch.fft.irfft, torch.ones(3, 9, dtype=torch.cfloat), flops=3 * (5 * 16 * 4 // 2 + 16)),
    }
)

MATRICES = torch.eye(6).repeat(2, 1, 1)

test_linear_algebra = table_test(
    {
        "inverse": case(torch.linalg.inv, MATRICES, flops=2 * (2 * 6**3)),
        "cholesky": case(torch.linalg.cholesky, MATRICES, flops=2 * (6**3 // 3)),
        "determinant": case(torch.linalg.det, MATRICES, flops=2 * (2 * 6**3 // 3)),
        "solve": case(torch.linalg.solve, MATRICES, (2, 6, 5), flops=2 * (2 * 6**3 // 3 + 2 * 6**2 * 5)),
        "triangular": case(partial(torch.linalg.solve_triangular, upper=True), MATRICES, (2, 6, 5), flops=2 * 6**2 * 5),
        "qr": case(lambda x: torch.linalg.qr(x)[0], (7, 3), flops=2 * (2 * 7 * 3**2 - 2 * 3**3 // 3)),
    }
)

test_backward = backward_test(
    {
        "embedding": case(nn.Embedding(5, 7), INDEX, flops=3 * 4 * 7),
        "gather": case(lambda x, i: x.gather(1, i), SHAPE, INDEX, flops=3 * 4),
        "index": case(lambda x, i: x[i], SHAPE, ROWS, flops=4 * 5),
        "reflection": case(nn.ReflectionPad1d((1, 2)), SHAPE, flops=3 * (1 + 2)),
        "cross_entropy": case(F.cross_entropy, SHAPE, LABELS, flops=2 * 3 + 3 * (4 * 5 - 1)),
    }
)
