"""--frames, against real runs of models that are built for so many."""

import pytest
import torch

from benchmarks.oracle import reference_macs

library = pytest.importorskip("transformers")

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}


@pytest.mark.parametrize("family", ["videomae", "timesformer", "vivit"])
def test_a_model_for_one_number_of_frames_is_built_for_another(cli, family):
    cli.write("model/config.json", {"model_type": family, **SMALL, "num_frames": 8})
    model = library.AutoModel.from_config(library.AutoConfig.for_model(family, **SMALL, num_frames=4)).eval()
    report = cli.report("model --frames 4 --batch 2")
    assert report.macs == reference_macs(model, (torch.rand(2, 4, 3, 32, 32),), {})
    assert report.params == model.num_parameters() and "built for 4" in cli.last.err
    assert cli("scale model --vary frames=4,8 -o points.csv").status == 0
    assert (cli.folder / "points.csv").read_text().splitlines()[1].startswith(f"4,{report.macs // 2},")


def test_vjepa_takes_any_number(cli):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "crop_size": 32}
    sizes |= {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    cli.write("model/config.json", {"model_type": "vjepa2", **sizes})
    model = library.VJEPA2Model(library.VJEPA2Config(**sizes)).eval()
    assert cli.report("model --frames 6").macs == reference_macs(model, (torch.rand(1, 6, 3, 32, 32),), {})
    assert cli.report("model").inputs[0].shape == (1, 64, 3, 32, 32)


def test_torchvisions_video_models(cli):
    pytest.importorskip("torchvision")
    # The stem has 64 kernels of 3x3x7x7, and halves the height and the width.
    assert cli.report("r3d_18 --frames 5").total(module="stem") == 5 * 56 * 56 * 64 * (3 * 3 * 7 * 7)
    assert "builds it for 16 frames" in cli.error("mvit_v1_b --frames 4")
    assert "not known to take video" in cli.error("resnet18 --frames 4")
