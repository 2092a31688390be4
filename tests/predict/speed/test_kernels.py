import pytest
import torch

from analyzer.predict.speed.kernels import UNKNOWN, rough
from handles import Cost, Op, TensorSpec
from tests.predict.speed.cards import CHIP, card, demands, floats, total

OP = Op("mylib::op", (TensorSpec((24, 40), "float16"),), (TensorSpec((24, 56), "float16"),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(40, 24).T,
        lambda x: torch.empty_like(x),
        lambda x: x[:0].sin(),
        lambda x: torch.ones(24, 40) @ torch.ones(40, 56),
    ],
    ids=["view", "allocation", "no elements", "on the host"],
)
def test_no_launch(function):
    assert demands(function, floats(24, 40)) == []


def test_an_unknown_operator_is_charged_for_its_operands():
    found = rough(OP, None, CHIP)
    assert (found.family, found.bytes, found.flops) == (UNKNOWN, 2 * 24 * (40 + 56), 0)


def test_a_handles_macs_run_at_the_peak_of_the_operands_and_its_other_flops_do_not():
    product, other = rough(OP, Cost(macs=7 * 11), CHIP), rough(OP, Cost(flops=13), CHIP)
    assert (product.flops, product.dtype, product.bytes) == (2 * 7 * 11, "float16", 2 * 24 * (40 + 56))
    assert (other.flops, other.padded_flops, other.dtype) == (0, 13, "float32")


def test_an_operator_with_only_a_handle_is_not_unknown():
    found = demands(lambda x: x.cumsum(0), floats(24, 40))
    assert total(found, "bytes") >= 4 * 2 * 24 * 40
    assert UNKNOWN not in {demand.family for demand in found}


def test_a_copy_to_the_host_is_as_slow_on_any_gpu():
    def rate(bandwidth):
        (found,) = demands(lambda x: x.cpu(), floats(24, 40), gpu=card(bandwidth=bandwidth))
        assert found.bytes == 4 * 24 * 40
        return found.busy * bandwidth

    assert rate(300e9) == pytest.approx(rate(3000e9))
    assert rate(300e9) <= 64e9  # PCIe 5.0 x16
