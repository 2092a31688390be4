import torch
from torch import nn

from tests.handles.tables import backward_test, case, table_test

SHAPE, N = (3, 5), 3 * 5
INDEX = torch.tensor([[0, 1, 1, 4], [2, 2, 2, 0], [3, 0, 1, 1]])
ROWS = torch.tensor([0, 2, 2, 1])

test_forward = table_test(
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

test_backward = backward_test(
    {
        "embedding": case(nn.Embedding(5, 7), INDEX, flops=3 * 4 * 7),
        "gather": case(lambda x, i: x.gather(1, i), SHAPE, INDEX, flops=3 * 4),
        "index": case(lambda x, i: x[i], SHAPE, ROWS, flops=4 * 5),
        "reflection": case(nn.ReflectionPad1d((1, 2)), SHAPE, flops=3 * (1 + 2)),
    }
)
