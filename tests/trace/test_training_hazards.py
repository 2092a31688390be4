"""Training steps whose gradients, owners or memory are easy to get wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand
from torch.utils.checkpoint import checkpoint

from analyzer import AnalysisError, analyze
from benchmarks.oracle import allocated
from tests.nets import Net, dense, matrix, torchscript

pytestmark = pytest.mark.filterwarnings("ignore")
X = rand(5, 7)


def above(memory):
    return memory.peak - memory.params - memory.buffers - memory.inputs


def assert_peak(model, x, backward):
    ours = above(analyze(model, x, backward=backward).memory)
    real = allocated(lambda: model(x).sum().backward() if backward else torch.no_grad()(model)(x))
    assert ours == pytest.approx(real, rel=0.05)


def needs_values(y):
    return y if y.flatten()[0] < 1e30 else -y


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.t(), x.t() @ grad


def test_grad_of_a_plain_leaf_in_the_loss_in_a_real_run():
    scale = rand(5, 3, requires_grad=True)
    model = Net(lambda m, x: needs_values(m.a(x)), a=dense(7, 3))
    analyze(model, X, backward=True, loss=lambda y: (y * scale).sum())
    assert scale.grad is None


def test_grad_of_a_plain_leaf_given_to_a_function():
    w = rand(7, 3, requires_grad=True)
    with pytest.raises(AnalysisError, match="outside the model"):
        analyze(Net(lambda m, x: Product.apply(m.a(x), w), a=dense(7, 7)), X, backward=True)
    assert w.grad is None


def test_grad_of_the_models_own_parameter_inside_a_reentrant_checkpoint():
    model = Net(lambda m, x: m.a(x), a=dense(7, 7), w=matrix(7, 3))

    def loss(y):
        return checkpoint(lambda h: Product.apply(h, model.w), y, use_reentrant=True).sum()

    with pytest.raises(AnalysisError, match="outside the model"):
        analyze(model, X, backward=True, loss=loss)
    assert model.w.grad is None


def test_loss_that_uses_the_models_weight_transposed():
    model = nn.Sequential(dense(7, 3))
    report = analyze(model, X, backward=True, loss=lambda y: (y @ model[0].weight.T.T).sum())
    assert report.total(phase="backward") == 105 + 2 * 105


def test_no_stand_in_is_left_in_the_autocast_cache():
    w = matrix(3, 7)
    model = Net(lambda m, x: F.linear(x, w))
    with torch.autocast("cpu", torch.bfloat16):
        analyze(model, X)
        assert type(model(X)) is torch.Tensor


def test_jit_gives_memory_too():
    report = analyze(dense(7, 3), X, tracer="jit")
    assert (report.memory.params, report.memory.inputs) == (4 * 21, 4 * 35)


def test_a_cache_that_is_replaced_is_freed():
    class Cache:
        def __init__(self):
            self.layers = [rand(1000, 64) for _ in range(16)]

    def step(m, x, cache):
        for index in range(16):
            cache.layers[index] = torch.cat([cache.layers[index], x])
        return x, cache

    model, x = Net(step), rand(1, 64)
    real = allocated(lambda: model(x, Cache()))
    assert analyze(model, (x, Cache())).memory.peak == pytest.approx(real, rel=0.05)


def test_lstm_saves_the_same_on_stand_ins_as_in_a_real_run():
    rnn, x = nn.LSTM(64, 128, 2), rand(50, 16, 64)
    simulated = analyze(Net(lambda m, x: m.rnn(x)[0], rnn=rnn), x, backward=True).memory
    real = analyze(Net(lambda m, x: needs_values(m.rnn(x)[0]), rnn=rnn), x, backward=True).memory
    assert simulated.saved == pytest.approx(real.saved, rel=0.25)  # oneDNN's releases differ by a fifth


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN])
def test_recurrent_inference_memory(layer):
    assert_peak(layer(64, 128, 2), rand(50, 16, 64), False)


@pytest.mark.parametrize(
    "body",
    [
        lambda y: F.scaled_dot_product_attention(y, y, y, dropout_p=0.1),
        lambda y: F.cross_entropy(y.view(-1, 16), torch.zeros(2048, dtype=torch.long)),
    ],
    ids=["attention", "cross_entropy"],
)
def test_inference_memory_in_a_real_run(body):
    assert_peak(Net(lambda m, x: body(needs_values(m.a(x))), a=dense(16, 16)), rand(2, 4, 256, 16), False)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints(outer, inner):
    block = Net(
        lambda m, x: checkpoint(lambda y: (m.a(y) @ m.w).sin(), x, use_reentrant=inner) @ m.v,
        a=dense(7, 11),
        w=matrix(11, 13),
        v=matrix(13, 3),
    )
    stage = Net(lambda m, x: checkpoint(lambda y: m.block(y).sin(), x, use_reentrant=outer), block=block)
    report = analyze(nn.Sequential(stage), rand(5, 7, requires_grad=True), backward=True)
    assert report.by_phase(module="0.block") == {"forward": 1295, "backward": 2590, "recompute": 1295 + 1100}


def test_autocast_around_analyze_ends_before_backward():
    model, x = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.Linear(512, 256)), rand(64, 256)
    autocast = torch.autocast("cpu", torch.bfloat16)
    with autocast:
        ours = above(analyze(model, x, backward=True).memory)
    assert ours == pytest.approx(allocated(lambda: autocast(model)(x).sum().backward()), rel=0.05)


@pytest.mark.parametrize(
    "body",
    [
        lambda y: y[torch.arange(4), torch.arange(4)],
        lambda y: y.max(1)[0],
        lambda y: y.gather(-1, torch.zeros(4, 256, 1, dtype=torch.long)),
        lambda y: sum(y[:, step].sum() for step in range(8)),
        F.mish,
    ],
    ids=["index", "max", "gather", "accumulate", "mish"],
)
def test_backward_makes_no_copies_that_a_plain_run_does_not(body):
    assert_peak(Net(lambda m, x: body(m.a(x)), a=dense(64, 512)), rand(4, 256, 64), True)


def test_flex_attention_trains_on_meta():
    from torch.nn.attention.flex_attention import flex_attention

    model = Net(lambda m, x: flex_attention(*[m.a(x)] * 3), a=dense(16, 16, device="meta"))
    report = analyze(model, rand(2, 4, 64, 16, device="meta"), backward=True)
    assert report.by_category(phase="backward")["attention"] == 2 * 2 * 8 * 64 * 64 * 16


def test_sparse_embedding_trains_on_meta():
    model = nn.Sequential(nn.Embedding(1000, 8, sparse=True), dense(8, 3)).to("meta")
    memory = analyze(model, torch.arange(5), backward=True).memory
    assert memory.gradients == 5 * (8 * 4 + 8) + 4 * 24


def test_forward_work_that_only_the_training_step_does_is_not_lost_in_silence():
    model = Net(
        lambda m, x: m.a(x) + (m.aux(x).sum() if torch.is_grad_enabled() else 0), a=dense(7, 3), aux=dense(7, 9)
    )
    report = analyze(model, X, backward=True)
    assert "leaves out module 'aux'" in report.notes[0]
    assert report.total(module="aux", phase="backward") == 315


def test_products_in_the_loss_are_not_lost_in_silence():
    report = analyze(dense(7, 11), X, backward=True, loss=lambda y: (y @ y.t()).sum())
    assert "products in loss=" in report.notes[0]
    assert report.by_phase() == {"forward": 385, "backward": 385 + 2 * 275}


def test_class_handle_leaves_backward_and_says_so():
    block = Net(lambda m, x: m.a(x), a=dense(7, 3))
    report = analyze(nn.Sequential(block), X, backward=True, handles={Net: lambda op: 1000})
    assert "forward work only" in report.notes[0]
    assert report.by_phase() == {"forward": 1000, "backward": 105}


def test_gradient_penalty_goes_to_its_layers():
    def penalty(m, x):
        return torch.autograd.grad(m.net(x).sum(), x, create_graph=True)[0].pow(2).sum()

    model = Net(penalty, net=nn.Sequential(dense(7, 11), nn.Tanh(), dense(11, 1)))
    counts = analyze(model, rand(5, 7, requires_grad=True), backward=True).by_module(phase="backward")
    assert counts["net"] == counts[""]


def test_scripted_children_get_their_backward():
    report = analyze(torchscript("script")(nn.Sequential(dense(7, 11), dense(11, 3))), X, backward=True)
    assert report.total(module="1", phase="backward") == 2 * 165


def test_what_a_module_keeps_on_itself_is_not_saved_for_backward():
    def body(m, x):
        m.table = torch.zeros(1000, 1000)
        return m.a(x)

    assert analyze(Net(body, a=dense(7, 3)), X, backward=True).memory.saved == 0
