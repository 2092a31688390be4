import inspect

import pytest
import torch
import torch.nn.functional as F

from analyzer.predict.speed.attention import Attention, attention
from tests.predict.speed.cards import CHIP, SMS, backward_demands, card, demands, floats, halves, total


def attend(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


def operands(queries, keys, make=halves):
    return make(2, 3, queries, 64), make(2, 3, keys, 64), make(2, 3, keys, 64)


def launch(heads=SMS, queries=1024, keys=1024, widths=(64, 64), is_causal=False):
    return attention("any", Attention(heads, queries, keys, widths, is_causal, "float16"), 0, CHIP)


@pytest.mark.parametrize("make", [halves, floats])
def test_it_has_two_products_and_stores_no_scores(make):
    found = demands(attend(), *operands(384, 640, make))
    assert total(found, "flops") == 2 * 2 * 3 * 384 * 640 * (64 + 64)
    elements = 2 * 3 * (384 + 640 + 640 + 384) * 64
    assert total(found, "bytes") == pytest.approx(elements * make(1).element_size(), rel=0.02)  # and a sum for each row


def test_the_backward_pass_has_five_products():
    found = backward_demands("scaled_dot_product_attention", attend(), *operands(384, 640))
    assert total(found, "flops") == 5 * 2 * 2 * 3 * 384 * 640 * 64


@pytest.mark.parametrize(("queries", "keys"), [(384, 384), (200, 700), (700, 200), (1, 1)])
def test_a_causal_mask_leaves_the_pairs_of_torchs_triangle(queries, keys):
    found = launch(3, queries, keys, (40, 24), is_causal=True)
    assert found.flops == 2 * 3 * int(torch.ones(queries, keys).tril().sum()) * (40 + 24) <= found.padded_flops


def test_a_causal_mask_skips_almost_half_of_a_long_sequence_and_little_of_a_short_one():
    def share(length):
        causal, full = (demands(attend(is_causal=flag), *operands(length, length)) for flag in (True, False))
        return total(causal, "padded_flops") / total(full, "padded_flops")

    assert 0.5 < share(16640) < 0.52
    assert share(64) > 0.9


def test_a_mask_that_is_a_tensor_is_read_and_skips_nothing():
    plain = demands(attend(), *operands(384, 640))
    masked = demands(attend(), *operands(384, 640), halves(2, 3, 384, 640))
    assert total(masked, "flops") == total(plain, "flops")
    assert total(masked, "bytes") - total(plain, "bytes") == pytest.approx(2 * 2 * 3 * 384 * 640, rel=0.01)


def test_whole_tiles_waste_nothing_and_one_more_token_takes_another():
    whole = launch()
    assert whole.padded_flops == whole.flops == launch(queries=1020, keys=1020).padded_flops
    assert launch(queries=1025).padded_flops > 1.05 * whole.flops
    assert launch(keys=1025).padded_flops > 1.02 * whole.flops


def test_one_more_block_than_a_wave_takes_a_second_wave():
    assert launch(SMS + 1, queries=64).padded_flops == 2 * launch(SMS, queries=64).padded_flops


def test_a_decoding_step_reads_shared_keys_once():
    found = demands(attend(enable_gqa=True), halves(2, 8, 1, 64), halves(2, 2, 4096, 64), halves(2, 2, 4096, 64))
    assert total(found, "flops") == 2 * 2 * 8 * 4096 * (64 + 64)
    assert total(found, "bytes") == pytest.approx(2 * 2 * 2 * 4096 * (64 + 64), rel=0.01)


@pytest.mark.parametrize(("before", "after"), [(-1, -1), (-1, 0), (256, 0), (100, 30), (-1, 30), (9000, 0)])
def test_packed_sequences_skip_what_their_window_leaves_out(before, after):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if "window_size" not in inspect.signature(varlen.varlen_attn).parameters:
        pytest.skip("this torch takes no window")
    length, heads = 2048, 8

    def packed(x):
        ends = torch.tensor([0, length, 2 * length], dtype=torch.int32, device=x.device)
        return varlen.varlen_attn(x, x, x, ends, ends, length, length, window_size=(before, after))

    [found] = (demand for demand in demands(packed, halves(2 * length, heads, 64)) if demand.flops)
    seen = torch.ones(length, length).triu(-before if before >= 0 else -length).tril(after if after >= 0 else length)
    assert found.flops == 2 * 2 * heads * int(seen.sum()) * (64 + 64)
    assert found.flops <= found.padded_flops < 3 * found.flops  # a narrow band leaves much of its tiles unused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backward", [False, True])
def test_flex_attention_skips_what_its_block_mask_rules_out(backward):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, window = 2048, 256
    mask = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < window), None, None, length, length, device="cpu")
    inputs = operands(length, length)
    found = demands(lambda *x: flex_attention(*x, block_mask=mask.to(x[0].device)), *inputs, backward=backward)
    (kernel,) = (demand for demand in found if demand.family == "flash attention" + " backward" * backward)
    pairs = length * window - window * (window - 1) // 2
    assert kernel.flops == (5 if backward else 2) * 2 * 2 * 3 * pairs * 64
    assert kernel.elements == pytest.approx(2 * 3 * 128 * 128 * mask.to_dense().sum().item(), rel=0.05)


def test_only_flash_attention_fills_the_chip_with_few_heads():
    (flash,) = demands(attend(), *operands(1, 4096))
    (masked,) = demands(lambda *x: attend(attn_mask=x[3])(*x[:3]), *operands(1, 4096), halves(2, 3, 1, 4096))
    assert (flash.busy, masked.busy) == (1, 2 * 3 / SMS)


@pytest.mark.parametrize(("capability", "share"), [(8.9, 1), (9.0, 0.6), (10.0, 0.3), (12.0, 1)])
def test_torchs_kernel_reaches_only_a_share_of_newer_tensor_cores(capability, share):
    heads = [halves(2, 5, 512, 64)] * 3
    (ampere,) = demands(F.scaled_dot_product_attention, *heads)
    (newer,) = demands(F.scaled_dot_product_attention, *heads, gpu=card(capability=capability))
    assert (newer.flops, newer.padded_flops) == (ampere.flops, pytest.approx(ampere.padded_flops / share))
