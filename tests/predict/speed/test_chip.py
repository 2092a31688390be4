import pytest

from analyzer import Gpu
from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import PEAK_DTYPES
from analyzer.predict.speed.chip import chip_of, has_rates
from tests.predict.speed.cards import card


def sparse(capability=8.0, **peaks):
    return chip_of(Gpu("mine", "24GiB", capability=capability, peak_flops=peaks, bandwidth="1TB/s"))


@pytest.mark.parametrize(
    ("name", "dtype", "unit"),
    [
        ("h100", "float32", "float32"),
        ("h100", "complex64", "float32"),
        ("h100", "float64", "float64"),
        ("h100", "complex128", "float64"),
        ("h100", "bfloat16", "bfloat16"),
        ("h100", "float8_e4m3fn", "float8"),
        ("h100", "float4_e2m1fn_x2", "float16"),
        ("b200", "float4_e2m1fn_x2", "float4"),
        ("a100-40gb", "float8_e5m2", "float16"),
        ("t4", "int8", "int8"),
        ("t4", "bfloat16", "float32"),
        ("v100", "int8", "float16"),
        ("p100", "float16", "float32"),
        ("p4", "int8", "float32"),
    ],
)
def test_a_dtype_runs_on_the_hardware_that_the_generation_has(name, dtype, unit):
    assert chip_of(GPUS[name]).unit(dtype) == unit


def test_tf32_takes_both_the_flag_and_the_hardware():
    ampere, volta = (chip_of(GPUS[name], frozenset({"conv"})) for name in ("a100-40gb", "v100"))
    assert [ampere.unit("float32", use) for use in ("conv", "matmul", "rnn")] == ["tf32", "float32", "float32"]
    assert volta.unit("float32", "conv") == "float32"


@pytest.mark.parametrize("name", ["v100", "t4", "a100-40gb", "a40", "l40s", "h100"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_peak_gives_the_rest_of_a_professional_cards_datasheet(name, dtype):
    real = GPUS[name]
    chip = sparse(real.capability, **{dtype: real.peak_flops[dtype]})
    assert {key: chip.peaks[key] for key in real.peak_flops} == pytest.approx(dict(real.peak_flops), rel=0.05)
    assert chip.sms == pytest.approx(real.sms, rel=0.5)


@pytest.mark.parametrize("dtype", PEAK_DTYPES)
def test_a_peak_that_is_given_is_used_even_without_a_capability(dtype):
    assert sparse(**{dtype: "123T"}).peaks[dtype] == 123e12


def test_a_multiprocessors_lanes_give_the_clock():
    assert chip_of(card()).cycles == 1.28e12 / (2 * 64)
    assert chip_of(card(capability=8.6)).cycles == 1.28e12 / (2 * 128)


@pytest.mark.parametrize("name", GPUS)
def test_a_built_in_gpus_figures_imply_a_real_clock(name):
    chip = chip_of(GPUS[name])
    assert 1e9 < chip.cycles / chip.sms < 3e9


def test_float64_is_fast_only_on_chips_for_science():
    assert chip_of(GPUS["a100-40gb"]).peaks["float64"] == 19.5e12  # in its tensor cores
    assert chip_of(GPUS["rtx4090"]).peaks["float64"] == 82.6e12 / 64


def test_a_time_takes_a_peak_and_the_bandwidth():
    assert [has_rates(gpu) for gpu in (card(), card(bandwidth=None), card(peak_flops=None))] == [True, False, False]
