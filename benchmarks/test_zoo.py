"""Real models against independent counts: a sample of each zoo, or with --zoo all of it."""

import pytest
import torch

from analyzer import AnalysisError, FlopAnalyzer, analyze
from benchmarks import zoo
from benchmarks.oracle import reference_macs

pytestmark = pytest.mark.filterwarnings("ignore")

# For each argument of a test: the sample, and what lists them all.
SWEEPS = {
    "published": (
        [
            "alexnet",
            "mobilenet_v3_small",
            "convnext_tiny",
            "swin_v2_t",
            "inception_v3",
            "lraspp_mobilenet_v3_large",
            "s3d",
        ],
        lambda: [name for family in ("", "segmentation", "video") for name in zoo.torchvision_names(family)],
    ),
    "convolutional": (
        ["resnet18", "mnasnet0_5"],
        lambda: [name for name in zoo.torchvision_names("") if not name.startswith(("vit", "swin", "maxvit"))],
    ),
    "unpublished": (
        ["fasterrcnn_mobilenet_v3_large_320_fpn", "raft_small"],
        lambda: zoo.torchvision_names("detection") + zoo.torchvision_names("optical_flow"),
    ),
    "quantized": (["quantized_shufflenet_v2_x0_5"], lambda: zoo.torchvision_names("quantization")),
    "timm": (["beit_base_patch16_224", "cait_m36_384", "ghostnet_050", "mvitv2_base", "regnetx_002"], zoo.timm_names),
    "causal": (["gpt2", "gemma2", "mixtral", "qwen3_next", "falcon"], zoo.causal_lm_names),
    "other": (list(zoo.OTHERS), lambda: list(zoo.OTHERS)),
}


def pytest_generate_tests(metafunc):
    for argument, (sample, everything) in SWEEPS.items():
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, everything() if metafunc.config.getoption("zoo") else sample)


def whole(model, args, kwargs, **options):
    report = analyze(model, args, kwargs, **options)
    assert report.unknown_ops == {}
    return report


def counts(report):
    return [report.by_module(metric, phase=phase) for metric in ("macs", "flops") for phase in ("forward", "backward")]


def check(model, args, kwargs, backward=True, reference=None):
    report = whole(model, args, kwargs)
    assert report.macs == reference_macs(reference or model, args, kwargs)
    assert whole(model, args, kwargs, device="cuda").macs == report.macs
    if backward:
        step, on_cuda = (whole(model, args, kwargs, backward=True, device=device) for device in (None, "cuda"))
        assert step.total(phase="forward") == report.macs
        assert counts(on_cuda) == counts(step)


def test_torchvision_publishes_the_same_macs(published):
    import torchvision

    for weights in torchvision.models.get_model_weights(published):
        model, args, kwargs = zoo.torchvision_model(published, weights=weights)
        assert round(whole(model, args, kwargs).macs / 1e9, 3) == weights.meta["_ops"], weights
    step, on_cuda = (whole(model, args, kwargs, backward=True, device=device) for device in (None, "cuda"))
    assert counts(on_cuda) == counts(step)


def test_jit_equals_fvcore_and_dispatch(convolutional):
    from fvcore.nn import FlopCountAnalysis

    model, args, _ = zoo.torchvision_model(convolutional, "cpu")
    ours = FlopAnalyzer(model, args, tracer="jit")
    with torch.no_grad():
        assert ours.by_module() == FlopCountAnalysis(model, args).by_module()
    assert ours.unknown_ops() == {}
    assert dict(ours.by_module()) == analyze(model, args).by_module("fvcore")


def test_torchvision_detection_and_flow(unpublished):
    check(*zoo.torchvision_model(unpublished), backward=unpublished.startswith("raft"))


def test_torchvision_quantized(quantized):
    plain = zoo.torchvision_model(quantized.removeprefix("quantized_"))
    assert whole(*zoo.torchvision_model(quantized)).macs == reference_macs(*plain)


def test_timm(timm):
    call = zoo.timm_model(timm)
    check(*call)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = whole(*call).macs
    assert under_autocast == whole(*call).macs


def test_causal_lm(causal):
    try:
        model, args, kwargs = zoo.causal_lm(causal)
    except Exception as error:
        pytest.skip(f"transformers cannot build {causal} from its default config: {type(error).__name__}")
    try:
        analyze(model, args, kwargs)
    except AnalysisError as error:
        assert "needs values" not in str(error)
        with pytest.raises(type(error.__cause__)):
            reference_macs(model, args, kwargs)
        pytest.skip(f"{causal} does not run from its default config")
    needs_values = causal in ("jetmoe", "xlm", "xlnet")  # under torch's counter
    real = zoo.causal_lm(causal, "cpu")[0] if needs_values else None
    writes_saved_tensors = causal in ("rwkv", "xlstm")  # in eval mode, so autograd refuses them
    check(model, args, kwargs, backward=not writes_saved_tensors, reference=real)


def test_other_architectures(other):
    check(*zoo.OTHERS[other]())


def test_qwen2_vl():
    """It reads its token ids, so the independent count needs real weights, and so a small one."""
    model, args, kwargs = zoo.qwen2_vl("cpu", small=True)
    assert whole(*zoo.qwen2_vl("meta", small=True)).macs == reference_macs(model, args, kwargs)
    whole(*zoo.qwen2_vl("meta"), backward=True)
