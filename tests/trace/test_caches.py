"""memory.cache, however the cache is passed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from analyzer import analyze

B, H, D, PAST = 2, 3, 8, 50
TOKEN = 2 * B * H * D * 4  # the bytes of one token's keys and values


class Layer(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.qkv = pack, nn.Linear(D, 3 * D)

    def forward(self, x, earlier=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        if earlier is not None:
            k, v = (torch.cat(parts, 2) for parts in zip(earlier[0], (k, v)))
        return self.pack(F.scaled_dot_product_attention(q, k, v).flatten(1), k, v)


class MyCache:
    def __init__(self, *tensors):
        self.tensors, self.length = tensors, torch.zeros(())


PACKS = {
    "legacy": lambda out, k, v: (out, ((k, v),)),
    "flat": lambda out, k, v: (out, k, v),
    "stacked": lambda out, k, v: (out, [torch.stack([k, v])]),
    "named": lambda out, k, v: {"logits": out, "presents": [k.flatten(2), v.flatten(2)]},
    "object": lambda out, k, v: (out, MyCache(k, v)),
}


@pytest.mark.parametrize("name", PACKS)
def test_a_prefill(name):
    assert analyze(Layer(PACKS[name]), torch.ones(B, H, 5, D)).memory.cache == 5 * TOKEN


def test_a_step_shows_the_cache_once():
    earlier = ((torch.ones(B, H, PAST, D), torch.ones(B, H, PAST, D)),)
    report = analyze(Layer(PACKS["legacy"]), (torch.ones(B, H, 1, D), earlier))
    memory, one = report.memory, B * H * D * 4
    assert (memory.cache, memory.inputs, memory.outputs) == (51 * TOKEN, 50 * TOKEN + one, 51 * TOKEN + one)
    assert "inputs 192 B, outputs 192 B, cache 19.1 KiB." in report.table(memory=True)
    assert "The KV cache or recurrent state is 19.1 KiB." in report.table()


def test_a_static_cache_in_buffers():
    class Static(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("k", "v", "table"):
                self.register_buffer(name, torch.zeros(B, H, PAST, D))

        def forward(self, x, position):
            self.k[:, :, position], self.v[:, :, position] = x, x
            return F.scaled_dot_product_attention(x, self.k + self.table, self.v)

    memory = analyze(Static(), (torch.ones(B, H, 1, D), torch.tensor([3]))).memory
    assert memory.cache == memory.cache_overlap[0] == PAST * TOKEN


def test_a_recurrent_state():
    assert analyze(nn.LSTM(7, 5, num_layers=3), torch.ones(11, B, 7)).memory.cache == 2 * 3 * B * 5 * 4


def test_other_tensors_are_no_cache():
    class Plain(nn.Module):
        def forward(self, q, k, v, state, past_values):
            return F.scaled_dot_product_attention(q, k, v), [q.sum(-1, True), k.sum(-1, True)]

    qkv, named = torch.ones(3, B, H, 5, D).unbind(), {"state": [torch.ones(2, 2)], "past_values": torch.ones(2, 2)}
    assert analyze(Plain(), qkv, named).memory.cache == 0
