import torch
import torch.nn.functional as F
from torch import nn

from tests.handles.tables import backward_test, case, table_test

SHAPE, N = (3, 5), 3 * 5
LABELS = torch.tensor([4, 0, 2])

test_forward = table_test(
    {
        "mse": case(F.mse_loss, SHAPE, SHAPE, flops=2 * N + N),
        "l1_sum": case(nn.L1Loss(reduction="sum"), SHAPE, SHAPE, flops=2 * N + N - 1),
        "huber_unreduced": case(nn.HuberLoss(reduction="none"), SHAPE, SHAPE, flops=4 * N),
        "binary": case(F.binary_cross_entropy, SHAPE, SHAPE, flops=8 * N + N),
        "binary_logits": case(F.binary_cross_entropy_with_logits, SHAPE, SHAPE, (5,), flops=(6 + 1) * N + N),
        "nll": case(F.nll_loss, SHAPE, LABELS, flops=3 + 3),
        "cross_entropy": case(F.cross_entropy, SHAPE, LABELS, flops=3 * (5 * 5 - 1) + 3 + 3),
        "cross_entropy_soft": case(F.cross_entropy, SHAPE, SHAPE, flops=3 * (5 * 5 - 1) + 2 * N + 3 + 3),
        "cross_entropy_dense": case(
            F.cross_entropy, (3, 5, 4), torch.randint(5, (3, 4)), flops=12 * (5 * 5 - 1) + 12 + 12
        ),
    }
)

test_backward = backward_test(
    {
        "cross_entropy": case(F.cross_entropy, SHAPE, LABELS, flops=2 * 3 + 3 * (4 * 5 - 1)),
    }
)
