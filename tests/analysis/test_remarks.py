import pytest
import torch
from torch import nn

from analyzer import analyze
from tests.nets import TRACERS, Net, dense

QKV = torch.rand(2, 3, 5, 8), torch.rand(2, 3, 7, 8), torch.rand(2, 3, 7, 4)
SPELLINGS = {
    "matmul": lambda m, q, k, v: (q @ k.mT / 3).softmax(-1) @ v,
    "einsum": lambda m, q, k, v: torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v),
    "bmm": lambda m, q, k, v: q.flatten(0, 1).bmm(k.flatten(0, 1).mT).float().softmax(2).bmm(v.flatten(0, 1)),
    "one_head": lambda m, q, k, v: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "sink": lambda m, q, k, v: torch.cat([q @ k.mT, q[..., :1]], -1).softmax(-1)[..., :-1] @ v,
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_written_as_products_gets_a_note(name, tracer):
    model = Net(lambda m, *qkv: m.attend(*qkv), attend=Net(SPELLINGS[name]))
    [note] = analyze(model, QKV, tracer=tracer).notes
    assert "'attend' (Net) is written as plain products, so its memory includes the whole score matrix" in note


def test_a_gate_over_experts_gets_none():
    model = Net(lambda m, x, gate, experts: torch.einsum("be,bed->bd", (x @ gate).softmax(-1), experts))
    assert analyze(model, (torch.rand(5, 8), torch.rand(8, 3), torch.rand(5, 3, 8))).notes == ()


def test_a_softmax_between_layers_gets_none():
    assert analyze(nn.Sequential(dense(8, 6), nn.Softmax(-1), dense(6, 4)), QKV[0]).notes == ()
