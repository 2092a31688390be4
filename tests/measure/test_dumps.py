import json
import re
import weakref
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

from analyzer import AnalysisError, dump_activations
from tests.nets import torchscript

X = torch.arange(21.0).view(3, 7) - 10


def load(folder, entry):
    return torch.load(folder / entry["file"], weights_only=True)


def read_index(folder):
    return json.loads((folder / "index.json").read_text(), parse_constant=pytest.fail)


def hooked(model, *inputs):
    seen = []
    for name, module in model.named_modules():
        if isinstance(module, (nn.Linear, nn.Conv2d)):
            module.register_forward_hook(lambda _, __, output, name=name: seen.append((name, output.clone())))
    with torch.no_grad():
        model(*inputs)
    return seen


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: torchvision.models.resnet18().eval(), (1, 3, 32, 32)),
        (lambda: nn.Sequential(nn.Linear(7, 9), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(9, 2)), (3, 7)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval(), (2, 5, 8)),
        (lambda: nn.Sequential(*[nn.Linear(7, 7)] * 3), (3, 7)),
    ],
)
def test_dumps_equal_what_a_forward_hook_sees(tmp_path, build, shape):
    model, x = build(), torch.randn(shape)
    index = dump_activations(model, x, tmp_path)
    expected = hooked(model, x)
    assert expected
    assert index == read_index(tmp_path)
    assert len(list(tmp_path.iterdir())) == len(expected) + 1
    for at, (entry, (name, tensor)) in enumerate(zip(index["entries"], expected, strict=True)):
        assert (entry["module"], entry["call"]) == (name, [name for name, _ in expected[:at]].count(name))
        assert torch.equal(load(tmp_path, entry), tensor)
        assert (entry["min"], entry["max"]) == (tensor.min().item(), tensor.max().item())
        assert entry["mean"] == pytest.approx(tensor.double().mean().item())


def test_the_index_keeps_its_stored_format(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.MaxPool1d(7, return_indices=True))
    model[0].spare = nn.Identity()
    dump_activations(model, X, tmp_path, layers=[nn.Identity, nn.MaxPool1d])
    assert read_index(tmp_path) == json.loads(Path(__file__).with_name("index_v1.json").read_text())


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        (nn.ReLU, ["1.1"]),
        ("Linear", ["0", "1.0"]),
        (["1.*", "nn.Conv2d"], ["1.0", "1.1"]),
        (["1", "?.0"], ["1.0", "1"]),
        ("", [""]),
        (re.compile(r"0$"), ["0", "1.0"]),
        ("alias", ["0"]),
    ],
)
def test_choosing_layers(tmp_path, layers, names):
    model = nn.Sequential(nn.Linear(7, 5), nn.Sequential(nn.Linear(5, 2), nn.ReLU()))
    model.alias, model.forward = model[0], lambda x: model[1](model.alias(x))
    assert [entry["module"] for entry in dump_activations(model, X, tmp_path, layers=layers)["entries"]] == names


def test_no_name_leads_outside_or_onto_another(tmp_path):
    names = ["../x", "/x", "..", "a", "A", "a\\..\\b", "nul", "x" * 400, "x" * 401, "\x00\n", "層", "w[0]", "\udc80"]
    model = nn.Sequential()
    model._modules.update({name: nn.Linear(7, 7) for name in names})
    folder = tmp_path / "deep" / "dump"
    entries = dump_activations(model, X, folder)["entries"]
    assert [entry["module"] for entry in read_index(folder)["entries"]] == names
    assert len({entry["file"].casefold() for entry in entries}) == len(names)
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {folder / name for name in ("index.json", *(entry["file"] for entry in entries))}
    assert [entry["module"] for entry in dump_activations(model, X, tmp_path / "b", layers="w[0]")["entries"]] == [
        "w[0]"
    ]


ALIVE = []


def test_no_output_is_kept(tmp_path):
    class Watched(nn.Linear):
        def forward(self, x):
            assert sum(ref() is not None for ref in ALIVE) <= 1  # the input
            ALIVE.append(weakref.ref(output := super().forward(x)))
            return output

    assert len(dump_activations(nn.Sequential(*(Watched(7, 7) for _ in range(6))), X, tmp_path)["entries"]) == 6


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_layers_that_cannot_be_seen_are_named(tmp_path):
    with pytest.warns(UserWarning, match="Nothing was dumped.*'0'"):
        index = dump_activations(torchscript("script")(nn.Sequential(nn.Linear(7, 5))), X, tmp_path)
    assert (index["entries"], index["missing"]) == ([], ["0"])


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / ".hidden").write_text("mine")
    with pytest.raises(AnalysisError, match="is not empty"):
        dump_activations(nn.Linear(7, 5), X, tmp_path)
    with pytest.raises(AnalysisError, match=r"cannot use .* as a directory"):
        dump_activations(nn.Linear(7, 5), X, tmp_path / ".hidden")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(".hidden", "mine")]


@pytest.mark.parametrize(
    ("device", "layers", "message"),
    [
        ("meta", nn.Linear, "meta device"),
        ("cpu", "layer1.0.cnv*", "did you mean 'layer1.0.conv"),
        ("cpu", ["fc", "Conv2D"], "did you mean 'Conv2d'"),
        ("cpu", nn.GRU, r"layers=\(GRU\) chooses nothing"),
        ("cpu", [3], "takes names and subclasses"),
    ],
)
def test_a_refusal_makes_no_directory(tmp_path, device, layers, message):
    with torch.device(device):
        model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 2)
    with pytest.raises(AnalysisError, match=message):
        dump_activations(model, torch.ones(2, 3, 32, 32), tmp_path / "dump", layers=layers)
    assert not list(tmp_path.iterdir())


def test_a_model_that_fails_leaves_what_came_before(tmp_path):
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(6, 2))
    with pytest.raises(AnalysisError, match="forward failed in module '1'"):
        dump_activations(model, X, tmp_path)
    index = read_index(tmp_path)
    assert (index["complete"], index["missing"]) == (False, ["1"])
    assert [torch.equal(load(tmp_path, entry), model[0](X)) for entry in index["entries"]] == [True]


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(28, "No space"), AnalysisError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failed_write_is_reported_though_the_model_catches_errors(tmp_path, monkeypatch, error, raised):
    class Forgiving(nn.Sequential):
        def forward(self, x):
            try:
                return super().forward(x)
            except Exception:
                return x

    def save(value, stream, save=torch.save):
        if "00001" in stream.name:
            raise error
        save(value, stream)

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(raised):
        dump_activations(Forgiving(nn.Linear(7, 5), nn.Linear(5, 2)), X, tmp_path)
    index = read_index(tmp_path)
    assert (index["complete"], [entry["module"] for entry in index["entries"]]) == (False, ["0"])


@pytest.mark.gpu
def test_files_from_a_gpu_load_without_one(tmp_path):
    (entry,) = dump_activations(nn.Linear(7, 5).cuda(), X.cuda(), tmp_path)["entries"]
    assert load(tmp_path, entry).device.type == "cpu"
