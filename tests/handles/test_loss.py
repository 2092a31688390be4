from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.handles.tables import backward_test, case, counts, table_test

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

STEPS, LENGTHS = torch.tensor([9, 9]), torch.tensor([3, 2])
PADDED, JOINED = torch.ones(2, 3, dtype=torch.long), torch.ones(3 + 2, dtype=torch.long)

test_ctc = table_test(
    {
        "padded": case(F.ctc_loss, (9, 2, 5), PADDED, STEPS, LENGTHS, flops=13 * 9 * (7 + 7) + 2 + 2),
        "joined": case(nn.CTCLoss(reduction="sum"), (9, 2, 5), JOINED, STEPS, LENGTHS, flops=13 * 9 * (7 + 5) + 1),
        "unbatched": case(
            lambda x, labels: F.ctc_loss(x, labels, (9,), (5,), reduction="none"), (9, 4), JOINED, flops=13 * 9 * 11
        ),
    },
    tracers=("dispatch", "jit"),
)

test_ctc_backward = backward_test(
    {"padded": case(nn.CTCLoss(reduction="none"), (9, 2, 5), PADDED, STEPS, LENGTHS, flops=2 * 13 * 9 * (7 + 7))}
)

chunked = pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss")


@chunked
@pytest.mark.parametrize(("reduction", "reducing"), [("mean", 3), ("sum", 2), ("none", 0)])
def test_chunks_do_not_change_the_linear_cross_entropy(reduction, reducing):
    def loss(x, weight, bias, labels, options):
        return F.linear_cross_entropy(x, weight, labels, linear_bias=bias, reduction=reduction, options=options)

    inputs = (3, 7), (5, 7), (5,), LABELS
    found = counts(partial(loss, options=nn.LinearCrossEntropyOptions(batch_chunk_size=2)), *inputs)
    assert (found["macs"], found["flops"]) == (N * 7, 2 * N * 7 + N + 3 * (5 * 5 - 1) + 3 + reducing)
    assert found == counts(partial(loss, options=None), *inputs, tracer="jit")


@chunked
def test_gradients_that_the_chunked_loss_makes_early_are_counted():
    def gradient(x, weight, labels):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(F.linear_cross_entropy(x, weight, labels, options=options), x)

    assert counts(gradient, (3, 7), (5, 7), LABELS)["macs"] == 2 * N * 7
