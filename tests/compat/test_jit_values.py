"""Look-alike values must tell a handle what jit's own would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from analyzer import FlopAnalyzer, JitModelAnalysis
from tests.nets import Net

CASES = {
    "conv": ("aten::_convolution", nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2), (2, 4, 7, 9)),
    "unbatched": ("aten::_convolution", nn.Conv1d(4, 6, 3, dilation=2, bias=False), (4, 9)),
    "transposed": ("aten::_convolution", nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1, groups=2), (2, 4, 3, 5)),
    "defaults": ("aten::_convolution", Net(lambda m, x: F.conv3d(x, torch.ones(2, 4, 1, 2, 3))), (1, 4, 3, 5, 6)),
    "same padding": ("aten::_convolution_mode", nn.Conv2d(4, 6, 3, padding="same"), (2, 4, 7, 9)),
    "linear": ("aten::linear", nn.Linear(7, 5), (2, 3, 7)),
    "batch norm": ("aten::batch_norm", nn.BatchNorm1d(3, affine=False), (2, 3, 7)),
    "layer norm": ("aten::layer_norm", nn.LayerNorm((3, 7)), (2, 3, 7)),
    "einsum": ("aten::einsum", Net(lambda m, x: torch.einsum("abc,adc->adb", x, x[:, :2])), (2, 3, 7)),
    "attention": (
        "aten::scaled_dot_product_attention",
        Net(lambda m, x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
        (2, 3, 5, 8),
    ),
}


def describe(value):
    kind = value.type().kind()
    if value.isCompleteTensor():
        return kind, value.type().sizes(), value.type().dim(), value.type().dtype()
    if value.node().kind() == "prim::ListConstruct":
        return kind, [describe(item) for item in value.node().inputs()]
    return kind, value.toIValue(), value.node().mustBeNone()


@pytest.mark.parametrize("case", CASES)
def test_look_alikes_match_jit(case):
    kind, model, shape = CASES[case]
    seen = []

    def handle(inputs, outputs):
        seen.append(([describe(value) for value in inputs], [describe(value) for value in outputs]))
        return 1

    for tracer in ("jit", "dispatch"):
        assert JitModelAnalysis(model, torch.ones(shape), tracer=tracer).set_op_handle(kind, handle).total() == 1
    assert seen[1] == seen[0]


@pytest.mark.parametrize("tracer", ["jit", "dispatch"])
@pytest.mark.parametrize("case", ["conv", "unbatched", "transposed", "linear", "batch norm", "layer norm", "einsum"])
def test_fvcores_own_handles_run(case, tracer, fvcore):
    _, model, shape = CASES[case]
    theirs = fvcore.FlopCountAnalysis(model, torch.ones(shape))
    ours = FlopAnalyzer(model, torch.ones(shape), tracer=tracer).clear_op_handles().set_op_handle(**theirs._op_handles)
    assert ours.by_operator() == theirs.by_operator() != {}
