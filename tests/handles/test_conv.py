import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import DeformConv2d, deform_conv2d

from analyzer import analyze
from tests.handles.tables import backward_test, case, counts, table_test


def conv(layer, *inputs, outputs, macs, bias=False, more=0):
    added = outputs * bias
    return case(layer, *inputs, macs=macs, flops=2 * macs + added + more, thop=macs + added, activations=outputs)


test_forward = table_test(
    {
        "plain": conv(
            nn.Conv2d(3, 5, (3, 2), bias=False), (2, 3, 8, 9), outputs=2 * 5 * 6 * 8, macs=2 * 5 * 6 * 8 * 3 * 3 * 2
        ),
        "bias": conv(nn.Conv2d(3, 5, 3), (2, 3, 8, 9), outputs=2 * 5 * 6 * 7, macs=2 * 5 * 6 * 7 * 3 * 9, bias=True),
        "one_d": conv(nn.Conv1d(3, 5, 4, stride=2), (2, 3, 16), outputs=2 * 5 * 7, macs=2 * 5 * 7 * 3 * 4, bias=True),
        "three_d": conv(
            nn.Conv3d(2, 7, (1, 2, 3), bias=False), (1, 2, 3, 5, 8), outputs=7 * 3 * 4 * 6, macs=7 * 3 * 4 * 6 * 2 * 6
        ),
        "unbatched": conv(nn.Conv2d(3, 5, 3), (3, 8, 9), outputs=5 * 6 * 7, macs=5 * 6 * 7 * 3 * 9, bias=True),
        "unbatched_one_d": conv(nn.Conv1d(3, 5, 2, bias=False), (3, 8), outputs=5 * 7, macs=5 * 7 * 3 * 2),
        "grouped_dilated": conv(
            nn.Conv2d(6, 9, 3, dilation=2, groups=3, bias=False),
            (2, 6, 9, 11),
            outputs=2 * 9 * 5 * 7,
            macs=2 * 9 * 5 * 7 * (6 // 3) * 9,
        ),
        "same": conv(
            nn.Conv2d(3, 5, 3, padding="same"),
            (2, 3, 8, 7),
            outputs=2 * 5 * 8 * 7,
            macs=2 * 5 * 8 * 7 * 3 * 9,
            bias=True,
        ),
        "reflected": conv(
            nn.Conv1d(3, 5, 3, padding=1, padding_mode="reflect", bias=False),
            (2, 3, 8),
            outputs=2 * 5 * 8,
            macs=2 * 5 * 8 * 3 * 3,
        ),
        "transposed": conv(
            nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
            (2, 4, 3, 5),
            outputs=2 * 6 * 7 * 11,
            macs=2 * 4 * 3 * 5 * (6 // 2) * 9,
            bias=True,
        ),
        "transposed_unbatched": conv(
            nn.ConvTranspose1d(3, 5, 4, stride=3, bias=False), (3, 6), outputs=5 * 19, macs=3 * 6 * 5 * 4
        ),
        "time_first": conv(
            F.conv_tbc, (9, 2, 3), (4, 3, 5), (5,), outputs=6 * 2 * 5, macs=6 * 2 * 5 * 4 * 3, bias=True
        ),
        "empty_batch": conv(nn.Conv2d(3, 5, 3), (0, 3, 8, 9), outputs=0, macs=0),
        "complex": case(
            F.conv1d,
            torch.rand(2, 3, 8, dtype=torch.cfloat),
            torch.rand(5, 3, 2, dtype=torch.cfloat),
            torch.rand(5, dtype=torch.cfloat),
            macs=3 * (2 * 5 * 7 * 3 * 2),
            flops=2 * 3 * (2 * 5 * 7 * 3 * 2) + (2 * 3 * 8 + 5 * 3 * 2 + 5) + (2 + 7) * (2 * 5 * 7),
            thop=3 * (2 * 5 * 7 * 3 * 2) + 2 * (2 * 5 * 7),
            activations=3 * (2 * 5 * 7),
        ),
        "deformable": conv(
            lambda x, offset, weight, mask: deform_conv2d(x, offset, weight, mask=mask),
            (2, 4, 8, 9),
            (2, 2 * 2 * 9, 6, 7),
            (5, 4, 3, 3),
            (2, 2 * 9, 6, 7),
            outputs=2 * 5 * 6 * 7,
            macs=2 * 5 * 6 * 7 * 4 * 9,
            more=2 * 5 * 6 * 7 + (7 + 1) * (2 * 4 * 9 * 6 * 7),
        ),
    },
    category="conv",
)

test_backward = backward_test(
    {
        "bias": case(
            nn.Conv2d(3, 5, 3),
            (2, 3, 8, 9),
            macs=2 * (2 * 5 * 6 * 7 * 27),
            flops=4 * (2 * 5 * 6 * 7 * 27) + 5 * (2 * 6 * 7 - 1),
        ),
        "depthwise": case(nn.Conv2d(6, 6, 3, groups=6), (2, 6, 8, 9), macs=2 * (2 * 6 * 6 * 7 * 9)),
        "frozen": case(nn.Conv1d(3, 5, 4).requires_grad_(False), (2, 3, 9), macs=2 * 5 * 6 * 3 * 4),
        "transposed": case(
            nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 3, 5), macs=2 * (2 * 4 * 3 * 5 * 3 * 9)
        ),
        "deformable": case(DeformConv2d(3, 5, 3), (2, 3, 8, 9), (2, 18, 6, 7), macs=2 * (2 * 5 * 6 * 7 * 27)),
    }
)


def test_an_input_that_needs_no_gradient_halves_the_backward_pass():
    report = analyze(nn.Conv2d(3, 5, 3), torch.rand(2, 3, 8, 9), backward=True)
    assert report.by_phase() == {"forward": 2 * 5 * 6 * 7 * 27, "backward": 2 * 5 * 6 * 7 * 27}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (lambda: torch.ao.nn.quantized.Conv2d(4, 6, 3, groups=2), 2 * 6 * 6 * 7 * 2 * 9),
        (lambda: torch.ao.nn.intrinsic.quantized.ConvReLU2d(4, 6, 3), 2 * 6 * 6 * 7 * 4 * 9),
        (lambda: torch.ao.nn.quantized.ConvTranspose2d(4, 6, 3, stride=2), 2 * 4 * 8 * 9 * 6 * 9),
    ],
)
def test_quantized(layer, macs):
    x = torch.quantize_per_tensor(torch.rand(2, 4, 8, 9), 0.1, 0, torch.quint8)
    assert counts(layer(), x)["macs"] == macs


SMALL = st.integers(1, 3)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    groups=SMALL, c_in=SMALL, c_out=SMALL, kernel=st.tuples(SMALL, SMALL), stride=SMALL, dilation=SMALL, padding=SMALL
)
def test_equals_a_product_over_unfolded_patches(groups, c_in, c_out, kernel, stride, dilation, padding):
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}

    def unfolded(x, weight):
        patches = F.unfold(x, kernel, **geometry).unflatten(1, (groups, -1))
        return weight.reshape(groups, c_out, -1) @ patches

    shapes = (2, groups * c_in, 8, 9), (groups * c_out, c_in, *kernel)
    assert counts(lambda x, weight: F.conv2d(x, weight, groups=groups, **geometry), *shapes) == counts(
        unfolded, *shapes
    )
