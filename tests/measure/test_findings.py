import pytest

from analyzer import Gpu
from analyzer.measure.card import Card
from analyzer.measure.findings import Measurements, calibration_of
from analyzer.measure.rates import Rate

MIB = 2**20
CARD = Card("Card", 2**34, (8, 0), 100, 4 * MIB, hertz=1e9, bandwidth=5e11, watts=250, held=100 * MIB, load=0)
LIKE = Gpu("like", "1GiB", peak_flops={"fp32": "10T", "tf32": "50T", "fp16": "100T", "bf16": "100T"}, bandwidth="1T")


def calibrated(card=CARD, like=LIKE, outside=700 * MIB, **changes):
    given = {"tensor": 70e12, "float32": 8e12, "memory": 9e11} | changes
    rates = {
        name: Rate(rate, 1, 2**30) if isinstance(rate, float) else rate for name, rate in given.items() if rate != "-"
    }
    return calibration_of(card, Measurements(rates, 5.5, outside), like)


def test_shares_are_of_the_datasheet_and_the_rest_is_the_cards():
    gpu, _, warnings = calibrated()
    assert (gpu.efficiency, gpu.launch_us, warnings) == ({"tensor": 0.7, "float32": 0.8, "memory": 0.9}, 5.5, ())
    assert (gpu.name, gpu.memory, gpu.sms, gpu.watts, gpu.context) == ("Card", 2**34, 100, 250, (700 - 100) * MIB)
    assert (gpu.peak_flops["bfloat16"], gpu.bandwidth) == (100e12, 1e12)


def test_a_card_that_beats_its_datasheet_gets_a_higher_peak():
    gpu, remarks, _ = calibrated(tensor=110e12, memory=1.05e12)
    assert (gpu.efficiency, gpu.bandwidth) == ({"tensor": 1, "float32": 0.8, "memory": 1}, 1.05e12)
    peaks = [gpu.peak_flops[dtype] for dtype in ("float32", "tf32", "float16", "bfloat16")]
    assert peaks == pytest.approx([10e12, 55e12, 110e12, 110e12])
    assert "110.0 TFLOP/s, above the peak of 100.0 TFLOP/s" in " ".join(remarks)


def test_an_unknown_card_has_the_peaks_of_its_architecture():
    gpu, remarks, _ = calibrated(like=None, tensor=150e12, memory=4e11)
    assert (gpu.peak_flops["bfloat16"], gpu.peak_flops["float32"]) == (100 * 1e9 * 2048, 100 * 1e9 * 128)
    assert gpu.efficiency == pytest.approx({"tensor": 150 / 204.8, "float32": 8 / 12.8, "memory": 4 / 5}, abs=1e-4)
    assert "100 multiprocessors x 1 GHz" in " ".join(remarks)


@pytest.mark.parametrize(
    ("capability", "tensor", "halves"),
    [((15, 0), 70e12, ["float16", "bfloat16"]), ((7, 5), 70e12, ["float16"]), ((6, 1), "-", [])],
)
def test_without_a_peak_the_measured_rates_stand_for_it(capability, tensor, halves):
    card = CARD._replace(capability=capability, hertz=None, bandwidth=None)
    gpu, remarks, warnings = calibrated(card, like=None, tensor=tensor)
    assert (gpu.peak_flops, gpu.bandwidth, warnings) == ({"float32": 8e12} | dict.fromkeys(halves, 70e12), 9e11, ())
    assert set(gpu.efficiency.values()) == {1} and "No peak is known" in remarks[-1]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"memory": 2e12}, "2,000 GB/s, which is impossible beside a peak of 1,000 GB/s"),
        ({"memory": 1e9}, "impossible beside a peak"),
        ({"memory": 1e15, "like": None, "card": CARD._replace(bandwidth=None)}, "impossible for any GPU"),
        ({"memory": None}, "too little free memory"),
        ({"memory": Rate(9e11, 1, 8 * MIB)}, "too little free memory"),
    ],
)
def test_a_rate_that_cannot_be_right_is_not_stored(changes, warning):
    gpu, _, warnings = calibrated(**changes, tensor=90e12)
    assert list(gpu.efficiency) == ["tensor", "float32"] and gpu.bandwidth in (1e12, None)
    assert warning in warnings[0]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"card": CARD._replace(load=0.6)}, "60% busy"),
        ({"tensor": 20e12}, "only 20% of its peak"),
        ({"tensor": Rate(70e12, 1.6, 8192)}, "varied by 60%"),
        ({"card": CARD._replace(capability=(8, 9))}, "another architecture"),
    ],
)
def test_a_doubtful_rate_comes_with_a_warning(changes, warning):
    gpu, _, [found] = calibrated(**changes)
    assert "tensor" in gpu.efficiency and warning in found


@pytest.mark.parametrize("outside", [0, 9000 * MIB])
def test_other_programs_memory_is_not_taken_for_the_context(outside):
    gpu, _, [warning] = calibrated(CARD._replace(held=None), outside=outside)
    assert gpu.context == LIKE.context and "It is left at" in warning
