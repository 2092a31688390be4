"""A product's backward is one product for each operand that needs a gradient."""

import pytest
import torch
from torch import nn, rand
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer import AnalysisError, analyze
from analyzer.analysis.counts import OPERATOR_METRICS
from tests.nets import Net, dense, matrix

X = rand(4, 6)


def backward(model, inputs=X, **options):
    return analyze(model, inputs, backward=True, **options).by_module(phase="backward")


def test_first_layer_needs_no_input_gradient():
    model = nn.Sequential(dense(6, 5), nn.ReLU(), dense(5, 3))
    assert backward(model) == {"": 120 + 2 * 60, "0": 4 * 6 * 5, "1": 0, "2": 2 * 4 * 5 * 3}
    assert backward(model, rand(4, 6, requires_grad=True))["0"] == 2 * 4 * 6 * 5


def test_frozen_layers():
    model = nn.Sequential(dense(6, 5).requires_grad_(False), dense(5, 3), dense(3, 2).requires_grad_(False))
    assert backward(model) == {"": 60 + 24, "0": 0, "1": 4 * 5 * 3, "2": 4 * 3 * 2}
    report = analyze(model, X, backward=True)
    assert (report.params, report.trainable_params) == (30 + 15 + 6, 15)


def test_work_between_layers_goes_to_their_parent():
    inner = Net(lambda m, x: m.second(m.first(x) @ m.w), first=dense(6, 5), w=matrix(5, 7), second=dense(7, 3))
    counts = backward(nn.Sequential(inner))
    assert counts["0"] - counts["0.first"] - counts["0.second"] == 2 * 4 * 5 * 7


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 8, 3, groups=4), (2, 4, 7, 9)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 6)),
        (nn.Conv1d(4, 6, 3, padding="same"), (4, 9)),
    ],
)
def test_convolutions(layer, shape):
    phases = analyze(layer, rand(shape, requires_grad=True), backward=True).by_phase()
    assert phases["backward"] == 2 * phases["forward"]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_is_twice_its_forward_on_any_kernel(dropout):
    model = Net(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=dropout))
    report = analyze(model, tuple(rand(2, 3, n, 8, requires_grad=True) for n in (5, 7, 7)), backward=True)
    assert report.by_category(phase="backward") == {"attention": 2 * 2 * 3 * 5 * 7 * (8 + 8)}
    assert any("no fused kernel" in note for note in report.notes) == bool(dropout)


@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers_keep_their_category(layer, gates):
    state = rand(1, 2, 5, requires_grad=True)
    inputs = rand(7, 2, 6, requires_grad=True), (state, state) if layer is nn.LSTM else state
    report = analyze(layer(6, 5), inputs, backward=True)
    assert report.by_category(phase="backward") == {"recurrent": 2 * 7 * 2 * gates * 5 * (6 + 5)}


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped product")
def test_grouped_experts():
    model = Net(lambda m, x, ends: F.grouped_mm(x, m.w, offs=ends), w=matrix(3, 16, 8))
    inputs = rand(20, 16, requires_grad=True), torch.tensor([4, 12, 20], dtype=torch.int32)
    assert backward(model, inputs)[""] == 2 * 20 * 16 * 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_only_recompute(reentrant):
    def build(wrap):
        def body(m, x):
            return wrap(lambda x: m.second(m.first(x) @ m.w).tanh(), x)

        last = Net(lambda m, x: m.layer(x).tanh(), layer=dense(7, 3))
        block = Net(
            lambda m, x: wrap(lambda x: m.second(m.first(x) @ m.w), x), first=dense(6, 5), w=matrix(5, 7), second=last
        )
        return analyze(nn.Sequential(block), rand(4, 6, requires_grad=True), backward=True)

    plain = build(lambda function, x: function(x))
    saving = build(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    for phase in ("forward", "backward"):
        assert saving.by_module(phase=phase) == plain.by_module(phase=phase)
    assert saving.by_module(phase="recompute") == plain.by_module(phase="forward")
    assert saving.memory.saved < plain.memory.saved


def test_forward_counts_do_not_change():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model = Net(lambda m, x: F.adaptive_avg_pool1d(m.gru(m.layer(x))[0], 1), layer=layer, gru=nn.GRU(8, 5))
    alone, step = analyze(model, rand(2, 4, 8)), analyze(model, rand(2, 4, 8), backward=True)
    for metric in OPERATOR_METRICS:
        assert step.by_module(metric, phase="forward") == alone.by_module(metric)
        assert step.by_category(metric, phase="forward") == alone.by_category(metric)
    assert step.unknown_ops == {}


def test_which_loss_is_taken():
    heads = {"main": dense(6, 5), "aux": dense(6, 3)}
    both = Net(lambda m, x: {"a": m.main(x), "b": [m.aux(x), x.argmax()]}, **heads)
    own = Net(lambda m, x: {"logits": m.main(x), "loss": m.aux(x).mean()}, **heads)
    assert backward(both) == {"": 120 + 72, "main": 4 * 6 * 5, "aux": 4 * 6 * 3}
    assert backward(own) == {"": 72, "main": 0, "aux": 72}
    assert backward(both, loss=lambda out: F.cross_entropy(out["a"], torch.arange(4))) == {
        "": 120,
        "main": 120,
        "aux": 0,
    }


@pytest.mark.parametrize("real", [False, True])
def test_no_gradient_is_touched(real):
    model, judge = dense(6, 5), dense(5, 1)
    model.weight.grad = torch.ones(5, 6)
    x = rand(4, 6, requires_grad=True)

    def loss(out):
        return judge(out).sum() + model.weight.norm() + (out.sum().item() if real else 0)

    analyze(model, x, backward=True, loss=loss)
    assert torch.equal(model.weight.grad, torch.ones(5, 6))
    assert judge.weight.grad is None
    assert x.grad is None


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (dense(6, 5).requires_grad_(False), {"backward": True}, "nothing needs a gradient"),
        (Net(lambda m, x: x.argmax()), {"backward": True}, "no floating-point tensor"),
        (dense(6, 5), {"backward": True, "loss": lambda out: out}, r"one element.*float32\[4, 5\]"),
        (dense(6, 5), {"backward": True, "loss": lambda out: out.logits}, "loss= failed"),
        (dense(6, 5), {"backward": True, "optimizer": "lion"}, "adamw"),
        (dense(6, 5), {"backward": True, "tracer": "jit"}, "dispatch"),
        (dense(6, 5), {"optimizer": "adam"}, "backward=True"),
    ],
)
def test_misuse(model, options, message):
    with pytest.raises(AnalysisError, match=message):
        analyze(model, X, **options)
