"""The mmengine and fvcore names beside the originals. Times are shown, and only the counts are asserted."""

import logging

import pytest
import torch
from torch import nn

from analyzer import FlopAnalyzer, complexity_stats_table, get_model_complexity_info
from benchmarks.timing import beside, medians

pytestmark = pytest.mark.timing
models = pytest.importorskip("torchvision.models")

NAMES = ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0"]


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("name", NAMES)
def test_flop_analyzer_beside_fvcore(name, show):
    fvcore = pytest.importorskip("fvcore.nn")
    model, image = models.get_model(name).eval(), torch.ones(1, 3, 224, 224)
    runs = {
        "ours": lambda: FlopAnalyzer(model, image).total(),
        "fvcore": lambda: fvcore.FlopCountAnalysis(model, image).total(),
    }
    assert runs["ours"]() == runs["fvcore"]()
    show(f"FlopAnalyzer, {name}: {beside(medians(runs, warmups=0, repeats=15))}")


@pytest.mark.parametrize("name", NAMES)
def test_complexity_info_beside_mmengine(name, show):
    mmengine = pytest.importorskip("mmengine.analysis")
    model = models.get_model(name).eval()
    runs = {
        "ours": lambda: get_model_complexity_info(model, (3, 224, 224))["flops"],
        "mmengine": lambda: mmengine.get_model_complexity_info(model, (3, 224, 224))["flops"],
    }
    assert runs["ours"]() == runs["mmengine"]()
    show(f"get_model_complexity_info, {name}: {beside(medians(runs, warmups=0, repeats=15))}")


@pytest.mark.parametrize("modules", [1_000, 10_000])
def test_table_beside_its_trace(modules, show):
    blocks = modules // 10
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))) for _ in range(blocks)))
    flops = FlopAnalyzer(model, torch.ones(1, 4))
    rows = 1 + blocks * (1 + 9 * 3)  # the root, the blocks, and each layer with its weight and bias
    assert len(complexity_stats_table(flops).splitlines()) == rows + 4
    runs = {"table": lambda: complexity_stats_table(flops), "trace": lambda: flops.copy().total()}
    seconds = medians(runs, repeats=3, warmups=0)
    show(f"{modules:,} modules: {beside(seconds)}; {seconds['table'] / rows * 1e6:.1f} us a row")
