import pytest

from analyzer.predict.catalog import GPUS
from analyzer.predict.speed import fitted
from analyzer.predict.speed.chip import chip_of
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.rates import Family, Rates, expected_efficiency, limits, overlapped, rates_of
from tests.predict.speed.cards import BANDWIDTH, CHIP, PEAKS, card


def test_each_limit_is_an_amount_over_its_rate():
    demand = Demand("any", bytes=300, elements=50, rows=7, flops=900, padded_flops=1100, busy=0.5)
    family = Family(arithmetic=0.8, memory=0.6, per_element=3, per_row=13)
    expected = 1100 / (170 * 0.8), 300 / (19 * 0.6 * 0.5), (50 * 3 + 7 * 13) / (23 * 0.5)
    assert limits(demand, family, Rates(flops=170, bandwidth=19, cycles=23)) == pytest.approx(expected)


@pytest.mark.parametrize(("power", "expected"), [(1, 3 + 4), (2, 5), (100, 4)])
def test_overlap_lies_between_the_sum_and_the_largest(power, expected):
    assert overlapped((3, 4, 0), power) == pytest.approx(expected)


def test_measured_efficiencies_scale_the_datasheet():
    rates = rates_of(card(watts=5, efficiency={"tensor": 0.7, "float32": 0.6, "memory": 0.5}), CHIP, fitted.SHARED)
    expected = {dtype: peak * (0.6 if dtype == "float32" else 0.7) for dtype, peak in PEAKS.items()}
    assert {dtype: rates[dtype].flops for dtype in PEAKS} == pytest.approx(expected)
    assert {rate.bandwidth for rate in rates.values()} == {0.5 * BANDWIDTH}


@pytest.mark.parametrize("kind", ["tensor", "float32"])
def test_a_starved_card_does_as_many_flops_as_it_has_watts_for(kind):
    def share(watts):
        gpu = card(watts=watts, peak_flops={dtype: 100 * peak for dtype, peak in PEAKS.items()})
        return expected_efficiency(gpu, chip_of(gpu))[kind]

    assert share(2) == pytest.approx(2 * share(1), rel=0.05)
    assert share(2) < share(300) < share(20_000) <= share(None) <= 1


@pytest.mark.parametrize(
    ("better", "worse"),
    [("h200", "h100"), ("h100", "h100-pcie"), ("gb200", "b200"), ("b200", "h200"), ("h100", "a100-80gb"),
     ("a100-80gb", "a100-40gb"), ("a100-80gb", "a100-80gb-pcie"), ("a100-40gb", "v100"), ("l40s", "l4"),
     ("rtx5090", "rtx4090"), ("rtx4090", "rtx3090"), ("rtx-pro-6000-workstation", "rtx-pro-6000-max-q")],
)  # fmt: skip
def test_a_card_with_a_better_datasheet_sustains_no_less(better, worse):
    first, second = (rates_of(GPUS[name], chip_of(GPUS[name]), fitted.SHARED) for name in (better, worse))
    for dtype in ("float16", "float32"):
        assert first[dtype].flops >= 0.999 * second[dtype].flops and first[dtype].bandwidth >= second[dtype].bandwidth
