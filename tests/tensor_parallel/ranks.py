"""A small decoder, plans for it and for transformers' Llama, and one rank's figures."""

from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from analyzer import Gpu, Report, Training
from analyzer.api import report_of
from analyzer.estimates import as_gpu
from analyzer.estimator import job_for
from analyzer.predict.parallel import Parallel
from analyzer.tensor_parallel import notes_on_split, split_across
from analyzer.trace import trace
from analyzer.trace.torch_internals.fake_mesh import why_no_fake_mesh
from handles.collectives import collective_of

needs_dtensor = pytest.mark.skipif(why_no_fake_mesh() is not None, reason=why_no_fake_mesh() or "")

GPU: Gpu = as_gpu("h100")
BATCH, LENGTH, WIDTH, INNER, HEADS, KEY_HEADS, HEAD, VOCABULARY, LAYERS = 3, 20, 96, 160, 12, 4, 8, 200, 2
TOKENS = BATCH * LENGTH
IDS = torch.ones(BATCH, LENGTH, dtype=torch.int64)

PLAIN = {"layers.*.attention.[qkv]": "colwise", "layers.*.attention.out": "rowwise"}
PLAIN |= {"layers.*.mlp.up": "colwise", "layers.*.mlp.down": "rowwise"}
BY_SEQUENCE = {
    **{name: "rowwise_scatter_sequence" if style == "rowwise" else style for name, style in PLAIN.items()},
    **dict.fromkeys(("layers.*.attention", "layers.*.mlp"), "gather_sequence"),
    **{"embedding": "rowwise_scatter_sequence", "layers.*.norm?": "sequence_parallel", "head": "colwise_parallel_loss"},
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.n_kv_heads = HEADS, KEY_HEADS
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * HEAD, bias=False) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
        self.out = nn.Linear(HEADS * HEAD, WIDTH, bias=False)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        k, v = (layer(x).unflatten(-1, (self.n_kv_heads, -1)).transpose(1, 2) for layer in (self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = (
            nn.RMSNorm(WIDTH),
            Attention(),
            nn.RMSNorm(WIDTH),
            nn.Sequential(),
        )
        for name, layer in {"up": nn.Linear(WIDTH, INNER), "act": nn.GELU(), "down": nn.Linear(INNER, WIDTH)}.items():
            self.mlp.add_module(name, layer)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, vocabulary=VOCABULARY, tied=False):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.to(torch.bfloat16)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.layers(self.embedding(ids))).flatten(0, 1).float(), ids.flatten())


class Rank(NamedTuple):
    report: Report
    sent: Counter  # by (phase, kind, bytes)
    notes: tuple[str, ...]


def rank_of(model, ranks, plan=None, inputs=IDS, kwargs=None, *, trains=False, **options):
    training = Training() if trains is True else trains or None
    whole = job_for(model, inputs, kwargs, gpu=GPU, training=training, **options)
    with split_across(whole, Parallel(tensor=ranks, tensor_plan=plan)) as job:
        graph = trace(job)
    found = [(node.phase, collective) for node in graph.nodes if (collective := collective_of(node.op))]
    assert {collective.group_size for _, collective in found} <= {ranks}
    sent = Counter((phase, collective.kind, collective.nbytes) for phase, collective in found)
    return Rank(report_of(graph, job.handles, None), sent, notes_on_split(job))
