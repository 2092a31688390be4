"""The kernels of compiled inference, and the bytes that each reads and writes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from analyzer.predict.fusion import FUSED
from tests.predict.fusion.passes import compiled, floats, kernels, traffic

HALF = torch.float16
ROWS, WIDTH = 300, 40
N = ROWS * WIDTH
X, W, ROW = floats(ROWS, WIDTH), floats(WIDTH, WIDTH), floats(WIDTH)
IMAGE, PIXELS = floats(2, 5, 12, 14), 2 * 5 * 12 * 14
IDS = torch.ones(7, dtype=torch.int64)
MM = "aten::mm"


def write_a_slice(x, w):
    y = x @ w
    y[:10] = x[:10].exp()
    return y


def branch_on_a_value(x):
    y = x.exp()
    return y.sin() if (torch.arange(9, device=x.device) >= 0).all() else y


def unused_result(x):
    x.sum(1)
    return x.neg()


CASES = {
    "a chain": (lambda x, b: (x + b).relu().mul(2), [X, ROW], [(4 * N + 4 * WIDTH, 4 * N)]),
    "in place": (lambda x: (x + 1).relu_().abs_(), [X], [(4 * N, 4 * N)]),
    "an operand that is used twice": (lambda x: x * x.sigmoid(), [X], [(4 * N, 4 * N)]),
    "two results of one operand": (lambda x: (x.sin(), x.half()), [X], [(4 * N, 4 * N + 2 * N)]),
    "nothing in common": (lambda x, y: (x.sin(), y.cos()), [X, floats(ROWS, WIDTH)], [(4 * N, 4 * N)] * 2),
    "around a product": (lambda x, w: (x.exp() @ w).tanh(), [X, W], [(4 * N, 4 * N), MM, (4 * N, 4 * N)]),
    "an unused result": (unused_result, [X], [(4 * N, 4 * N)]),
    "a constant": (lambda x: x + torch.ones_like(x).tril(), [X], [(4 * N, 4 * N)]),
    "a number on the host": (lambda x: x.exp() * torch.tensor(2.0), [X], [(4 * N, 4 * N)]),
    "a slice of a formula": (lambda x: x.exp()[:, :3] + 1, [X], [(4 * ROWS * 3, 4 * ROWS * 3)]),
    "two halves": (lambda x: x[:, :20] * x[:, 20:], [X], [(4 * N, 2 * N)]),
    "an expanded operand": (lambda b: b.expand(ROWS, WIDTH).exp(), [ROW], [(4 * WIDTH, 4 * N)]),
    "a look-up": (lambda x, ids: F.embedding(ids, x) * 2, [X, IDS], [(4 * 7 * WIDTH + 8 * 7, 4 * 7 * WIDTH)]),
    "a reduction": (lambda x: x.square().sum(1).sqrt(), [X], [(4 * N, 4 * ROWS)]),
    "softmax": (lambda x: (x / 3).softmax(-1).half(), [X], [(4 * N, 2 * N)]),
    "layer norm": (lambda x, w: F.layer_norm(x + 1, [WIDTH], w), [X, ROW], [(4 * N + 4 * WIDTH, 4 * N)]),
    "a norm by hand": (lambda x: x * x.square().mean(1, True).rsqrt(), [X], [(4 * N, 4 * N)]),
    # 300 rows make 3 partial sums for each column. The result is needed before any element can be finished.
    "centred columns": (
        lambda x: x - x.sum(0),
        [X],
        [(4 * N, 4 * 3 * WIDTH), (4 * 3 * WIDTH, 4 * WIDTH), (4 * N + 4 * WIDTH, 4 * N)],
    ),
    "pooling": (lambda x: F.max_pool2d(x.relu(), 2), [IMAGE], [(4 * PIXELS, 4 * PIXELS // 4)]),
    "pooling of a sum": (
        lambda x, y: F.avg_pool2d(x + y, 2),
        [IMAGE, floats(2, 5, 12, 14)],
        [(8 * PIXELS, 4 * PIXELS), (4 * PIXELS, 4 * PIXELS // 4)],
    ),
    "padding": (lambda x: F.pad(x.exp(), (1, 2)) * 2, [X], [(4 * N, 4 * ROWS * (WIDTH + 3))]),
    "cat as a formula": (lambda x, b: torch.cat([x, b[None]]).exp(), [X, ROW], [(4 * (N + WIDTH), 4 * (N + WIDTH))]),
    "cat of many parts": (
        lambda *parts: torch.cat(parts),
        [floats(size) for size in range(1, 10)],
        [(4 * size, 4 * size) for size in range(1, 10)],
    ),
    "a write to a slice": (write_a_slice, [X, W], [MM, (4 * 10 * WIDTH, 4 * 10 * WIDTH)]),
    "a write to a weight": (lambda x: x[:10].add_(1).shape, [X], [(4 * 10 * WIDTH, 4 * 10 * WIDTH)]),
    "sorting": (lambda x: (x + 1).sort()[0] * 2, [X], [(4 * N, 4 * N), "aten::sort", (4 * N, 4 * N)]),
    "complex numbers": (lambda z: z * z, [floats(3, dtype=torch.complex64)], ["aten::mul"]),
    "a graph break": (
        branch_on_a_value,
        [X],
        [(4 * N, 4 * N), (0, 1), "aten::_local_scalar_dense", (4 * N, 4 * N)],
    ),
}


@pytest.mark.parametrize(("function", "tensors", "expected"), CASES.values(), ids=CASES)
def test_traffic(function, tensors, expected):
    assert traffic(compiled(function, *tensors)) == expected


def test_a_shared_formula_is_stored_once_it_has_five_operands():
    def residual(x, w):
        for _ in range(5):
            x = x + x.half().float() @ w
        return x

    fused = [kernel for kernel in kernels(compiled(residual, X, W)) if kernel.op.name == FUSED]
    operands_and_results = [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (2, 1)]
    assert [(len(kernel.inputs), len(kernel.outputs)) for kernel in fused] == operands_and_results


def test_a_kernel_is_on_the_node_of_its_heaviest_member():
    lifetimes = compiled(lambda x: F.layer_norm(x + 1, [WIDTH]).relu(), X)
    ((name, (kernel,)),) = ((node.op.name, node.kernels) for node in lifetimes.nodes if node.kernels)
    assert name == "aten::layer_norm"
    operators = ("aten::add", "aten::native_layer_norm", "aten::relu")
    assert kernel.op.args == {"operators": operators, "reduces": True, "elements": N}


def test_a_convolution_loses_its_bias_and_turns_channels_last():
    model = nn.Sequential(nn.Conv2d(5, 6, 3), nn.BatchNorm2d(6), nn.ReLU()).eval()
    lifetimes = compiled(model, IMAGE, autocast=HALF)
    weights, outputs = 6 * 5 * 3 * 3, 2 * 6 * 10 * 12
    casts = [(4 * weights, 2 * weights), (4 * PIXELS, 2 * PIXELS)]
    assert traffic(lifetimes) == [*casts, "aten::convolution", (2 * outputs + 4 * 6 * 5, 2 * outputs)]
    op, (x, weight), (result,) = kernels(lifetimes)[2]
    assert op.args["bias"] is None
    assert (x.strides, weight.strides) == ((12 * 14 * 5, 1, 14 * 5, 5), (3 * 3 * 5, 1, 3 * 5, 5))
    assert result.strides == (10 * 12 * 6, 1, 12 * 6, 6)


@pytest.mark.parametrize(
    ("channels", "groups", "backward", "is_channels_last"),
    [
        (8, 1, False, True),
        (8, 8, False, True),  # depthwise
        (8, 2, False, False),
        (8, 1, True, False),  # in training, not if all are small
        (72, 1, True, True),
        (72, 2, True, False),
    ],
)
def test_layout(channels, groups, backward, is_channels_last):
    model = nn.Conv2d(channels, channels, 3, groups=groups, bias=False)
    *copies, convolution = kernels(compiled(model, floats(2, channels, 5, 7), backward=backward), "forward")[
        : 1 + is_channels_last * (1 + (groups < channels))
    ]
    assert [copy.op.name for copy in copies] == [FUSED] * len(copies)
    assert convolution.op.name == "aten::convolution"
    assert convolution.outputs[0].strides[1] == (1 if is_channels_last else 3 * 5)


def test_one_convolution_in_a_large_graph_keeps_its_layout():
    def stem_and_more(x, w):
        x = F.conv2d(x, w)
        for _ in range(80):
            x = x.sin()
        return x

    assert kernels(compiled(stem_and_more, IMAGE, floats(6, 5, 3, 3)))[0].outputs[0].strides[1] == 10 * 12
