"""Whole models against the figures of other tools."""

import pytest
import torch
from torchvision import models

from analyzer import analyze


@pytest.mark.parametrize(
    ("name", "metric", "expected"),
    [
        ("resnet50", "macs", 4_089_184_256),  # torchvision publishes 4.089 G
        ("resnet50", "fvcore", 4_111_512_576),  # fvcore
        ("resnet50", "thop", 4_111_514_624),  # thop 0.0.31
        ("resnet18", "activations", 2_484_712),  # mmengine
        ("vit_b_16", "fvcore", 17_563_828_224 + 25 * 197 * 768 * 5),  # its products, and fvcore's term for 25 norms
    ],
)
def test_conventions(name, metric, expected):
    with torch.device("meta"):
        model, x = models.get_model(name).eval(), torch.empty(1, 3, 224, 224)
    assert analyze(model, x).total(metric) == expected
