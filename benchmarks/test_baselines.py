"""Counts of real models against stored reports. A failure names the modules that moved."""

from pathlib import Path

import pytest

from analyzer import analyze
from analyzer.testing import assert_budget, assert_unchanged
from benchmarks import zoo

pytestmark = pytest.mark.filterwarnings("ignore")
BASELINES = Path(__file__).with_name("baselines")


def small_llama():
    return zoo.llama({**zoo.LLAMA_8B, "num_hidden_layers": 2}).train(), (), zoo.tokens(512)


MODELS = {
    "resnet50": (lambda: zoo.torchvision_model("resnet50"), {}),
    "mobilenet_v3_small": (lambda: zoo.torchvision_model("mobilenet_v3_small"), {}),
    "vit_b_16": (lambda: zoo.torchvision_model("vit_b_16"), {}),
    "resnet18_jit": (lambda: zoo.torchvision_model("resnet18", "cpu"), {"tracer": "jit"}),
    "whisper": (zoo.OTHERS["whisper"], {}),
    "llama_training": (small_llama, {"backward": True, "optimizer": "adamw"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_counts_have_not_moved(name, pytestconfig):
    build, options = MODELS[name]
    update = pytestconfig.getoption("update_baselines")
    assert_unchanged(analyze(*build(), **options), BASELINES / f"{name}.json", update=update)


def test_resnet50_is_within_its_budget():
    assert_budget(analyze(*zoo.torchvision_model("resnet50")), macs="4.2G", params="26M", peak_memory="128MiB")
