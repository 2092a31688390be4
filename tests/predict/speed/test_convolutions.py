import pytest
import torch
import torch.nn.functional as F

from tests.predict.speed.cards import backward_demands, card, demands, floats, halves, total


def last(*shape):
    return halves(*shape).contiguous(memory_format=torch.channels_last)


def conv(function=F.conv2d, **options):
    return lambda x, weight, bias=None: function(x, weight, bias, **options)


CASES = {
    "dense": (conv(), (2, 16, 9, 11), (24, 16, 3, 3), 2 * 24 * 7 * 9 * 16 * 3 * 3),
    "first": (conv(stride=2, padding=3), (2, 3, 20, 24), (16, 3, 7, 7), 2 * 16 * 10 * 12 * 3 * 7 * 7),
    "1x1": (conv(), (2, 16, 9, 11), (24, 16, 1, 1), 2 * 24 * 9 * 11 * 16),
    "unaligned": (conv(dilation=2), (2, 13, 9, 11), (21, 13, 3, 3), 2 * 21 * 5 * 7 * 13 * 3 * 3),
    "grouped": (conv(groups=2), (2, 16, 9, 11), (48, 8, 3, 3), 2 * 48 * 7 * 9 * 8 * 3 * 3),
    "depthwise": (conv(groups=16), (2, 16, 9, 11), (16, 1, 5, 3), 2 * 16 * 5 * 9 * 5 * 3),
    "transposed": (conv(F.conv_transpose2d, stride=2), (2, 16, 9, 11), (16, 24, 4, 4), 2 * 16 * 9 * 11 * 24 * 4 * 4),
    "1d": (conv(F.conv1d), (2, 16, 11), (24, 16, 3), 2 * 24 * 9 * 16 * 3),
    "3d": (conv(F.conv3d), (2, 8, 5, 6, 7), (16, 8, 3, 3, 3), 2 * 16 * 3 * 4 * 5 * 8 * 3 * 3 * 3),
}


@pytest.mark.parametrize("make", [halves, floats])
@pytest.mark.parametrize(("function", "x", "weight", "macs"), CASES.values(), ids=CASES)
def test_the_backward_pass_has_the_flops_twice(function, x, weight, macs, make):
    forward = demands(function, make(*x), make(*weight))
    backward = backward_demands("conv", function, make(*x), make(*weight))
    assert (total(forward, "flops"), total(backward, "flops")) == (2 * macs, 2 * 2 * macs)
    assert all(demand.padded_flops >= demand.flops for demand in forward + backward)


def test_an_input_without_a_gradient_saves_a_pass():
    found = backward_demands("conv", lambda x, w: F.conv2d(x.detach(), w), last(2, 16, 9, 11), last(24, 16, 3, 3))
    assert total(found, "flops") == 2 * 2 * 24 * 7 * 9 * 16 * 3 * 3


def test_tensor_cores_take_the_channels_last_and_the_other_layout_is_copied():
    operands = 2 * (2 * 16 * 9 * 11 + 24 * 16 * 3 * 3 + 2 * 24 * 7 * 9)
    direct = demands(conv(), last(2, 16, 9, 11), last(24, 16, 3, 3))
    copied = demands(conv(), halves(2, 16, 9, 11), halves(24, 16, 3, 3))
    assert (total(direct, "bytes"), total(direct, "launches")) == (operands, 1)
    assert total(copied, "bytes") == operands + 2 * 2 * (2 * 16 * 9 * 11 + 24 * 16 * 3 * 3)  # not the result


def test_a_1x1_convolution_reads_either_layout_but_for_its_weights_gradient():
    x, weight, y = 2 * (2 * 16 * 8 * 11), 2 * (24 * 16), 2 * (2 * 24 * 8 * 11)
    operands = halves(2, 16, 8, 11), halves(24, 16, 1, 1)
    assert total(demands(conv(), *operands), "bytes") == x + weight + y
    assert total(backward_demands("conv", conv(), *operands), "bytes") == 2 * (x + weight + y) + 2 * (x + y)


@pytest.mark.parametrize(
    ("channels", "window", "family"),
    [
        (16, 7, "depthwise convolution"),
        (12, 7, "unaligned depthwise convolution"),
        (16, 9, "wide depthwise convolution"),
    ],
)
def test_cudnns_fast_depthwise_kernels_take_whole_vectors_and_small_windows(channels, window, family):
    (found,) = demands(conv(groups=channels), last(2, channels, 9, 11), last(channels, 1, window, window))
    assert found.family == family


def test_without_tensor_cores_no_layout_is_copied():
    pascal = card(capability=6.1, peak_flops={"float32": "5T"})
    (found,) = demands(conv(), floats(2, 16, 9, 11), floats(24, 16, 3, 3), gpu=pascal)
    assert (found.dtype, found.bytes) == ("float32", 4 * (2 * 16 * 9 * 11 + 24 * 16 * 3 * 3 + 2 * 24 * 7 * 9))


def test_a_bias_takes_another_pass_over_the_result():
    operands = last(2, 16, 9, 11), last(24, 16, 3, 3)
    plain, biased = demands(conv(), *operands), demands(conv(), *operands, halves(24))
    assert total(biased, "bytes") - total(plain, "bytes") == 2 * 2 * (2 * 24 * 7 * 9)


def test_a_stride_beyond_the_window_skips_inputs():
    found = demands(conv(stride=2), last(2, 16, 8, 12), last(24, 16, 1, 1))
    assert total(found, "bytes") == 2 * (2 * 16 * 4 * 6 + 24 * 16 + 2 * 24 * 4 * 6)


@pytest.mark.parametrize("make", [halves, last])
def test_a_depthwise_convolution_uses_no_tensor_cores_and_copies_nothing(make):
    (found,) = demands(conv(groups=16), make(2, 16, 9, 11), make(16, 1, 3, 3))
    assert (found.dtype, found.bytes) == ("float32", 2 * (2 * 16 * 9 * 11 + 16 * 3 * 3 + 2 * 16 * 7 * 9))


def test_channels_are_padded_for_the_tensor_cores():
    def padded(channels):
        return total(demands(conv(), last(8, channels, 34, 42), last(128, channels, 3, 3)), "padded_flops")

    assert padded(64) < padded(65) == padded(72)


def test_narrow_groups_leave_most_of_a_tile_empty():
    def used(groups):
        found = demands(conv(groups=groups), last(8, 256, 34, 42), last(256, 256 // groups, 3, 3))
        return total(found, "flops") / total(found, "padded_flops")

    assert used(1) > 0.9 > 0.5 > used(64)
