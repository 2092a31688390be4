"""Experts that are routed in a loop, on meta weights."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer import AnalysisError, analyze
from benchmarks.oracle import reference_macs
from tests.nets import Net, dense

NOTE = "spread evenly over the 4 experts"


def by_mask(scores):
    chosen = scores.topk(2).indices
    return [(chosen == expert).any(-1).nonzero().flatten() for expert in range(4)]


def by_one_hot(scores):
    return [torch.where(mask)[1] for mask in F.one_hot(scores.topk(2).indices, 4).permute(2, 1, 0)]


def by_sorting(scores):
    chosen = scores.topk(2).indices.flatten()
    return (chosen.argsort() // 2).split(chosen.bincount(minlength=4).tolist())


def by_ranking(scores):
    chosen = scores.argsort(descending=True)[:, :2].tolist()
    return [[row for row, experts in enumerate(chosen) if expert in experts] for expert in range(4)]


def one_after_another(scores):
    first = scores.argmax(-1, keepdim=True)
    second = scores.scatter(1, first, -torch.inf).argmax(-1, keepdim=True)
    return [((first == expert) | (second == expert))[:, 0] for expert in range(4)]


def by_scattered_gates(scores):
    best, chosen = scores.topk(2)
    gates = torch.zeros_like(scores).scatter_(1, chosen, best.softmax(-1))
    return (gates / gates.sum(1, keepdim=True)).T.nonzero()[:, 1].split((gates > 0).sum(0).tolist())


def by_masked_gates(scores):
    return (scores.softmax(-1) * F.one_hot(scores.topk(2).indices, 4).sum(1)).bool().unbind(1)


ROUTERS = [by_mask, by_one_hot, by_sorting, by_ranking, one_after_another, by_scattered_gates, by_masked_gates]


def layer(route):
    def forward(m, x):
        return sum(expert(x[rows]).sum() for expert, rows in zip(m.experts, route(m.router(x))))

    return Net(forward, router=dense(7, 4), experts=nn.ModuleList(dense(7, 5) for _ in range(4))).to("meta")


@pytest.mark.parametrize("route", ROUTERS)
def test_each_expert_gets_its_share_of_the_tokens(route):
    report = analyze(layer(route), torch.ones(12, 7))
    assert [report.total(module=f"experts.{expert}") for expert in range(4)] == [12 * 2 // 4 * 7 * 5] * 4
    assert [NOTE in note for note in report.notes] == [True]


@pytest.mark.parametrize("route", ROUTERS)
def test_training_under_a_checkpoint(route):
    model = Net(lambda m, x: checkpoint(m.layer, x, use_reentrant=False), layer=layer(route))
    report = analyze(model, torch.ones(9, 7), backward=True)
    assert [report.total(module="layer.experts", phase=phase) for phase in ("forward", "backward")] == [9 * 2 * 35] * 2


def test_stacked_experts_in_a_loop_over_tokens():
    def forward(m, x):
        return [row @ m.stack[expert] for row, expert in zip(x, m.router(x).argmax(-1))]

    model = Net(forward, router=dense(7, 4), stack=nn.Parameter(torch.empty(4, 7, 5))).to("meta")
    assert analyze(model, torch.ones(9, 7)).macs == 9 * 7 * 4 + 9 * 7 * 5


def test_a_routing_that_is_never_read_needs_no_note():
    assert analyze(layer(lambda scores: scores.topk(4, dim=0).indices), torch.ones(9, 7)).notes == ()


DEPEND_ON_DATA = {
    "threshold": lambda scores: (scores > 0).unbind(1),
    "threshold on the best": lambda scores: [scores.topk(2).values[:, 0] > 0] * 4,
    "threshold on gates": lambda scores: (torch.zeros_like(scores).scatter(1, *scores.topk(2)[::-1]) > 0.1).unbind(1),
    "classes that are no experts": lambda scores: [scores[:, :3].argmax(-1) != 0] * 4,
}


@pytest.mark.parametrize("route", DEPEND_ON_DATA)
def test_a_count_that_depends_on_the_scores_is_refused(route):
    with pytest.raises(AnalysisError, match="needs values"):
        analyze(layer(DEPEND_ON_DATA[route]), torch.ones(9, 7))


def test_an_early_exit_with_as_many_layers_as_classes_is_refused():
    def forward(m, x):
        for block in m.blocks:
            if (m.head(x := block(x)).argmax(-1) == 0).all():
                return

    model = Net(forward, blocks=nn.ModuleList(dense(7, 7) for _ in range(4)), head=dense(7, 4)).to("meta")
    with pytest.raises(AnalysisError, match="needs values"):
        analyze(model, torch.ones(1, 7))


SMALL = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
LATENT = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 4)
GROUPS = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 6}


@pytest.mark.parametrize(
    ("name", "fields"), [("mixtral", {"num_local_experts": 4}), ("deepseek_v3", LATENT | GROUPS)], ids=["top", "groups"]
)
def test_transformers_loops_equal_a_real_run(name, fields):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **SMALL, **fields)
    loop = {"experts_implementation": "eager"} if hasattr(config, "_experts_implementation") else {}
    model, ids = transformers.AutoModelForCausalLM.from_config(config, **loop).eval(), torch.arange(3, 13).view(2, 5)
    expected = reference_macs(model, (ids,), {})
    report = analyze(model.to("meta"), ids)
    assert (report.macs, report.unknown_ops) == (expected, {})
    assert any(NOTE in note for note in report.notes)


def test_one_choice_between_unequal_branches_is_not_assumed():
    branches = nn.ModuleList([dense(7, 5), dense(7, 500)])
    model = Net(lambda m, x: m.branches[m.router(x).argmax().item()](x), router=dense(7, 2), branches=branches)
    with pytest.raises(AnalysisError, match="needs values"):
        analyze(model.to("meta"), torch.ones(1, 7))
