"""The buffers of a compiled pass, and what it keeps for the backward pass."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import loop_memory
from analyzer.predict.training import Training
from tests.predict.fusion.passes import as_compiled, compiled, floats, kernels, peak, traced, traffic

ROWS, WIDTH = 96, 40
N = ROWS * WIDTH
X, W = floats(ROWS, WIDTH), floats(WIDTH, WIDTH)
TARGETS = torch.ones(ROWS, dtype=torch.int64)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: x.sin().cos().exp(), 4 * N),
        (lambda x, w: (x @ w).relu(), 4 * N),  # written over the product
        (lambda x, w: (x @ w).half(), 4 * N + 2 * N),
        (lambda x, w: (x @ w).flip(0), 2 * 4 * N),  # another thread may still need the element
        (lambda x, w: (x @ w).relu() @ w @ w, 2 * 4 * N),
        (lambda x, w: (x @ w).softmax(1).sum(1), 4 * N + 4 * ROWS),
    ],
)
def test_peak(function, expected):
    assert peak(compiled(function, X, W)) == expected


def mlp(x, w):
    return F.gelu(x @ w) @ w


SAVED = {
    "a chain is computed again from its start": (lambda x, w: (x @ w).sin().cos().exp(), 4 * N),
    "a chain from a weight needs nothing": (lambda x, w: x.sin().cos() + w.sum(), 0),
    "ReLU keeps a mask": (lambda x, w: (x @ w).relu(), N),
    "unless a product needs its result": (lambda x, w: (x @ w).relu() @ w, 4 * N),
    "dropout keeps a mask": (lambda x, w: F.dropout(x @ w, 0.1), N),
    "the operand of a product is kept": (mlp, 2 * 4 * N),
    "a gate keeps its two inputs and its result": (lambda x, w: (F.silu(x @ w) * (x @ w.T)) @ w, 3 * 4 * N),
    "a norm keeps its input and statistics": (lambda x, w: F.layer_norm(x @ w, [WIDTH]), 4 * N + 2 * 4 * ROWS),
    "a checkpoint keeps its input": (lambda x, w: checkpoint(mlp, x @ w, w, use_reentrant=False), 4 * N),
}


@pytest.mark.parametrize(("function", "expected"), SAVED.values(), ids=SAVED)
def test_saved(function, expected):
    assert sum(compiled(function, X, W, backward=True).saved.values()) == expected


def test_cross_entropy_keeps_the_narrow_logits():
    def loss(x, w, targets):
        return F.cross_entropy((x.half() @ w.half()).float(), targets)

    casts, statistics, count = 2 * (N + WIDTH**2), 2 * 4 * ROWS, 4
    assert sum(compiled(loss, X, W, TARGETS, backward=True).saved.values()) == casts + 2 * N + statistics + count


def test_pooling_keeps_a_byte_for_each_maximum():
    lifetimes = compiled(lambda x: F.max_pool2d(x, 2), floats(2, 3, 10, 14), backward=True)
    assert sum(lifetimes.saved.values()) == 2 * 3 * 5 * 7


def test_what_is_computed_again_is_part_of_the_backward_kernel():
    lifetimes = compiled(lambda x, w: (x @ w).sin().exp(), X, W, backward=True)
    assert traffic(lifetimes, "backward") == [(4 * N, 4 * N), "aten::mm", "aten::mm"]
    assert {"aten::sin", "aten::exp", "aten::cos"} <= set(kernels(lifetimes, "backward")[0].op.args["operators"])


def test_the_gradient_of_a_bias_is_a_generated_sum():
    lifetimes = compiled(nn.Conv2d(3, 4, 1), floats(2, 3, 5, 7), backward=True)
    (op,) = (kernel.op for kernel in kernels(lifetimes) if kernel.op.name == "aten::convolution_backward")
    assert (op.args["output_mask"], [spec.shape for spec in op.outputs]) == ((False, True, False), [(4, 3, 1, 1)])
    assert traffic(lifetimes, "backward") == [(0, 4), (4, 4 * 4), op.name]  # the loss's gradient is one number


def test_an_output_beside_the_loss_gets_a_gradient_of_zeros():
    def step(x, w, returns_logits):
        logits = x @ w
        return {"loss": logits.square().sum(), **({"logits": logits} if returns_logits else {})}

    alone, beside = (compiled(lambda x, w, r=r: step(x, w, r), X, W, backward=True) for r in (False, True))
    # The logits' gradient and those of x and w; or the logits, the zeros and that gradient. And the loss.
    assert (peak(alone), peak(beside)) == (2 * 4 * N + 4 * WIDTH**2 + 4, 3 * 4 * N + 4)


def test_so_do_logits_that_are_no_product_and_come_with_a_cache():
    def step(x, w, returns_logits):
        cache, logits = w[:1] * 2, (x @ w).exp()
        return {"cache": cache, "loss": logits.sum(), **({"logits": logits} if returns_logits else {})}

    alone, beside = (compiled(lambda x, w, r=r: step(x, w, r), X, W, backward=True) for r in (False, True))
    assert peak(beside) >= 3 * 4 * N > peak(alone)


@pytest.mark.parametrize(("accumulate", "copies"), [(1, 1), (2, 2)])
def test_all_gradients_of_a_micro_batch_exist_before_any_is_added(accumulate, copies):
    weights = [floats(1024), floats(2048)]
    graph = as_compiled(traced(lambda a, b: a.sin().sum() + b.cos().sum(), *weights, backward=True))
    memory = loop_memory(graph, Gpu("test", "1GiB"), Training(None, accumulate=accumulate))
    assert memory.peak == (1 + copies) * 4 * (1024 + 2048) + 512  # with the loss's block
