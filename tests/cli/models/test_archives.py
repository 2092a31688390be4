import pickle
import zipfile

import pytest
import torch
from torch import nn

from tests.nets import torchscript


class Noted:
    """Says whether it was unpickled."""

    loads = 0

    def __init__(self):
        self.state = 1

    def __setstate__(self, state):
        Noted.loads += 1


@pytest.fixture
def noted(monkeypatch):
    monkeypatch.setattr(Noted, "__module__", "builtins")  # where pickle can find it
    monkeypatch.setattr("builtins.Noted", Noted, raising=False)
    yield Noted()
    assert Noted.loads == 0


def net():
    return nn.Sequential(nn.Linear(7, 5), nn.ReLU(), nn.Linear(5, 3)).eval()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_torchscript(cli, how):
    compiled = torchscript("trace")(net(), torch.ones(1, 7)) if how == "trace" else torchscript("script")(net())
    (torchscript("freeze")(compiled) if how == "freeze" else compiled).save("net.pt")
    assert cli.report("net.pt --input 2x7").macs == 2 * (7 * 5 + 5 * 3)
    assert "--input" in cli.error("net.pt")


def test_a_pt2_brings_its_example_inputs(cli):
    program = torch.export.export(net(), (torch.ones(2, 7),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, "net.pt2")
    assert cli.report("net.pt2").by_module() == {"": 2 * 50, "0": 2 * 35, "1": 0, "2": 2 * 15}
    assert "Input: 2x7:float32" in cli.last.out
    (cli.folder / "net.pt2").rename("net.model")
    assert cli.report("net.model --batch 6").macs == cli.report("net.model --input 6x7").macs == 6 * 50
    assert "--dtype does not apply" in cli.error("net.model --dtype half")
    assert "export it again with dynamic_shapes" in cli.error("net.model --input 6x8")


def test_a_pt2_with_pickled_objects_is_not_loaded(cli, noted):
    torch.export.save(torch.export.export(net(), (torch.ones(2, 7),)), "clean.pt2")
    torch.save(((noted,), {}), "inputs.pt")
    with zipfile.ZipFile("clean.pt2") as clean, zipfile.ZipFile("net.pt2", "w") as changed:
        for name in clean.namelist():
            changed.writestr(
                name, (cli.folder / "inputs.pt").read_bytes() if "ample_inputs" in name else clean.read(name)
            )
    assert "holds pickled objects" in cli.error("net.pt2")


def test_checkpoints_are_not_unpickled(cli, noted):
    torch.save(net().state_dict(), "weights.pth")
    torch.save({"model": net().state_dict(), "extra": noted}, "checkpoint")
    torch.save(noted, "legacy.pt", _use_new_zipfile_serialization=False)
    (cli.folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    for name in ("weights.pth", "checkpoint", "legacy.pt", "model.safetensors"):
        assert "state_dict or checkpoint" in (line := cli.error(name)) and "file.py:function" in line


def test_a_whole_pickled_model_is_named_and_not_unpickled(cli, noted):
    model = net()
    model.extra = noted
    torch.save(model, "whole.pt")
    torch.save({"epoch": 3, "model": model}, "inside.ckpt")
    torch.save(model, "legacy", _use_new_zipfile_serialization=False)
    (cli.folder / "plain.pkl").write_bytes(pickle.dumps(model))
    for name in ("whole.pt", "inside.ckpt", "legacy", "plain.pkl"):
        assert "whole pickled model" in (line := cli.error(name)) and "weights_only=False" in line


@pytest.mark.parametrize("name", ["net.onnx", "NET.ONNX", "net.bin"])
def test_onnx_is_named_with_what_is_supported(cli, name):
    (cli.folder / name).write_bytes(b"\x08\x08\x12\x07pytorch\x1a\x052.6.0")
    assert "ONNX file, which is not supported" in (line := cli.error(name)) and ".pt2" in line


def test_other_files(cli):
    torch.save(net().state_dict(), "whole.pt")
    (cli.folder / "cut.pt").write_bytes((cli.folder / "whole.pt").read_bytes()[:200])
    cli.write("folder/notes.txt", "hello")
    assert "damaged or incomplete" in cli.error("cut.pt")
    assert "is not a TorchScript file" in cli.error("folder/notes.txt")
    assert "no config.json" in cli.error("./folder")
    assert "no file named 'absent.pt2'" in cli.error("absent.pt2")
    assert "write hf:some-org/some-model" in cli.error("some-org/some-model")
