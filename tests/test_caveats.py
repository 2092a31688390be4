"""Where the real loop differs from the modelled one, an estimate says so and does not pass for checked."""

import pytest
import torch
from torch import nn

from analyzer import estimate
from tests.nets import Net, dense
from tests.predict.speed.cards import halves


def on_4090(model, *inputs, **options):
    return estimate(model, inputs, gpu="rtx4090", **options)


def wide():
    return nn.Sequential(dense(4096, 4096, device="meta"), nn.GELU(), nn.Tanh()).half()


def said(found):
    return " ".join(found.notes), " ".join(found.time.extrapolated)


def test_a_usual_run_has_none():
    assert said(on_4090(wide(), halves(8192, 4096))) == ("", "")


def test_a_mask_that_slows_attention_gets_a_note():
    class Attend(nn.Module):
        def forward(self, x, mask=None):
            return nn.functional.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None)

    x = torch.empty(2, 8, 4096, 64, dtype=torch.float16, device="meta")
    mask = torch.empty(4096, 4096, dtype=torch.bool, device="meta")
    causal, masked = (estimate(Attend(), inputs, gpu="a100-80gb") for inputs in (x, (x, mask)))
    assert masked.ms > 1.8 * causal.ms  # half of the pairs are skipped
    assert [sum("mask as a tensor" in note for note in found.notes) for found in (causal, masked)] == [0, 1]


def test_work_on_the_cpu_is_named_and_is_no_part_of_the_mfu():
    def forward(m, x):
        on_host = x[:8].cpu().float().repeat(1024, 1)
        return m.layer(x), on_host @ on_host.T

    found = on_4090(Net(forward, layer=wide()), halves(8192, 4096))
    notes, reasons = said(found)
    assert "Most of it is matmul in the root module" in notes and "CPU" in reasons
    assert found.time.model_flops == 2 * 8192 * 4096 * 4096 and found.mfu < 1


def test_the_same_product_on_both_devices_is_timed_once():
    found = on_4090(Net(lambda m, x: (x.cpu() @ x.cpu(), x @ x)), halves(512, 512))
    assert sum(entry.flops for entry in found.time.entries) == found.time.model_flops == 2 * 512**3


@pytest.mark.parametrize("wraps", [False, True])
def test_a_compiled_model_is_estimated_as_compiled(wraps):
    model, x = wide(), halves(8192, 4096)
    asked = on_4090(model, x, compiled=True)
    found = on_4090(torch.compile(model) if wraps else (model.compile() or model), x)
    assert found.compiled and found.ms == pytest.approx(asked.ms)


def test_a_compiled_part_gets_a_note():
    model = nn.Sequential(wide(), torch.compile(wide()))
    notes, reasons = said(on_4090(model, halves(8192, 4096)))
    assert "starting with module '1'" in notes and "timed as eager" in reasons
    assert "compiled" not in " ".join(said(on_4090(model, halves(8192, 4096), compiled=True)))


def test_weights_of_torchao_do_not_pass_for_checked():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32)).bfloat16()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    notes, reasons = said(on_4090(model, torch.ones(8, 64).bfloat16()))
    assert "reads only their stored bytes" in notes and "quantized weights were measured only" in reasons


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_does_not_pass_for_checked():
    from torch.nn.attention.flex_attention import flex_attention

    notes, reasons = said(on_4090(Net(lambda m, x: flex_attention(x, x, x)), halves(4, 8, 1024, 64)))
    assert "Flex attention is timed" in notes and "flex attention" in reasons


@pytest.mark.parametrize(("layer", "size"), [(nn.Conv1d, (512,)), (nn.Conv3d, (8, 8, 8))])
def test_only_2d_convolutions_were_measured(layer, size):
    found = on_4090(layer(64, 64, 3, device="meta").half(), halves(256, 64, *size))
    assert f"no {len(size)}-D convolution" in said(found)[1]


def test_emulated_bfloat16_does_not_pass_for_float32():
    found = estimate(wide().bfloat16(), halves(8192, 4096).bfloat16(), gpu="t4")
    assert found.time.extrapolated == ("bfloat16 is emulated",)
