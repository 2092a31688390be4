import pytest
import torch
from torch import nn

from analyzer.predict.speed.chip import chip_of
from analyzer.predict.speed.products import product
from analyzer.trace.isolation.process import process_restored
from tests.predict.speed.cards import CHIP, SMS, backward_demands, card, demands, floats, halves, total


def padded(m, n, k, batch=1):
    return product(batch, m, n, k, "float16", 0, CHIP).padded_flops


@pytest.mark.parametrize(
    ("function", "shapes", "macs", "elements"),
    [
        (torch.mm, [(24, 40), (40, 56)], 24 * 40 * 56, 24 * 40 + 40 * 56 + 24 * 56),
        (torch.addmm, [(56,), (24, 40), (40, 56)], 24 * 40 * 56, 56 + 24 * 40 + 40 * 56 + 24 * 56),
        (torch.bmm, [(3, 24, 40), (3, 40, 56)], 3 * 24 * 40 * 56, 3 * (24 * 40 + 40 * 56 + 24 * 56)),
        (torch.matmul, [(3, 24, 40), (40, 56)], 3 * 24 * 40 * 56, 3 * 24 * 40 + 40 * 56 + 3 * 24 * 56),
        (torch.mv, [(24, 40), (40,)], 24 * 40, 24 * 40 + 40 + 24),
        (torch.dot, [(40,), (40,)], 40, 40 + 40 + 1),
    ],
)
def test_flops_and_bytes(function, shapes, macs, elements):
    found = demands(function, *(halves(*shape) for shape in shapes))
    assert (total(found, "flops"), total(found, "bytes")) == (2 * macs, 2 * elements)
    assert total(found, "padded_flops") > 2 * macs


def test_a_complex_product_is_four_real_ones():
    found = demands(torch.mm, floats(24, 40, dtype=torch.complex64), floats(40, 56, dtype=torch.complex64))
    assert total(found, "flops") == 4 * 2 * 24 * 40 * 56


def test_the_backward_pass_has_a_product_for_each_operand():
    found = backward_demands("mm", torch.mm, halves(24, 40), halves(40, 56))
    assert [demand.flops for demand in found if demand.flops] == [2 * 24 * 40 * 56] * 2


def test_whole_waves_of_whole_tiles_waste_almost_nothing():
    m, n, k = 256 * SMS, 128 * 3, 16384
    assert 1 <= padded(m, n, k) / (2 * m * n * k) < 1.02


def test_rows_within_a_tile_are_free_and_one_more_starts_a_wave():
    full = padded(256 * SMS, 128, 256)
    assert padded(256 * SMS - 7, 128, 256) == full
    assert padded(256 * SMS + 1, 128, 256) > 1.1 * full


def test_a_small_product_holds_the_whole_chip():
    assert padded(8, 8, 64, batch=1) == padded(8, 8, 64, batch=SMS) == padded(8, 8, 64, batch=SMS + 1) / 2


def test_a_small_result_is_split_along_a_long_contraction():
    assert padded(64, 64, 2**16) < 1.5 * 2 * 64 * 64 * 2**16


def test_a_product_and_its_transpose_are_alike():
    assert padded(3000, 72, 520) == padded(72, 3000, 520)


def test_rows_that_are_not_a_multiple_of_16_bytes_take_other_kernels():
    def family(k, n):
        return demands(torch.mm, halves(25, k), halves(k, n))[0].family

    assert family(40, 56) == family(48, 64) != family(41, 56) == family(40, 57)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8"])
def test_it_runs_at_the_peak_of_its_dtype(dtype):
    a, b = (floats(*shape, dtype=getattr(torch, dtype)) for shape in ((24, 40), (40, 56)))
    (found,) = demands(torch._int_mm if dtype == "int8" else torch.mm, a, b)
    assert (found.dtype, found.flops) == (dtype, 2 * 24 * 40 * 56)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_matmul", [False, True])
@pytest.mark.parametrize("in_cudnn", [False, True])
def test_tf32_follows_torchs_flags(in_matmul, in_cudnn, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    layers = [(nn.Linear(8, 16), (3, 8)), (nn.Conv2d(8, 16, 3), (2, 8, 5, 6)), (nn.GRU(8, 16), (5, 3, 8))]
    with process_restored(lambda: False):
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = in_matmul, in_cudnn
        units = [{d.dtype for d in demands(layer, torch.ones(shape)) if d.flops} for layer, shape in layers]
    assert units == [{"tf32" if allowed else "float32"} for allowed in (in_matmul, in_cudnn, in_cudnn)]


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no grouped product")
@pytest.mark.parametrize(("capability", "launches"), [(8.0, 4), (9.0, 1)])
def test_each_row_goes_through_one_expert(capability, launches):
    rows, experts = floats(96, 32, dtype=torch.bfloat16), floats(4, 32, 48, dtype=torch.bfloat16)
    found = demands(torch._grouped_mm, rows, experts, floats(4, dtype=torch.int32), gpu=card(capability=capability))
    assert (total(found, "flops"), total(found, "launches")) == (2 * 96 * 32 * 48, launches)
    assert total(found, "bytes") == 2 * (96 * 32 + 4 * 32 * 48 + 96 * 48) + 4 * 4


def test_more_multiprocessors_leave_more_of_them_idle():
    small, large = (product(1, 8, 8, 64, "float16", 0, chip_of(card(sms=sms))) for sms in (SMS, 3 * SMS))
    assert large.padded_flops == 3 * small.padded_flops
