"""What happens when a model asks for values."""

import numpy
import pytest
import torch
from torch import nn, rand

from analyzer import AnalysisError, analyze
from analyzer.trace.standins import planner
from tests.nets import Net, dense

ASKS = {
    "item": lambda y: y.sum().item(),
    "bool": lambda y: bool(y.sum() > 0),
    "tolist": lambda y: y.tolist(),
    "numpy": lambda y: y.detach().numpy(),
    "asarray": lambda y: numpy.asarray(y.detach()),
    "nonzero": lambda y: y.nonzero(),
    "mask": lambda y: y[y > 0],
    "unique": lambda y: y.unique(),
    "slice": lambda y: y[: y.argmax()],
    "tensor of scalars": lambda y: torch.tensor([y[0, 0], y[0, 1]]),
    "written into a known tensor": lambda y: torch.zeros(5).copy_(y[0]).tolist(),
    "written through a view": lambda y: (known := torch.zeros(2, 5), known[0].add_(y[0]), known.tolist()),
    "written into a global": lambda y: (OUTSIDE.copy_(y[0]), OUTSIDE.tolist()),
}
OUTSIDE = torch.zeros(5)


def asking(ask, device="cpu"):
    inner = Net(lambda m, x: ask(m.layer(x)), layer=dense(6, 5, device=device))
    return nn.Sequential(inner)


@pytest.mark.parametrize("ask", ASKS)
def test_real_weights_are_run_for_real_with_a_note(ask):
    report = analyze(asking(ASKS[ask]), rand(4, 6))
    assert report.macs == 4 * 6 * 5
    assert "depends on the data" in report.notes[0]


@pytest.mark.parametrize("ask", ASKS)
def test_meta_weights_get_an_error_with_the_module_and_line(ask):
    with pytest.raises(
        AnalysisError, match=r"module '0' \(Net\) needs values .* at .*test_values.py:\d+.* real weights"
    ):
        inner = asking(ASKS[ask], "meta")[0]
        analyze(Net(lambda m, x: [m.get_submodule("0")(x) for _ in range(2)], **{"0": inner}), rand(4, 6))


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_the_model_cannot_swallow_the_request(caught):
    def body(m, x):
        try:
            times = 2 + int(m.layer(x).sum() * 0)
        except caught:
            times = 0
        return [m.layer(x) for _ in range(times)]

    assert analyze(Net(body, layer=dense(6, 5)), rand(4, 6)).macs == 3 * 4 * 6 * 5


def build_mask(mask):
    grid = torch.zeros(3, 4, dtype=torch.long)
    before = grid + 1
    grid[1:, ::2] = 2
    grid.t_()
    grid[0] += mask.new_ones(3)
    return int(before.sum()) + sum(map(sum, grid.tolist())) + mask.cumsum(0).numpy()[-1]


def test_tensors_that_owe_nothing_to_weights_have_their_values():
    mask = torch.tensor([1, 1, 0, 1])
    model = Net(lambda m, mask: m.layer(torch.ones(build_mask(mask), 6)), layer=dense(6, 5, device="meta"))
    report = analyze(model, mask)
    assert report.macs == (12 + 4 * 2 + 3 + 3) * 6 * 5
    assert not any("depends" in note for note in report.notes)


def test_a_known_mask_selects_rows_of_a_stand_in():
    model = Net(lambda m, x, keep: m.second(m.first(x)[keep]), first=dense(6, 5), second=dense(5, 3)).to("meta")
    for keep, rows in (([True, False, True, True], 3), ([False, False, True, False], 1)):
        assert analyze(model, (rand(4, 6), torch.tensor(keep))).total(module="second") == rows * 5 * 3


def test_a_branch_on_a_float_input_is_noted():
    model = Net(lambda m, x: m.layer(x) if x.sum() > 0 else x, layer=dense(6, 5, device="meta"))
    assert analyze(model, -rand(4, 6)).macs == 0
    assert "depends on the data" in analyze(model, rand(4, 6)).notes[0]


def test_a_mask_on_meta_is_taken_as_ones_for_a_test_but_not_for_a_size():
    mask = torch.empty(4, dtype=torch.long, device="meta")
    report = analyze(Net(lambda m, x, mask: m.layer(x) if mask.all() else x, layer=dense(6, 5)), (rand(4, 6), mask))
    assert report.macs == 4 * 6 * 5
    assert "all ones" in report.notes[0]
    with pytest.raises(AnalysisError, match="needs values"):
        analyze(Net(lambda m, x, mask: mask.all() and m.layer(x[: mask.sum()]), layer=dense(6, 5)), (rand(4, 6), mask))


def test_a_huge_mask_is_never_built():
    def body(m, x):
        return torch.ones(2**20, 2**20, dtype=torch.bool).tril().all() and m.layer(x)

    with pytest.raises(AnalysisError, match="needs values"):
        analyze(Net(body, layer=dense(6, 5, device="meta")), rand(4, 6))


def test_generate():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=1)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    report = analyze(transformers.GPT2LMHeadModel(config).eval(), torch.full((1, 5), 7), options, method="generate")
    assert report.macs == (5 + 2) * 12 * 8 * 8 + (5 * 5 + 6 + 7) * 2 * 8 + 3 * 8 * 20
    assert "depends on the data" in report.notes[0]


def test_remembered_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(planner, "PLANS_KEPT", 8)
    model = Net(lambda m, x: [x[:rows] @ x.T for rows in range(1, 31)])
    assert analyze(model, rand(30, 2)).macs == sum(range(31)) * 2 * 30
    assert len(planner.plans) <= 8


def test_torchs_own_test_for_a_causal_mask_needs_no_values():
    def count(device):
        with torch.device(device):
            decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 12), 1).eval()
            mask = nn.Transformer.generate_square_subsequent_mask(3, device=device)
            return analyze(decoder, (rand(3, 1, 8), rand(5, 1, 8), mask)).macs

    assert count("meta") == count("cpu") == (6 * 3 + 2 * 5) * 8 * 8 + 3 * (3 + 5) * 2 * 8 + 2 * 3 * 8 * 12


def test_training_on_a_packed_batch_asks_for_real_weights():
    def body(m, x):
        return m.rnn(nn.utils.rnn.pack_padded_sequence(x, torch.tensor([5, 2, 1])))[1]

    assert analyze(Net(body, rnn=nn.GRU(7, 6)), rand(5, 3, 7), backward=True).total(phase="forward") == 8 * 18 * 13
    with pytest.raises(AnalysisError, match=r"module 'rnn' \(GRU\).*real weights"):
        analyze(Net(body, rnn=nn.GRU(7, 6, device="meta")), rand(5, 3, 7), backward=True)
