import subprocess
import sys

import pytest
import torch
from torch import nn, rand

from analyzer import analyze
from benchmarks.oracle import allocated
from tests.nets import Net, dense

X = rand(40, 6)


def mlp(**options):
    return nn.Sequential(dense(6, 50, **options), nn.ReLU(), dense(50, 3, **options))


def above_weights(memory):
    return memory.peak - memory.params - memory.buffers - memory.inputs


def test_inference():
    report = analyze(mlp(), X)
    memory = report.memory
    assert (memory.params, memory.inputs, memory.outputs) == (4 * (300 + 150), 4 * 40 * 6, 4 * 40 * 3)
    assert (memory.saved, memory.gradients, memory.optimizer) == (0, 0, 0)
    assert (above_weights(memory), memory.peak_module, memory.device) == (2 * 4 * 40 * 50, "1", "cpu")
    assert (report.modules[1].output_shapes, report.modules[1].output_bytes) == (((40, 50),), 4 * 40 * 50)


def test_views_and_in_place_results_cost_nothing():
    model = Net(lambda m, x: m.layer(x).relu_().view(-1, 10).t()[2:].mul_(2).unsqueeze_(0), layer=dense(6, 50))
    assert above_weights(analyze(model, X).memory) == 4 * 40 * 50


def test_tied_weights_count_once():
    table, head = nn.Embedding(11, 6), dense(6, 11)
    head.weight = table.weight
    memory = analyze(nn.Sequential(table, head), torch.arange(4), backward=True, optimizer="adam").memory
    assert (memory.params, memory.gradients, memory.optimizer) == (4 * 66, 4 * 66, 2 * 4 * 66)


def test_buffers_and_a_slice_as_input():
    memory = analyze(nn.BatchNorm1d(6), rand(1000, 6)[:40]).memory
    assert (memory.buffers, memory.inputs) == (2 * 4 * 6 + 8, 4 * 40 * 6)


def test_dtypes_and_autocast():
    assert above_weights(analyze(mlp(dtype=torch.bfloat16), X.bfloat16()).memory) == 2 * 2 * 40 * 50
    with torch.autocast("cpu", torch.bfloat16):
        report = analyze(mlp(), X)
    assert (report.memory.params, report.modules[1].output_bytes) == (4 * 450, 2 * 40 * 50)


def test_saved_equals_what_autograd_packs():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3), nn.GELU()
    )
    x, packed = rand(2, 3, 12, 14), {}
    report = analyze(model, x, backward=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.setdefault(t.data_ptr(), t), lambda t: t):
        model(x)
    for tensor in (x, *model.parameters(), *model.buffers()):
        packed.pop(tensor.data_ptr(), None)
    assert report.memory.saved == sum(tensor.nbytes for tensor in packed.values())
    assert report.total("saved_bytes", module="2") == 4 * 2 * 8 * 10 * 12


@pytest.mark.parametrize("name", ["sgd", "sgd-momentum", "adam", "AdamW"])
def test_optimizer_state_equals_torchs(name):
    model = mlp()
    model[0].requires_grad_(False)
    memory = analyze(model, X, backward=True, optimizer=name).memory
    assert memory.peak - memory.optimizer == analyze(model, X, backward=True).memory.peak
    if name.startswith("sgd"):
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9 * name.endswith("momentum"))
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    states = [state for states in optimizer.state.values() for key, state in states.items() if key != "step"]
    assert memory.optimizer == sum(state.nbytes for state in states)
    assert memory.gradients == 4 * 150


@pytest.mark.parametrize("backward", [False, True])
def test_meta_stand_in_and_real_runs_agree(backward):
    def build(ask, device="cpu"):
        return Net(lambda m, x: (y := m.mlp(x), ask and y.tolist())[0], mlp=mlp(device=device))

    real, stand_in, meta = (analyze(m, X, backward=backward).memory for m in (build(1), build(0), build(0, "meta")))
    assert stand_in == meta
    assert (real.peak, real.saved, real.gradients) == (meta.peak, meta.saved, meta.gradients)


def test_a_returned_cache_shows():
    transformers = pytest.importorskip("transformers")
    model = transformers.LlamaModel(
        transformers.LlamaConfig(hidden_size=16, intermediate_size=8, num_hidden_layers=6, num_attention_heads=2)
    )
    ids = torch.ones(1, 30, dtype=torch.long)
    kept, dropped = (analyze(model.eval(), ids, {"use_cache": use}).memory for use in (True, False))
    assert kept.outputs - dropped.outputs == 6 * 2 * 30 * 16 * 4
    assert kept.peak > dropped.peak


def test_unfused_attention_holds_its_scores():
    model = Net(lambda m, x: nn.functional.scaled_dot_product_attention(x, x, x))
    fused = analyze(model, rand(1, 2, 500, 8))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        unfused = analyze(model, rand(1, 2, 500, 8))
    assert (above_weights(fused.memory), fused.notes) == (4 * 2 * 500 * 8, ())
    assert above_weights(unfused.memory) > 2 * 4 * 2 * 500 * 500
    assert "no fused kernel on cpu" in unfused.notes[0]
    assert fused.macs == unfused.macs


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "options", [{"kernel_size": 1}, {"kernel_size": 3, "padding": "same"}, {"kernel_size": 3, "stride": 2}]
)
def test_a_convolution_takes_what_the_profiler_sees(options, threads):
    layer, x, before = nn.Conv2d(32, 64, **options), rand(4, 32, 64, 64), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert above_weights(analyze(layer, x).memory) == pytest.approx(
            allocated(lambda: torch.no_grad()(layer)(x)), rel=0.05
        )
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(256, 256, 4, groups=256, padding=3), (2, 256, 1024)),
        (nn.Conv2d(128, 64, 3, dilation=24, padding=24), (4, 128, 33, 33)),
        (nn.Conv3d(16, 32, 3), (2, 16, 16, 32, 32)),
    ],
)
def test_convolutions_of_every_rank_count_their_copies(layer, shape):
    x = rand(shape)
    out = layer(x).nbytes
    assert above_weights(analyze(layer, x).memory) == out + max(x.nbytes + layer.weight.nbytes, out)


def test_the_first_analysis_in_a_process_equals_the_second(pytestconfig):
    code = """
import torch
from analyzer import analyze
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
first, second = (analyze(model, torch.ones(2, 3, 12, 14), backward=True) for _ in range(2))
assert first == second, (first.memory, second.memory)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
