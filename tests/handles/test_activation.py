import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.handles.tables import backward_test, case, counts, table_test

SHAPE, N = (3, 5, 4), 3 * 5 * 4

# layer: flops per element, forward and backward
EACH = {
    "relu": (nn.ReLU(), 1, 1),
    "sigmoid": (nn.Sigmoid(), 1, 3),
    "tanh": (nn.Tanh(), 1, 3),
    "relu6": (nn.ReLU6(), 2, 1),
    "silu": (nn.SiLU(), 2, 6),
    "softplus": (nn.Softplus(), 2, 2),
    "elu": (nn.ELU(), 3, 3),
    "selu": (nn.SELU(), 3, 3),
    "log_sigmoid": (nn.LogSigmoid(), 3, 3),
    "hardsigmoid": (nn.Hardsigmoid(), 4, 1),
    "mish": (nn.Mish(), 4, 10),
    "hardswish": (nn.Hardswish(), 5, 3),
    "gelu": (nn.GELU(), 5, 11),
    "gelu_tanh": (nn.GELU("tanh"), 8, 18),
}

test_forward = table_test(
    {
        **{name: case(layer, SHAPE, flops=each * N) for name, (layer, each, _) in EACH.items()},
        "in_place": case(lambda x: x.clone().relu_(), SHAPE, flops=N),
        "integers": case(torch.relu, torch.arange(5)),
        "leaky": case(nn.LeakyReLU(), SHAPE, flops=2 * N, thop=N),
        "prelu": case(nn.PReLU(5), SHAPE, flops=2 * N),
        "glu": case(nn.GLU(), SHAPE, flops=2 * (3 * 5 * 2)),
        "softmax": case(nn.Softmax(1), SHAPE, flops=3 * 4 * (5 * 5 - 2), thop=3 * 4 * (2 * 5 - 1)),
        "softmax_special": case(
            lambda x: torch.special.softmax(x, -1), SHAPE, flops=15 * (5 * 4 - 2), thop=15 * (2 * 4 - 1)
        ),
        "softmax_of_nothing": case(nn.Softmax(1), (3, 0)),
        "log_softmax": case(nn.LogSoftmax(0), SHAPE, flops=5 * 4 * (5 * 3 - 1)),
    },
    category="activation",
)

test_backward = backward_test(
    {
        **{name: case(layer, SHAPE, flops=each * N) for name, (layer, _, each) in EACH.items()},
        "softmax": case(nn.Softmax(1), SHAPE, flops=3 * 4 * (4 * 5 - 1), thop=0),
        "log_softmax": case(nn.LogSoftmax(1), SHAPE, flops=3 * 4 * (4 * 5 - 1)),
    }
)


def softmax(x):
    exp = (x - x.amax(-1, keepdim=True)).exp()
    return exp / exp.sum(-1, keepdim=True)


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


@pytest.mark.parametrize(
    ("layer", "written_out"),
    [
        (nn.SiLU(), lambda x: x * x.sigmoid()),
        (nn.Mish(), lambda x: x * x.exp().log1p().tanh()),
        (nn.Hardswish(), lambda x: x * F.relu6(x + 3) / 6),
        (nn.Softshrink(), lambda x: x - x.clamp(-0.5, 0.5)),
        (nn.GELU(), lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
        (nn.GELU("tanh"), lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        (nn.Softmax(-1), softmax),
        (nn.LogSoftmax(-1), log_softmax),
    ],
)
def test_equal_to_the_function_written_out(layer, written_out):
    x = torch.linspace(-4, 4, N).reshape(SHAPE)
    torch.testing.assert_close(written_out(x), layer(x))
    assert counts(layer, x)["flops"] == counts(written_out, x)["flops"]
