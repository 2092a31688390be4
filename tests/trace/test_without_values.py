"""Operators whose kernels read values that their cost does not depend on, and work that hangs on a random draw."""

import random

import pytest
import torch
from torch import nn

from analyzer import analyze
from tests.nets import Net, dense


class Square(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x @ x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        return gradient @ x.mT + x.mT @ gradient


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_function_under_vmap(device):
    x = torch.ones(3, 4, 4, device=device, requires_grad=True)
    report = analyze(Net(lambda m, x: torch.vmap(Square.apply)(x)), x, backward=True)
    assert (report.by_phase(), report.notes) == ({"forward": 3 * 4**3, "backward": 2 * 3 * 4**3}, ())


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("options", [{}, {"center": False}, {"length": 100}, {"win_length": 32}], ids=str)
def test_an_inverse_stft(options, backward):
    def vocoder(m, x):
        return torch.istft(torch.complex(*m.layer(x).mT.chunk(2, 1)), 64, 16, window=m.window, **options)

    def build():
        model = Net(vocoder, layer=dense(8, 66))
        model.register_buffer("window", torch.hamming_window(options.get("win_length", 64)))
        return model

    with torch.device("meta"):
        model = build()
    x = torch.rand(2, 20, 8)
    report = analyze(model, x, backward=backward)
    assert (report.total(phase="forward"), report.unknown_ops, report.notes) == (2 * 20 * 8 * 66, {}, ())
    assert report.modules[0].output_shapes == (build()(x).shape,)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_sparse_gradient_of_an_embedding_bag(mode, device):
    real = nn.EmbeddingBag(2000, 16, mode=mode, sparse=True)
    inputs = torch.arange(50), torch.arange(0, 50, 10)
    real(*inputs).sum().backward()
    model = nn.EmbeddingBag(2000, 16, mode=mode, sparse=True, device="meta")
    report = analyze(model, tuple(x.to(device) for x in inputs), backward=True)
    assert report.memory.gradients == real.weight.grad._values().nbytes + real.weight.grad._indices().nbytes


def test_the_values_of_a_hermitian_fft():
    seen, x = [], torch.rand(5, dtype=torch.complex64)
    analyze(Net(lambda m, x: seen.append(torch.fft.hfft(x).tolist())), x)
    assert torch.allclose(torch.tensor(seen[0]), torch.fft.hfft(x))


def packed_attention(starts, longest):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    query = torch.empty(100, 4, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    model = Net(lambda m, q: varlen.varlen_attn(q, q, q, starts, starts, longest, longest))
    return analyze(model, query, backward=True)


def test_packed_attention_costs_each_sequence_its_own_length():
    report = packed_attention(torch.tensor([0, 10, 40, 100], dtype=torch.int32), 60)
    forward = 4 * (10**2 + 30**2 + 60**2) * (16 + 16)
    assert (report.by_phase(), report.notes) == ({"forward": forward, "backward": 2 * forward}, ())
    assert report.by_category()["attention"] == 3 * forward


def test_packed_attention_of_unknown_lengths_takes_the_longest():
    report = packed_attention(torch.empty(4, dtype=torch.int32, device="meta"), 60)
    assert report.total(phase="forward") == 4 * 3 * 60**2 * (16 + 16)
    assert "each sequence counts as the longest" in report.notes[0]


DRAWS = {
    "torch": lambda: torch.rand([]),
    "python": random.random,
    "numpy": lambda: pytest.importorskip("numpy").random.uniform(),
}


@pytest.mark.parametrize("source", DRAWS)
def test_a_layer_dropped_by_a_random_draw(source):
    def forward(m, x):
        for layer, chance in zip(m.layers, (-1, 2, -1)):
            x = x if DRAWS[source]() < chance else layer(x)
        return x

    model = Net(forward, layers=nn.ModuleList(dense(4, 4, device="meta") for _ in range(3)))
    report = analyze(model, torch.rand(3, 4))
    assert (report.macs, set(report.uncalled_modules)) == (2 * 3 * 4 * 4, {"layers.1"})
    assert ["for one random draw" in note for note in report.notes] == [True]


def test_dropout_is_no_random_branch():
    assert analyze(nn.Sequential(dense(4, 4), nn.Dropout()), torch.rand(3, 4)).notes == ()
