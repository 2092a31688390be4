"""effective_macs, against the pairs that are counted in each mask when it is made for real."""

import itertools
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from analyzer import analyze
from analyzer.cli.models.flash.attention import flash_attn_func
from analyzer.cli.models.flash.uses import collecting
from handles import Op, TensorSpec
from handles.pairs import Band, masked_share

B, H, D = 2, 3, 8
INF = float("inf")


class Attend(nn.Module):
    """``attend`` takes queries, keys and values of the shape [B, H, length, D], which depend on a weight."""

    def __init__(self, attend, queries, keys=None):
        super().__init__()
        self.attend, self.queries, self.keys = attend, queries, keys or queries
        self.scale = nn.Parameter(torch.ones(D))

    def forward(self, *given):
        q, k, v = (self.scale.expand(B, H, n, D) * 2 for n in (self.queries, self.keys, self.keys))
        return self.attend(q, k, v, *given)


class ForReal(Attend):
    def forward(self, *given):
        return super().forward(*given) if self.scale.sum() > 0 else None


def macs(allowed, queries, keys=None):
    return int(allowed.expand(B, H, queries, keys or queries).sum()) * 2 * D


def effective(model, *inputs, **options):
    report = analyze(model, inputs, **options)
    assert not any("effective_macs" in note for note in report.notes)
    return report.total("effective_macs")


def grid(n):
    return torch.arange(n)[:, None], torch.arange(n)


def padding(n):
    return (torch.arange(n) < torch.tensor([n - 3, n // 2])[:, None])[:, None, None]


def written_in_place(n):
    mask = torch.ones(n, n, dtype=torch.bool)
    mask[:, n // 3 :] = False
    return mask


MASKS = {
    "tril": lambda n: torch.ones(n, n, dtype=torch.bool).tril(),
    "band": lambda n: torch.ones(n, n).tril_(2).triu_(-n // 5).bool(),
    "window": lambda n: (grid(n)[1] <= grid(n)[0]) & (grid(n)[1] > grid(n)[0] - n // 3),
    "distance": lambda n: (grid(n)[0] - grid(n)[1]).abs() <= n // 7,
    "chunks": lambda n: grid(n)[0] // (n // 5) == grid(n)[1] // (n // 5),
    "dilated": lambda n: (grid(n)[0] - grid(n)[1]) % 3 == 0,
    "scattered": lambda n: (grid(n)[0] * grid(n)[1]) % 3 == 0,
    "far from the middle": lambda n: (grid(n)[0] + grid(n)[1] - n).abs() > n // 4,
    "holes": lambda n: (grid(n)[1] % 37 != 5) & (grid(n)[1] <= grid(n)[0]),
    "padding": padding,
    "padded causal": lambda n: padding(n) & (grid(n)[0] >= grid(n)[1]),
    "sliced": lambda n: torch.ones(n + 9, n + 5).triu(3).T[2 : n + 2, 7 : n + 7] == 0,
    "strided": lambda n: torch.ones(2 * n, n, dtype=torch.bool).tril()[::2],
    "by head": lambda n: (grid(n)[0] - grid(n)[1] < torch.arange(1, H + 1)[:, None, None] * (n // 6))[None],
    "reshaped": lambda n: (torch.arange(n * n) % (n + 1) < 4).view(n, n),
    "written": written_in_place,
}


@pytest.mark.parametrize("n", [13, 801])  # a small mask is computed, and a large one is counted by tiles
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_the_model_makes(name, n):
    def additive(q, k, v):
        bias = torch.zeros(n, n).expand(B, H, n, n).masked_fill(~MASKS[name](n), -INF)
        return F.scaled_dot_product_attention(q, k, v, bias)

    expected = macs(MASKS[name](n), n)
    assert effective(Attend(lambda *qkv: F.scaled_dot_product_attention(*qkv, MASKS[name](n)), n)) == expected
    assert effective(Attend(additive, n)) == expected


@pytest.mark.parametrize("padded", [0, 1])
def test_a_window_too_large_to_hold(padded):
    n, w = 100_003, 777

    def attend(q, k, v):
        mask = torch.full((n, n), -INF).triu(1) + _too_old(n, w)
        return F.scaled_dot_product_attention(q, k, v, mask.masked_fill(torch.arange(n) < padded, -INF))

    assert effective(Attend(attend, n).to("meta")) == (w * (w + 1) // 2 + (n - w - padded) * w) * B * H * 2 * D


def _too_old(n, w):
    rows, columns = grid(n)
    return torch.where(rows - columns >= w, -1e9, 0.0)


def written_out(apply):
    def attend(q, k, v):
        scores = apply(q @ k.transpose(-1, -2) / 3, MASKS["padded causal"](11))
        return F.dropout(scores.float().softmax(-1).to(q.dtype), 0.1) @ v

    return attend


def assigned(scores, where):
    scores[where] = -INF
    return scores


def with_a_sink(q, k, v):
    scores = torch.cat([(q @ k.mT).masked_fill(~MASKS["padded causal"](11), -INF), q[..., :1]], -1)
    weights = (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1]
    return F.dropout(weights, 0.0).to(v.dtype) @ v


SPELLINGS = {
    "fused": lambda *qkv: F.scaled_dot_product_attention(*qkv, MASKS["padded causal"](11)),
    "dropout": lambda *qkv: F.scaled_dot_product_attention(*qkv, MASKS["padded causal"](11), 0.1),
    "masked_fill": written_out(lambda scores, mask: scores.masked_fill(~mask, -INF)),
    "in place": written_out(lambda scores, mask: scores.masked_fill_(mask == 0, -1e9)),
    "where": written_out(lambda scores, mask: torch.where(mask, scores, torch.tensor(-1e4))),
    "added": written_out(lambda scores, mask: scores.tanh() + (1 - mask.float()) * -10000),
    "subtracted": written_out(lambda scores, mask: scores * mask - 1e10 * (1 - mask.float())),
    "assigned": written_out(lambda scores, mask: assigned(scores, ~mask.expand(scores.shape))),
    "with a sink": with_a_sink,
    "in two steps": written_out(
        lambda scores, _: scores.masked_fill(~padding(11), -INF) + torch.full((11, 11), -INF).triu(1)
    ),
    "with a learned bias": lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, q[..., :1] + torch.where(MASKS["padded causal"](11), 0.0, -INF)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("way", ["cpu", "cuda", "real", "meta", "fx"])
def test_spellings_agree_everywhere(name, way):
    model = (ForReal if way == "real" else Attend)(SPELLINGS[name], 11).to("meta" if way == "meta" else "cpu")
    expected = macs(MASKS["padded causal"](11), 11)
    if way == "fx":
        assert effective(model, tracer="fx") == expected
        return
    report = analyze(model, backward=True, device="cuda" if way == "cuda" else None)
    assert report.by_phase("effective_macs") == {"forward": expected, "backward": 2 * expected}
    assert report.macs == 3 * B * H * 11 * 11 * 2 * D


@pytest.mark.parametrize("name", ["fused", "masked_fill"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_runs_again(name, reentrant):
    report = analyze(Attend(lambda *x: checkpoint(SPELLINGS[name], *x, use_reentrant=reentrant), 11), backward=True)
    share = Fraction(macs(MASKS["padded causal"](11), 11), B * H * 11 * 11 * 2 * D)
    assert report.by_phase("effective_macs") == {phase: n * share for phase, n in report.by_phase().items()}
    assert "recompute" in report.by_phase()


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 7), (7, 3), (1, 7)])
def test_is_causal_starts_at_the_top_left(queries, keys):
    model = Attend(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), queries, keys)
    expected = macs(torch.ones(queries, keys).tril(), queries, keys)
    assert effective(model) == effective(model, tracer="jit") == expected
    assert effective(model, backward=True) == effective(model, backward=True, device="cuda") == 3 * expected


def test_a_band_is_counted_in_closed_form():
    sides = (None, 0, 2, 9)
    for queries, keys, before, after, shifts in itertools.product((1, 4, 7), (1, 4, 7), sides, sides, (False, True)):
        offsets = [k - q - shifts * (keys - queries) for q in range(queries) for k in range(keys)]
        expected = sum((before is None or at >= -before) and (after is None or at <= after) for at in offsets)
        assert Band(before, after, shifts).pairs(queries, keys) == expected


def test_packed_sequences_each_have_their_window():
    spec = TensorSpec((9, H, D))
    args = {"query": spec, "key": spec, "is_causal": True, "window_size": (1, 0), "lengths": ((4, 4), (2, 5))}
    assert masked_share(Op("torch_attn::_varlen_attn", args=args)) == 1 - Fraction(7 + 4, 4 * 4 + 2 * 5)


def test_flash_attention_ends_at_the_bottom_right():
    def attend(*qkv):
        return flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=True, window_size=(2, 2))

    with collecting(set()):
        assert effective(Attend(attend, 4, 9), backward=True) == 3 * (4 * 3) * B * H * 2 * D


def test_a_count_stays_with_its_call():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, mask), k, v, ~mask)

    one = Attend(F.scaled_dot_product_attention, 13)
    for name in ("tril", "chunks"):
        assert effective(one, MASKS[name](13)) == macs(MASKS[name](13), 13)
        assert effective(Attend(attend, 13), MASKS[name](13)) == B * H * 13 * 13 * 2 * D


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    layer, x = nn.MultiheadAttention(H * D, H, batch_first=True).eval(), torch.ones(B, 11, H * D)
    masks = {"attn_mask": ~MASKS["tril"](11), "key_padding_mask": ~padding(11)[:, 0, 0], "need_weights": need_weights}
    projections = 4 * B * 11 * (H * D) ** 2
    assert effective(layer, x, x, x, kwargs=masks) == projections + macs(MASKS["padded causal"](11), 11)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v])
def test_a_mask_without_values_is_dense_with_a_note(attend):
    report = analyze(Attend(attend, 5).to("meta"), torch.empty(5, 5, device="meta"))
    assert report.total("effective_macs") == report.macs
    assert any("dense, since its mask depends on weights or on meta" in note for note in report.notes)


@pytest.mark.parametrize(
    ("mask", "n", "reason"),
    [(lambda n: torch.rand(n, n) > 0.5, 5, "at random"), (MASKS["scattered"], 40_000, "too large and irregular")],
)
def test_a_mask_that_cannot_be_counted_is_dense_with_a_note(mask, n, reason):
    report = analyze(Attend(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask(n)), n))
    assert report.total("effective_macs") == report.macs and reason in " ".join(report.notes)


@pytest.mark.parametrize(
    "apply",
    [
        lambda scores: scores[..., 3:].masked_fill_(~MASKS["tril"](5)[:, 3:], -INF),
        lambda scores: scores[..., 3:].add_(torch.full((5, 2), -INF).triu()),
        lambda scores: assigned(scores, (..., slice(3, None))),
        lambda scores: assigned(scores, (slice(None), slice(None), torch.tensor([4]))),
        lambda scores: scores.index_fill_(-1, torch.tensor([4]), -INF),
    ],
)
def test_a_mask_on_a_part_of_the_scores_is_dense_with_a_note(apply):
    def attend(q, k, v):
        apply(scores := q @ k.mT)
        return scores.softmax(-1) @ v

    report = analyze(Attend(attend, 5))
    assert report.total("effective_macs") == report.macs and "a part of the scores" in " ".join(report.notes)


def test_an_assignment_to_whole_rows_is_counted_or_dense_with_a_note():
    """A newer torch makes a masked fill of it."""
    rows = (slice(None), slice(None), torch.arange(5) > 3)
    report = analyze(Attend(lambda q, k, v: assigned(q @ k.mT, rows).softmax(-1) @ v, 5))
    is_dense = "a part of the scores" in " ".join(report.notes)
    assert report.total("effective_macs") == (report.macs if is_dense else report.macs * 4 // 5)


@pytest.mark.parametrize(("queries", "keys"), [(300, 900), (900, 300)])
def test_a_large_band_that_is_not_square(queries, keys):
    def band():
        distance = torch.arange(queries)[:, None] - torch.arange(keys)
        return (distance < 700) & (distance > -650) & (distance != 40)

    model = Attend(lambda *qkv: F.scaled_dot_product_attention(*qkv, band()), queries, keys)
    assert effective(model) == macs(band(), queries, keys)


def test_a_learned_bias_is_no_mask():
    model = Attend(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q @ k.mT), 5)
    assert effective(model) == analyze(model).macs


def test_a_handle_of_the_users_is_not_thinned():
    model = Attend(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), 5)
    assert effective(model, handles={"aten::scaled_dot_product_attention": lambda op: 100}) == 100


DOCUMENTS = torch.arange(400) // 90
MASK_MODS = {
    "window": lambda b, h, q, k: (q >= k) & (q - k < 50 + 20 * h + b),
    "documents": flex.and_masks(lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k], lambda b, h, q, k: q >= k),
}


@pytest.mark.parametrize("name", MASK_MODS)
@pytest.mark.parametrize("made_inside", [False, True])
def test_flex_attention(name, made_inside):
    def block_mask():
        return flex.create_block_mask(MASK_MODS[name], B, H, 400, 400, device="cpu")

    given = None if made_inside else block_mask()
    model = Attend(lambda *qkv: flex.flex_attention(*qkv, block_mask=given or block_mask()), 400)
    expected = macs(flex.create_mask(MASK_MODS[name], B, H, 400, 400, device="cpu"), 400)
    assert analyze(model, backward=True).by_phase("effective_macs") == {"forward": expected, "backward": 2 * expected}


def test_flex_attention_with_blocks_alone_or_with_a_score_mod():
    counts, listed = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[0, 0], [1, 0]]]]).int()
    blocks = flex.BlockMask.from_kv_blocks(counts, listed, seq_lengths=(200, 200))
    model = Attend(lambda *qkv: flex.flex_attention(*qkv, block_mask=blocks), 200)
    assert effective(model) == (128 * 128 + 72 * 200) * B * H * 2 * D
    model = Attend(lambda *x: flex.flex_attention(*x, lambda s, b, h, q, k: torch.where(q >= k, s, -INF)), 200)
    assert effective(model) == 200 * 201 // 2 * B * H * 2 * D


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_mistral_at_32768_tokens(implementation):
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(num_hidden_layers=2, attn_implementation=implementation)
    with torch.device("meta"):
        model, ids = transformers.MistralForCausalLM(config).eval(), torch.ones(1, 32768, dtype=torch.long)
    report, pairs = analyze(model, ids), 4096 * 4097 // 2 + (32768 - 4096) * 4096
    assert report.macs - report.total("effective_macs") == 2 * 32 * (32768**2 - pairs) * 2 * 128
