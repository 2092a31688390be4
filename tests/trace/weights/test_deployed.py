"""Models that were frozen or optimized by TorchScript, offloaded by accelerate, or wrapped by Lightning Fabric."""

import pytest
import torch
from torch import nn

from analyzer import FlopAnalyzer, analyze, parameter_count, profile
from tests.nets import Net, torchscript

pytestmark = pytest.mark.filterwarnings("ignore")
QUICKLY = {"repeats": 1, "peak_flops": 1e11, "bandwidth": 1e10}


def test_a_frozen_model_keeps_its_parameters():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 4 * 5, 7)).eval(), torch.rand(2, 3, 6, 7)
    frozen = torchscript("freeze")(torchscript("script")(model))
    report, params = analyze(frozen, x), 8 * 27 + 8 + 160 * 7 + 7
    assert (report.params, report.trainable_params, report.memory.params) == (params, 0, 4 * params)
    assert parameter_count(frozen)[""] == analyze(frozen.eval(), x).params == params
    for notes in (report.notes, analyze(nn.Sequential(frozen), x).notes):
        assert any("Freezing folds batch norms" in note for note in notes)


def test_a_frozen_recurrent_layer_keeps_its_parameters():
    x = torch.rand(5, 1, 16)
    frozen = torchscript("freeze")(torchscript("trace")(nn.LSTM(16, 32).eval(), x))
    assert analyze(frozen, x).params == 4 * 32 * (16 + 32 + 2)


def test_constants_that_are_not_counted_get_a_note():
    partly_frozen = torchscript("freeze")(torchscript("script")(nn.Linear(7, 5).eval()), preserved_attrs=["training"])
    assert "leaves out 40 floating-point numbers" in analyze(partly_frozen, torch.rand(7)).notes[0]


@pytest.mark.parametrize("how", ["trace", "script"])
def test_an_optimized_model_that_broadcasts(how):
    excite = pytest.importorskip("torchvision.ops").SqueezeExcitation(16, 4)
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), excite, nn.Conv2d(16, 8, 1)).eval(), torch.rand(1, 3, 6, 7)
    scripted = torchscript("script")(model) if how == "script" else torchscript("trace")(model, x)
    report = analyze(torchscript("optimize_for_inference")(scripted), x)
    assert (report.macs, report.unknown_ops) == (20 * (16 * 27 + 8 * 16) + 2 * 16 * 4, {})


@pytest.mark.parametrize("how", ["script", "trace"])
def test_resnet18_optimized_for_inference(how):
    model, x = pytest.importorskip("torchvision.models").resnet18().eval(), torch.rand(1, 3, 224, 224)
    scripted = torchscript("script")(model) if how == "script" else torchscript("trace")(model, x)
    optimized = torchscript("optimize_for_inference")(scripted)
    before = optimized(x)
    report = analyze(optimized, x)
    assert (round(report.macs / 1e9, 3), report.unknown_ops) == (1.814, {})  # as torchvision publishes
    # Each batch norm's weight and bias became the bias of its convolution.
    channels = sum(module.num_features for module in model.modules() if isinstance(module, nn.BatchNorm2d))
    assert report.params == sum(weight.numel() for weight in model.parameters()) - channels
    assert torch.equal(optimized(x), before)


@pytest.mark.parametrize(
    ("activation", "flops"), [(nn.ReLU(), 1), (nn.ReLU6(), 2), (nn.Hardsigmoid(), 4), (nn.Hardswish(True), 5)], ids=str
)
def test_activations_that_were_optimized(activation, flops):
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), activation, nn.Conv2d(16, 8, 1)).eval(), torch.rand(1, 3, 6, 7)
    report = analyze(torchscript("optimize_for_inference")(torchscript("script")(model)), x)
    assert (report.macs, report.unknown_ops) == (20 * (16 * 27 + 8 * 16), {})
    assert report.flops == 2 * report.macs + 20 * (16 + 8) + 20 * 16 * flops


def test_an_optimized_model_inside_another():
    x = torch.rand(1, 3, 4, 6, 7)
    optimized = torchscript("optimize_for_inference")(torchscript("trace")(nn.Conv3d(3, 16, 3).eval(), x))
    model = nn.Sequential(optimized, nn.Flatten(), nn.Linear(16 * 40, 2))
    wanted = {"": 16 * 40 * (81 + 2), "0": 16 * 40 * 81, "1": 0, "2": 16 * 40 * 2}
    assert analyze(model, x).by_module() == FlopAnalyzer(model, x).by_module() == wanted
    assert profile(model, x, **QUICKLY).report.by_module() == wanted


@pytest.fixture(params=["cpu", "disk"])
def offload(request, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    if request.param == "cpu":
        return lambda model: accelerate.cpu_offload(model, torch.device("cpu"))
    return lambda model: accelerate.disk_offload(model, tmp_path, torch.device("cpu"))


def two_layers():
    return nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 5))


PARAMS, MACS = 13 * 20 + 21 * 5, 3 * (12 * 20 + 20 * 5)


def test_an_offloaded_model(offload, tmp_path):
    model, x = offload(two_layers()), torch.rand(3, 12)
    before = model(x)
    report = analyze(model, x, backward=True)
    assert (report.params, report.memory.params) == (PARAMS, 4 * PARAMS)
    assert report.by_phase() == {"forward": MACS, "backward": 2 * MACS - 3 * 12 * 20}
    notes = ["Some weights are offloaded. The memory is that of the model with all of them loaded."]
    if any(tmp_path.iterdir()):
        notes.append("Offloading wrote each weight to a file of its own, so tied ones may count more than once.")
    assert list(report.notes) == notes
    assert FlopAnalyzer(model, x).total() == profile(model, x, **QUICKLY).report.macs == MACS
    assert model[0].weight.is_meta and torch.equal(model(x), before)


def test_an_offloaded_model_that_needs_its_weights(offload):
    model = offload(Net(lambda m, x: m.head(x[: 1 + int(m.gate(x).sum() < 1e9)]), gate=two_layers(), head=two_layers()))
    assert analyze(model, torch.rand(3, 12)).by_module()["head"] == MACS * 2 // 3


def test_a_write_to_an_offloaded_weight_does_not_reach_the_store():
    class Decays(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.5)
            return super().forward(x)[: 1 + int(self.weight.sum() < 1e9)]

    model = pytest.importorskip("accelerate").cpu_offload(nn.Sequential(Decays(12, 5)), torch.device("cpu"))
    stored = model[0]._hf_hook.weights_map["weight"]
    before = stored.clone()
    analyze(model, torch.rand(3, 12))
    profile(model, torch.rand(3, 12), **QUICKLY)
    assert torch.equal(stored, before)


@pytest.mark.parametrize("last", [nn.Identity(), Net(lambda m, x: x[x > 0])], ids=["on_stand_ins", "for_real"])
def test_tied_weights_stay_tied_when_offloaded(last):
    model = nn.Sequential(nn.Embedding(50, 12), nn.Linear(12, 50, bias=False), last)
    model[1].weight = model[0].weight
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    report = analyze(model, torch.tensor([1, 2]))
    assert (report.params, report.memory.params) == (50 * 12, 4 * 50 * 12)


def test_tied_embeddings_of_transformers_stay_tied_on_disk(tmp_path):
    library = pytest.importorskip("transformers")
    model = library.GPT2LMHeadModel(library.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20)).eval()
    params = sum(weight.numel() for weight in model.parameters())
    pytest.importorskip("accelerate").disk_offload(model, tmp_path, torch.device("cpu"))
    report = analyze(model, torch.tensor([[1, 2]]))
    assert (report.params, report.memory.params) == (params, 4 * params)
    assert any("tied ones may count more than once" in note for note in report.notes)


def test_a_model_spread_by_a_device_map(tmp_path):
    places = {"0": "cpu", "1": "cpu", "2": "disk"}
    model = pytest.importorskip("accelerate").dispatch_model(two_layers(), places, offload_dir=tmp_path)
    report = analyze(model, torch.rand(3, 12))
    assert (report.params, report.macs) == (PARAMS, MACS)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_model_wrapped_by_fabric(precision):
    fabric = pytest.importorskip("lightning_fabric").Fabric(accelerator="cpu", precision=precision)
    model, x = fabric.setup_module(two_layers()), torch.rand(3, 12)
    report = analyze(model, x, backward=True)
    assert (report.params, report.total(phase="forward"), report.unknown_ops) == (PARAMS, MACS, {})
    assert report.total(phase="backward") == 2 * MACS - 3 * 12 * 20
    assert FlopAnalyzer(model, x).total() == profile(model, x, **QUICKLY).report.macs == MACS
    fabric.backward(model(x).sum())
    assert all(weight.grad is not None for weight in model.parameters())
