"""A report does not depend on what was analysed before it."""

import pytest
import torch
from torch.backends import opt_einsum
from torch.nn import functional as F

from analyzer import analyze
from analyzer.trace.standins import planner
from tests.nets import Net, matrix

# Each gives twelve ones, from a tensor that has values and a weight that has none.
ONES = {
    "cast like a weight": lambda known, weight: known.long().to(weight),
    "made like a weight": lambda known, weight: weight.new(3, 4).fill_(1),
    "copied like a weight": lambda known, weight: (known.new_tensor(known), weight.new_tensor(known))[1],
    "on a device by name": lambda known, weight: torch.ones_like(known, device="meta"),
}


@pytest.fixture(autouse=True)
def nothing_remembered():
    planner.plans.clear()


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("kind", ONES)
def test_a_value_is_known_every_time(kind):
    def body(m):
        rows = int(ONES[kind](torch.ones(3, 4), m.weight).sum())
        return torch.ones(rows, 3) @ m.weight

    model = Net(body, weight=matrix(3, 4)).to("meta")
    assert [analyze(model).macs for _ in range(2)] == [12 * 3 * 4] * 2


def test_autograd_in_one_model_does_not_take_apart_the_operators_of_another():
    def pool(m, x):
        return F.adaptive_avg_pool2d(x, 1)

    x, with_autograd = torch.ones(1, 2, 3, 5), Net(torch.inference_mode(False)(pool))
    first = analyze(with_autograd, x)
    assert analyze(Net(pool), x).by_operator("fvcore") == {"adaptive_avg_pool2d": 2 * 3 * 5}
    assert analyze(with_autograd, x) == first


def test_vmap_draws_for_each_item_after_a_plain_draw():
    def noise(m, x):
        return torch.vmap(lambda _: torch.randn_like(x).exp(), randomness="different")(x)

    x = torch.ones(3, 5)
    analyze(Net(lambda m, x: torch.randn_like(x)), x)
    assert analyze(Net(noise), x).flops == 3 * (3 * 5)


def test_einsum_follows_a_change_of_contraction_order(monkeypatch):
    class RightToLeft:
        def contract_path(*_, **__):
            return [(1, 2), (0, 1)], None

    monkeypatch.setattr(opt_einsum, "is_available", lambda: True)
    monkeypatch.setattr(opt_einsum, "get_opt_einsum", RightToLeft)
    model = Net(lambda m, *operands: torch.einsum("ij,jk,kl->il", *operands))
    inputs = (torch.ones(7, 5), torch.ones(5, 3), torch.ones(3, 2))
    for enabled, macs in ((True, 5 * 3 * 2 + 7 * 5 * 2), (False, 7 * 5 * 3 + 7 * 3 * 2)):
        monkeypatch.setattr(opt_einsum, "enabled", enabled)
        assert analyze(model, inputs).macs == macs


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "linear"])
def test_a_function_that_is_patched_between_analyses(name, monkeypatch):
    model, x = torch.nn.MultiheadAttention(8, 2), torch.ones(50, 8)
    call = {"query": x, "key": x, "value": x, "need_weights": False}
    projections, scores = 50 * 4 * 8 * 8, 2 * 50 * 50 * 8
    assert analyze(model, kwargs=call).macs == projections + scores
    if name == "linear":
        monkeypatch.setattr(F, name, lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))
    else:
        monkeypatch.setattr(F, name, lambda q, k, v, *_, **__: q @ (k.mT @ v))
    assert analyze(model, kwargs=call).macs == (scores if name == "linear" else projections + 2 * 2 * 50 * 4 * 4)


def test_a_view_method_that_is_patched_between_analyses(monkeypatch):
    model = Net(lambda m, x: x.transpose(0, 1) @ x)
    assert analyze(model, torch.ones(3, 3)).macs == 27
    monkeypatch.setattr(torch.Tensor, "transpose", lambda x, *_: x[:1], raising=False)
    assert analyze(model, torch.ones(3, 3)).macs == 9
