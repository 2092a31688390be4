"""Llama 3 as torchtitan trains it, and the runs that its authors published.

The weights are bfloat16 with float32 masters, which is what FSDP2's mixed precision amounts to. There is no autocast.
"""

import functools
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import Gpu, arguments_of
from analyzer.predict.parallel import Parallel
from analyzer.predict.training import Training
from benchmarks.prediction.jobs import Measured
from benchmarks.prediction.runs import rows_of

# Their H100 has slower memory and a lower power limit than the usual one. Its unknown peak is taken as the same.
H100_96GB = Gpu(
    **arguments_of(GPUS["h100"]) | {"name": "h100-96gb", "memory": "95GiB", "bandwidth": 2.4e12, "watts": 500}
)
_GPUS = {"H100-96GB-HBM2e-500W": H100_96GB, "A100-80GB": GPUS["a100-80gb"]}
_ALWAYS_SAVED = ("scaled_dot_product", "reduce_scatter_tensor")
_TENSOR_PLAN = {
    "tok_embeddings": "rowwise_scatter_sequence",
    "layers.*.*_norm": "sequence_parallel",
    "layers.*.attention": "gather_sequence",
    "layers.*.attention.w[qkv]": "colwise",
    "layers.*.attention.wo": "rowwise_scatter_sequence",
    "layers.*.feed_forward": "gather_sequence",
    "layers.*.feed_forward.w[13]": "colwise",
    "layers.*.feed_forward.w2": "rowwise_scatter_sequence",
    "norm": "sequence_parallel",
    "output": "colwise_parallel_loss",
}


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def _rotated(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.width, self.repeats = shape.hidden // shape.heads, shape.heads // shape.kv_heads
        self.wq, self.wk, self.wv, self.wo = (
            nn.Linear(shape.hidden, heads * self.width, bias=False)
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
        )

    def forward(self, x, turns):
        q, k, v = (layer(x).unflatten(-1, (-1, self.width)) for layer in (self.wq, self.wk, self.wv))
        q, k = _rotated(q, turns), _rotated(k, turns)
        k, v = (y[:, :, :, None].expand(-1, -1, -1, self.repeats, -1).flatten(2, 3) for y in (k, v))
        mixed = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(shape.hidden, shape.ffn, bias=False) for _ in range(2))
        self.w2 = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def _saving_every_other_product():
    seen = Counter()

    def policy(context, operator, *args, **kwargs):
        is_product = operator is torch.ops.aten.mm.default
        seen[context.is_recompute] += is_product
        saves = seen[context.is_recompute] % 2 if is_product else any(name in str(operator) for name in _ALWAYS_SAVED)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Block(nn.Module):
    def __init__(self, shape, checkpointing):
        super().__init__()
        self.attention_norm, self.attention = Norm(shape.hidden), Attention(shape)
        self.ffn_norm, self.feed_forward = Norm(shape.hidden), FeedForward(shape)
        self.checkpointing = checkpointing

    def forward(self, x, turns):
        if self.checkpointing == "selective-op":
            return checkpoint(self._compute, x, turns, use_reentrant=False, context_fn=_saving_every_other_product)
        if self.checkpointing == "full":
            return checkpoint(self._compute, x, turns, use_reentrant=False)
        return self._compute(x, turns)

    def _compute(self, x, turns):
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    """Gives the loss. ``checkpointing`` is "none", "full", "selective-op" or "selective-layer" (every other block)."""

    def __init__(self, shape, length, checkpointing):
        super().__init__()
        kinds = ("none", "full") if checkpointing == "selective-layer" else (checkpointing,) * 2
        self.tok_embeddings = nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(Block(shape, kinds[index % 2]) for index in range(shape.layers))
        self.norm, self.output = Norm(shape.hidden), nn.Linear(shape.hidden, shape.vocab, bias=False)
        self.to(torch.bfloat16)
        self.register_buffer("turns", torch.empty(length, shape.hidden // shape.heads // 2, dtype=torch.complex64))

    def forward(self, ids):
        x = self.tok_embeddings(ids)
        for layer in self.layers:
            x = layer(x, self.turns)
        return F.cross_entropy(self.output(self.norm(x)).flatten(0, 1).float(), ids.flatten())


class Titan(NamedTuple):
    name: str
    shape: Shape
    batch: int
    length: int
    checkpointing: str
    compiled: bool = False

    def arguments(self):
        ids = torch.ones(self.batch, self.length, dtype=torch.int64, device="meta")
        return {"model": _model(self.shape, self.length, self.checkpointing), "inputs": ids}

    def tensor_plan(self):
        return _TENSOR_PLAN


@functools.lru_cache(maxsize=1)
def _model(*description):
    with torch.device("meta"):
        return Llama(*description)


def read_titan(folder):
    """The rows without float8 and without asynchronous tensor parallelism."""
    for row in rows_of(folder / "torchtitan" / "train.csv"):
        if row["float8"] or row["async_tp"] == "1":
            continue
        shape = Shape(*(int(row[name]) for name in Shape._fields))
        sizes = int(row["local_batch"]), int(row["seq"])
        yield Measured(
            Titan(row["model"], shape, *sizes, row["checkpointing"], row["compile"] == "1"),
            _GPUS[row["gpu"]],
            Training("adamw", master_weights=True),
            Parallel(data=int(row["fsdp"]), shard="full", tensor=int(row["tp"])),
            float(row["tokens_per_s_per_gpu"]) * int(row["gpus"]),
            float(row["memory_gib"]) if row["memory_gib"] else None,
        )
