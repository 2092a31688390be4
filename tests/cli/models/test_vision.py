import sys

import pytest
import torch

torchvision = pytest.importorskip("torchvision")


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, *_, **__: pytest.fail(f"fetched {url}"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet18", (1, 3, 224, 224)),
        ("regnet_y_400mf", (1, 3, 224, 224)),
        ("inception_v3", (1, 3, 299, 299)),
        ("googlenet", (1, 3, 224, 224)),
        ("vit_h_14", (1, 3, 518, 518)),
        ("fcn_resnet50", (1, 3, 520, 520)),
        ("r3d_18", (1, 3, 16, 112, 112)),
        ("raft_small", (1, 3, 512, 512)),
        ("ssdlite320_mobilenet_v3_large", (3, 320, 320)),
    ],
)
def test_the_default_input_gives_torchvisions_published_figures(cli, name, shape):
    report, published = cli.report(name), torchvision.models.get_model_weights(name).DEFAULT.meta
    assert report.inputs[0].shape == shape
    assert (round(report.macs / 1e9, 3), report.params) == (published["_ops"], published["num_params"])
    assert ("real weights" in cli.last.err) == name.startswith("ssd")
    assert any("weights are random" in note for note in report.notes) == name.startswith("ssd")


def test_a_model_of_one_size_is_built_for_the_size_asked(cli):
    tokens, width = (320 // 32) ** 2 + 1, 768
    macs = (tokens - 1) * 3 * 32 * 32 * width + 12 * (12 * tokens * width**2 + 2 * tokens**2 * width) + width * 1000
    assert cli.report("ViT-B-32 --resolution 320").macs == macs
    assert cli.report("torchvision:vit_b_32 --input 2x3x320x320").macs == 2 * macs
    pytest.importorskip("timm")
    assert cli.report("timm:vit_base_patch32_224 --resolution 320").macs == macs


def test_timm_keeps_a_model_that_interpolates_its_positions(cli):
    pytest.importorskip("timm")
    vit, added = "timm:vit_tiny_patch16_224 --arg depth=1", (20 * 20 - 14 * 14) * 192
    plain = cli.report(vit)
    assert cli.report(f"{vit} --resolution 320 --arg dynamic_img_size=true").params == plain.params
    rebuilt = cli.report(f"{vit} --resolution 320")
    assert rebuilt.params == plain.params + added and "built for the size asked" in rebuilt.notes[-1]
    assert cli.report(f"{vit} --arg img_size=320").macs == rebuilt.macs


def test_arguments_reach_the_builder_and_the_default_input(cli):
    params = 11_689_512 - 990 * (512 + 1)
    assert cli.report("resnet18 --arg num_classes=10").params == params
    assert cli.report("vit_b_32 --arg image_size=64").inputs[0].shape == (1, 3, 64, 64)
    assert "num_clases" in cli.error("resnet18 --arg num_clases=10")
    assert "did you mean 'num_classes'" in cli.error("ssdlite320_mobilenet_v3_large --arg num_clases=10")
    assert "would load weights" in cli.error("resnet18 --arg weights=DEFAULT")
    pytest.importorskip("timm")
    gray = cli.report("timm:resnet18 --arg num_classes=10 --arg in_chans=1")
    assert (gray.params, gray.inputs[0].shape) == (params - 2 * 64 * 7 * 7, (1, 1, 224, 224))
    assert "would load weights" in cli.error("timm:resnet18 --arg pretrained=true")


def test_a_detector_trains_on_targets(cli):
    phases = cli.report("ssdlite320_mobilenet_v3_large --train --batch 2").by_phase()
    assert 1.9 < phases["backward"] / phases["forward"] <= 2


def test_timm_takes_its_input_from_the_pretrained_config(cli):
    pytest.importorskip("timm")
    assert cli.report("timm:resnet18.a1_in1k").macs == cli.report("resnet18").macs
    assert cli.report("timm:efficientnet_b3").inputs[0].shape == (1, 3, 288, 288)
    assert "did you mean 'resnet18'" in cli.error("timm:resnett18")
    assert "'resnet18.a1_in1k'" in cli.error("timm:resnet18.a9")


def test_bad_names_and_options(cli):
    assert "did you mean 'resnet50'" in cli.error("resnt50")
    assert "--seq does not apply" in cli.error("resnet18 --seq 8")
    assert "--resolution does not apply" in cli.error("ssd300_vgg16 --resolution 500")
    assert "cannot build vit_b_16" in cli.error("vit_b_16 --resolution 100")
    assert "Try --batch 2" in cli.error("resnet18 --train --resolution 32")


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("resnet18", "torchvision", "vision"), ("timm:resnet18", "timm", "timm"), ("hf:gpt2", "transformers", "hf")],
)
def test_a_missing_extra_is_named(cli, monkeypatch, name, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"needs the '{extra}' extra: pip install {package}" in cli.error(name)
