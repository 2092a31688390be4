"""Real models, beside fvcore, mmengine and published figures."""

from collections import Counter

import pytest
import torch

import analyzer
from analyzer import ActivationAnalyzer, FlopAnalyzer, get_model_complexity_info

models = pytest.importorskip("torchvision.models")


def test_resnet18_equals_mmengine(mmengine):
    model = models.resnet18().eval()
    info = get_model_complexity_info(model, (3, 224, 224))
    assert (info["flops"], info["activations"], info["params"]) == (1_819_065_856, 2_484_712, 11_689_512)
    assert list(info.items()) == list(mmengine.get_model_complexity_info(model, (3, 224, 224)).items())


@pytest.mark.parametrize(
    ("convention", "total"), [("macs", 4_089_184_256), ("fvcore", 4_111_512_576), ("thop", 4_111_514_624)]
)
def test_resnet50(convention, total, resnet50):
    assert FlopAnalyzer(resnet50, torch.ones(1, 3, 224, 224), convention=convention).total() == total


@pytest.fixture(scope="module")
def resnet50():
    return models.resnet50().eval()


def test_vit_b_16_in_both_grad_modes():
    with torch.device("meta"):
        model = models.vit_b_16().eval()
    model.to_empty(device="cpu")  # spares the slow initialisation of 86M weights
    for parameter in model.parameters():
        parameter.detach().zero_()
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            flops = FlopAnalyzer(model, torch.ones(1, 3, 224, 224))
            assert (flops.total(), flops.tracer_used) == (17_582_740_224, "jit")


@pytest.mark.parametrize(
    ("name", "training"),
    [("squeezenet1_1", False), ("mobilenet_v3_small", False), ("shufflenet_v2_x0_5", False), ("resnet18", True)],
)
def test_counts_equal_fvcore(name, training, fvcore):
    model, image = models.get_model(name).train(training), torch.ones(2, 3, 64, 96)
    for ours, theirs in [
        (FlopAnalyzer(model, image), fvcore.FlopCountAnalysis(model, image)),
        (ActivationAnalyzer(model, image), fvcore.ActivationCountAnalysis(model, image)),
    ]:
        assert list(ours.by_module().items()) == list(theirs.by_module().items())
        assert ours.by_module_and_operator() == theirs.by_module_and_operator()
        # Only fvcore lists dropout in eval mode, and batch norm's count of its steps: neither is arithmetic on floats.
        steps = sum(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()) if training else 0
        assert ours.unsupported_ops() == theirs.unsupported_ops() - Counter({"aten::dropout_": 1, "aten::add_": steps})
    assert list(analyzer.parameter_count(model).items()) == list(fvcore.parameter_count(model).items())
