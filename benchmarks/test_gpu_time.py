"""Predicted times beside a few dozen published ones, against drift. Only the quantized runs are in a fit."""

import json
import statistics

import pytest
import torch

from analyzer import Estimate, estimate
from analyzer.cli import main
from benchmarks.prediction import decoding
from benchmarks.prediction.runs import FineTuning, NeuSight, Timm

pytestmark = pytest.mark.filterwarnings("ignore")


def timm(name, batch, channels_last=False, trains=False):
    return Timm(name, 224, batch, channels_last, trains)


def gpt2_large(batch, trains=False):
    config = {"model_type": "gpt2", "n_embd": 1280, "n_head": 20, "n_layer": 36}
    return NeuSight("gpt2_large", json.dumps(config), 1024, batch, trains)


def bert_large(batch, trains=False):
    config = {"model_type": "bert", "hidden_size": 1024, "intermediate_size": 4096}
    config |= {"num_attention_heads": 16, "num_hidden_layers": 24}
    return NeuSight("bert_large", json.dumps(config), 512, batch, trains)


# Each row is a GPU, a workload, and the milliseconds of its step.
PUBLISHED = {
    # Measured by Ross Wightman: github.com/huggingface/pytorch-image-models, results/, commit aa4b5850.
    "inference": [
        ("rtx3090", timm("resnet18", 1024), 110.57),
        ("rtx3090", timm("resnext50_32x4d", 1024, channels_last=True), 326.53),
        ("rtx3090", timm("mobilenetv2_100", 1024), 118.65),
        ("rtx3090", timm("beit_base_patch16_224", 1024), 671.669),
        ("rtx4090", timm("resnet50", 1024), 237.959),
        ("rtx4090", timm("resnet50", 512, channels_last=True), 100.61),
        ("rtx4090", timm("efficientnet_b0", 512, channels_last=True), 52.064),
        ("rtx4090", timm("mnasnet_100", 1024), 81.741),
        ("rtx5090", timm("seresnet50", 1024), 184.924),
        ("rtx5090", timm("efficientnet_b0", 1024), 77.07),
        ("rtx5090", timm("beit_base_patch16_224", 1024), 290.975),
    ],
    "compiled": [
        ("rtx4090", timm("resnet18", 1024), 41.035),
        ("rtx4090", timm("mobilenetv2_100", 1024), 62.827),
        ("rtx4090", timm("beit_base_patch16_224", 1024), 310.803),
        ("rtx5090", timm("resnet50", 1024), 82.556),
        ("rtx5090", timm("efficientnet_b0", 1024), 56.135),
    ],
    "training": [
        ("rtx3090", timm("resnet18", 512, trains=True), 184.877),
        ("rtx3090", timm("resnet50", 512, channels_last=True, trains=True), 419.528),
        ("rtx3090", timm("mobilenetv2_100", 512, trains=True), 278.633),
        ("rtx3090", timm("mnasnet_100", 512, channels_last=True, trains=True), 173.976),
        ("rtx3090", timm("beit_base_patch16_224", 192, trains=True), 534.776),
    ],
    # Measured by NeuSight's authors: github.com/sitar-lab/NeuSight, scripts/asplos/, commit 6945927d.
    "float32": [
        ("t4", bert_large(8), 694.46),
        ("t4", gpt2_large(4), 2505.22),
        ("v100-pcie", bert_large(16), 518.26),
        ("v100-pcie", bert_large(8, trains=True), 841.12),
        ("a100-40gb-pcie", gpt2_large(8), 1084.73),
        ("a100-80gb-pcie", bert_large(8, trains=True), 716.22),
    ],
    # From the tokens a second that fms-acceleration's authors measured:
    # github.com/foundation-model-stack/fms-acceleration, scripts/benchmarks/refs/, commit 876e2ed6.
    "fine-tuning": [
        ("a100-80gb", FineTuning("SantaCoder", 8, lora=False), 890),
        ("a100-80gb", FineTuning("Mistral-7B", 4, lora=False), 5350),
        ("a100-80gb", FineTuning("Mistral-7B", 8, lora=True), 9770),
    ],
}


@pytest.fixture
def flags():
    before = torch.backends.cuda.matmul.allow_tf32
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = before


@pytest.mark.parametrize("kind", PUBLISHED)
def test_beside_published_times(kind, flags, show):
    errors, outside = [], 0
    for gpu, workload, ms in PUBLISHED[kind]:
        flags.allow_tf32 = "matmul" in workload.tf32
        found = estimate(**workload.arguments(), gpu=gpu, training=workload.training, compiled=kind == "compiled")
        errors.append(abs(found.ms / ms - 1))
        outside += not found.ms_range[0] <= ms <= found.ms_range[1]
        show(f"{workload.name}, {kind}, {gpu}: {found.ms:,.1f} ms for a published {ms:,.1f}, {found.ms / ms - 1:+.1%}")
    assert statistics.median(errors) <= (0.15 if kind == "training" else 0.08)  # an older torch ran the training
    assert max(errors) <= (0.1 if kind == "fine-tuning" else 0.25)
    assert outside <= max(1, len(errors) // 5)


@pytest.mark.parametrize("run", decoding.PUBLISHED, ids=lambda run: f"{run.model}-{run.scheme}")
def test_beside_gpt_fast(run, tmp_path, show, pytestconfig):
    if "70" in run.model and not pytestconfig.getoption("zoo"):
        pytest.skip("the large model runs with --zoo")
    config, saved = tmp_path / "config.json", tmp_path / "estimate.json"
    config.write_text(json.dumps(decoding.CONFIGS[run.model]), encoding="utf-8")
    options = f"--gpu {decoding.GPU} --seq {decoding.PROMPT} --generate {decoding.NEW_TOKENS} --compile"
    main(["estimate", str(config), *options.split(), "--quantize", run.scheme, "-o", str(saved)])
    found = Estimate.load(saved)
    assert found.fits == (run.tokens_per_second is not None)
    if found.fits:
        show(f"{run.model}, {run.scheme}: {found.tokens_per_second:.1f} tokens/s, published {run.tokens_per_second}")
        assert found.tokens_per_second == pytest.approx(run.tokens_per_second, rel=0.15)
