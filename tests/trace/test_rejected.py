"""A call that torch rejects has no cost, and the error names its cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from analyzer import AnalysisError, analyze
from tests.nets import TRACERS, Net, torchscript

pytestmark = pytest.mark.filterwarnings("ignore")


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


HALF = torch.bfloat16
WRONG = {
    "transposed_channels": (F.conv_transpose2d, ones(1, 6, 8, 8), ones(4, 3, 2, 2)),
    "transposed_channels_1d": (F.conv_transpose1d, ones(6, 8), ones(4, 3, 2)),
    "transposed_channels_3d": (F.conv_transpose3d, ones(1, 2, 4, 4, 4), ones(4, 3, 2, 2, 2)),
    "transposed_bias": (F.conv_transpose2d, ones(1, 4, 8, 8), ones(4, 3, 2, 2), ones(4)),
    "output_padding": (lambda x, w: F.conv_transpose2d(x, w, output_padding=1), ones(1, 4, 8, 8), ones(4, 3, 2, 2)),
    "conv_bias": (F.conv2d, ones(1, 3, 8, 8), ones(4, 3, 2, 2), ones(3)),
    "conv_groups": (lambda x, w: F.conv2d(x, w, groups=2), ones(1, 6, 8, 8), ones(5, 3, 2, 2)),
    "conv_dtypes": (F.conv2d, ones(1, 3, 8, 8), ones(4, 3, 2, 2, dtype=HALF)),
    "linear_dtypes": (F.linear, ones(2, 8), ones(4, 8, dtype=HALF)),
    "linear_dtypes_with_bias": (F.linear, ones(2, 8), ones(4, 8, dtype=HALF), ones(4, dtype=HALF)),
    "linear_on_integers": (F.linear, ones(2, 8, dtype=torch.int64), ones(4, 8)),
    "mm_dtypes": (torch.mm, ones(2, 8, dtype=torch.float64), ones(8, 4)),
    "bmm_dtypes": (torch.bmm, ones(3, 2, 8), ones(3, 8, 4, dtype=HALF)),
    "einsum_dtypes": (lambda a, b: torch.einsum("ij,jk->ik", a, b), ones(2, 8), ones(8, 4, dtype=HALF)),
    "attention_dtypes": (F.scaled_dot_product_attention, ones(1, 2, 3, 4), *[ones(1, 2, 3, 4, dtype=HALF)] * 2),
    "layer_norm_dtypes": (lambda x, w: F.layer_norm(x, (8,), w), ones(2, 8), ones(8, dtype=torch.float64)),
    "batch_norm_dtypes": (F.batch_norm, ones(2, 3, 4), *[ones(3, dtype=torch.float64)] * 2),
    "softmax_of_integers": (lambda x: x.softmax(1), ones(2, 8, dtype=torch.int64)),
    "gelu_of_integers": (F.gelu, ones(2, 8, dtype=torch.int64)),
    "bilinear_of_integers": (lambda x: F.interpolate(x, 4, mode="bilinear"), ones(1, 1, 2, 2, dtype=torch.int64)),
    "integer_targets": (F.binary_cross_entropy, ones(2, 8), ones(2, 8, dtype=torch.int64)),
    "softmax_dimension": (lambda x: x.softmax(2), ones(2, 8)),
    "log_softmax_dimension": (lambda x: x.log_softmax(-3), ones(2, 8)),
    "sum_dimension": (lambda x: x.sum(2), ones(2, 8)),
    "cat_dimension": (lambda x: torch.cat([x, x], 2), ones(2, 8)),
    "cumsum_dimension": (lambda x: x.cumsum(2), ones(2, 8)),
    "sort_dimension": (lambda x: x.sort(2), ones(2, 8)),
    "glu_dimension": (lambda x: F.glu(x, 2), ones(2, 8)),
    "gelu_form": (lambda x: F.gelu(x, approximate="sigmoid"), ones(2, 8)),
    "mask_of_floats": (lambda x, mask: x.masked_fill(mask, 0), ones(2, 8), ones(2, 8)),
    "write_to_expanded": (lambda x: x.clone().expand(3, 8).add_(1), ones(1, 8)),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call(name, device):
    function, *inputs = WRONG[name]
    with pytest.raises((RuntimeError, IndexError)):
        function(*inputs)
    with pytest.raises(AnalysisError):
        analyze(Net(lambda m, *given: function(*given)), tuple(x.to(device) for x in inputs))


def test_the_error_names_the_layer_and_the_channels():
    model = nn.Sequential(nn.ConvTranspose2d(64, 3, 4, device="meta"))
    with pytest.raises(AnalysisError, match=r"'0'.*takes 64 channels, but the input has 256"):
        analyze(model, ones(1, 256, 8, 8))


def test_autocast_makes_mixed_dtypes_right():
    with torch.autocast("cpu", HALF):
        assert analyze(nn.Linear(8, 4, device="meta", dtype=HALF), ones(2, 8)).macs == 2 * 8 * 4


def test_a_half_input_to_a_float_norm_is_right():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.LayerNorm(8)).to("meta")
    assert analyze(model, ones(2, 8, dtype=HALF)).memory.outputs == 2 * 8 * 2


MISTAKES = {
    "a_shape": ((1, 3, 8, 9), r"looks like a shape; pass a tensor, such as torch.empty\(1, 3, 8, 9\)"),
    "a_shape_in_a_list": ([1, 3, 8, 9], "looks like a shape"),
    "a_size": (torch.Size([1, 3, 8, 9]), "looks like a shape"),
    "shapes": ([(1, 3, 8, 9), (1, 3, 8, 9)], "list of shapes"),
    "a_list": ([ones(1, 3, 8, 9)], "for several arguments, pass a tuple"),
    "an_array": (ones(1, 3, 8, 9).numpy(), "torch.from_numpy"),
    "one_image": (ones(8, 9, 3), r"wants them second: \[1, 3, 8, 9\]"),
    "channels_last": (ones(1, 8, 9, 3), r"channels last; torch wants them second: \[1, 3, 8, 9\]"),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", MISTAKES)
def test_a_common_mistake_in_the_inputs_is_named(name, tracer):
    inputs, advice = MISTAKES[name]
    with pytest.raises(AnalysisError, match=advice):
        analyze(nn.Sequential(nn.Conv2d(3, 4, 3)), inputs, tracer=tracer)


def test_no_advice_is_given_for_other_channels():
    with pytest.raises(AnalysisError) as caught:
        analyze(nn.Conv2d(3, 4, 3), ones(1, 5, 8, 9))
    assert "channels last" not in str(caught.value)


class ChecksItsInput(nn.Module):
    def forward(self, x):
        if x.dim() != 3:
            raise ValueError("wants three dimensions")
        return x


def square(x):
    return x @ x


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda script: script(nn.Sequential(nn.Linear(4, 5))), r"RuntimeError: .*2\D+7\D+4\D+5"),
        (lambda script: Net(lambda m, x: m.square(x), square=script(square)), r"RuntimeError: .*2\D+7\D+2\D+7"),
        (lambda script: script(ChecksItsInput()), "ValueError: wants three dimensions$"),
    ],
    ids=["module", "function", "raise"],
)
def test_an_error_inside_torchscript_names_its_cause(build, cause, device):
    with pytest.raises(AnalysisError, match=r"on inputs float32\[2, 7\]: " + cause) as caught:
        analyze(build(torchscript("script")).to(device), torch.ones(2, 7, device=device))
    assert "<--- HERE" not in str(caught.value)
