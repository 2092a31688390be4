"""active_params follows from the operators, however the experts are written."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from analyzer import analyze

E, K, W, F_ = 6, 2, 8, 16


class Mixture(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.router, self.shared = spelling, nn.Linear(W, E, bias=False), nn.Linear(W, F_, bias=False)
        if spelling in ("modules", "each token"):
            self.experts = nn.ModuleList(nn.Linear(W, F_) for _ in range(E))
        else:
            self.weight, self.bias = nn.Parameter(torch.ones(E, F_, W)), nn.Parameter(torch.ones(E, F_))

    def forward(self, x):
        x = x.flatten(0, -2)
        gates, chosen = self.router(x).topk(K)
        out = self.shared(x)
        if self.spelling == "grouped":
            ids, order = chosen.flatten().sort()
            ends = torch.histc(ids.float(), E, 0, E - 1).cumsum(0, dtype=torch.int32)
            rows = torch._grouped_mm(x[order // K].bfloat16(), self.weight.bfloat16().mT, ends) + self.bias[ids]
            return out.index_add(0, order // K, rows)
        if self.spelling == "indexed":
            return out + (torch.einsum("ti,tkoi->tko", x, self.weight[chosen]) + self.bias[chosen]).sum(1)
        if self.spelling == "all at once":
            every = torch.baddbmm(self.bias[:, None], x.expand(E, -1, -1), self.weight.mT)
            return out + (every * x.new_zeros(len(x), E).scatter(1, chosen, gates).T[..., None]).sum(0)
        if self.spelling == "each token":
            return out + torch.stack([sum(self.experts[e](row) for e in ids) for row, ids in zip(x, chosen.tolist())])
        for e in chosen.unique().tolist():
            rows = (chosen == e).any(-1).nonzero()[:, 0]
            is_module = self.spelling == "modules"
            made = self.experts[e](x[rows]) if is_module else F.linear(x[rows], self.weight[e], self.bias[e])
            out = out.index_add(0, rows, made)
        return out


class Net(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.table, self.mixture = nn.Embedding(50, W), Mixture(spelling)
        self.head, self.spare = nn.Linear(F_, 50, bias=False), nn.Linear(3, 3)

    def forward(self, ids):
        return self.head(self.mixture(self.table(ids))[-1:])


ACTIVE = 50 * W + W * E + W * F_ + K * (W * F_ + F_) + F_ * 50


@pytest.mark.parametrize("spelling", ["grouped", "indexed", "all at once", "modules", "each token", "slices"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7)])
def test_routed_experts_count_by_their_share(spelling, shape):
    if spelling == "grouped" and not hasattr(torch, "_grouped_mm"):
        pytest.skip("this torch has no grouped product")
    model, ids = Net(spelling), torch.randint(50, shape)
    report = analyze(model, ids)
    assert report.active_params == ACTIVE
    assert report.by_module("active_params")["spare"] == 0
    assert analyze(model, ids, backward=True).active_params == ACTIVE
    assert analyze(model, ids, device="cuda").active_params == ACTIVE


@pytest.mark.parametrize("tracer", ["fx", "jit"])
def test_the_tracers_agree(tracer):
    assert analyze(Net("indexed"), torch.randint(50, (3, 7)), tracer=tracer).active_params == ACTIVE


def _padded_to_capacity(self, x):
    chosen = self.router(x.flatten(0, 1)).topk(K).indices
    slots = F.one_hot(chosen, E).sum(1).T.float()[:, None].expand(-1, 9, -1)  # 7 rows each would do
    return [expert(rows) for expert, rows in zip(self.experts, slots @ x.flatten(0, 1))]


def _by_sequence(self, x):
    chosen = self.router(x.mean(1)).topk(K).indices
    return [self.experts[e](sequence) for sequence, ids in zip(x, chosen.tolist()) for e in ids]


def _one_pick_at_a_time(self, x):
    x = x.flatten(0, 1)[:E]
    scores = 100 * torch.eye(E) + 50 * torch.eye(E).roll(1, 1) + self.router(x).tanh()
    first = scores.argmax(-1, keepdim=True)
    second = scores.scatter(1, first, -100).argmax(-1, keepdim=True)
    return [expert(x[((first == e) | (second == e))[:, 0]]) for e, expert in enumerate(self.experts)]


@pytest.mark.parametrize("forward", [_padded_to_capacity, _by_sequence, _one_pick_at_a_time])
def test_the_share_is_that_of_the_picks_whatever_the_rows(forward):
    report = analyze(type("Routed", (Mixture,), {"forward": forward})("modules"), torch.randn(3, 7, W))
    assert report.total("active_params", module="experts") == K * (W * F_ + F_)


def test_a_routing_that_is_given():
    class Given(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Parameter(torch.ones(E, F_, W)), nn.Parameter(torch.ones(E, W, F_))

        def forward(self, x, chosen):
            return torch.einsum("tko,tkio->ti", torch.einsum("ti,tkoi->tko", x, self.up[chosen]), self.down[chosen])

    assert analyze(Given(), (torch.ones(5, W), torch.randint(E, (5, K)))).active_params == K * 2 * F_ * W


def test_a_dense_model_is_not_taken_for_sparse():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, self.qkv = nn.Parameter(torch.ones(40, W)), nn.Parameter(torch.ones(3, W, W))
            self.score, self.layers = nn.Linear(W, 3), nn.ModuleList(nn.Linear(W, W) for _ in range(3))
            self.head = nn.Linear(W, 5)

        def forward(self, x):
            x = x + self.positions[: x.shape[1]]
            best = self.score(x).argmax(-1)
            x = sum(F.linear(x, part) for part in self.qkv)
            for layer in self.layers:
                x = layer(x)
            return self.head(x[:, -1]), best

    report = analyze(Dense(), torch.ones(2, 7, W))
    assert report.active_params == report.params
    assert "Active" not in report.table()


def test_only_a_read_of_the_values_counts():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.tied, self.lent, self.idle = (nn.Linear(W, W, bias=False) for _ in range(4))
            self.tied.weight = self.first.weight

        def forward(self, x):
            x = x.type_as(self.idle.weight) + torch.zeros_like(self.idle.weight.t())
            return self.tied(x) @ self.lent.weight.t()

    report = analyze(Reads(), torch.ones(W, W, dtype=torch.float64))
    assert report.by_module("active_params") == {"": 2 * W * W, "first": W * W, "tied": 0, "lent": W * W, "idle": 0}


def test_a_lazy_layer_is_active():
    assert analyze(nn.LazyLinear(5), torch.ones(3, 7)).active_params == 7 * 5 + 5


def test_another_layers_router_makes_no_experts():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(F_, F_) for _ in range(E))

        def forward(self, x):
            return sum(part(x[:1]) for part in self.parts)

    report = analyze(nn.Sequential(Mixture("indexed"), Plain()), torch.ones(5, W))
    assert report.total("active_params", module="1") == E * (F_ * F_ + F_)


def test_mixtral():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1)).bfloat16().eval()
    report = analyze(model, torch.ones(2, 9, dtype=torch.long))
    assert report.params - report.active_params == (8 - 2) * 3 * 4096 * 14336
