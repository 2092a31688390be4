"""The GPT-2-style decoder of llm-foundry's throughput tables, and their bfloat16 rows."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from analyzer.predict.catalog import GPUS
from analyzer.predict.parallel import Parallel
from analyzer.predict.training import Training
from benchmarks.prediction.jobs import Measured
from benchmarks.prediction.runs import rows_of

_VOCABULARY = 50368
# The H100's network is not given, and is left at the default. The A100's rows are all within one node.
_GPUS = {"h100_80gb": GPUS["h100"], "a100_80gb": GPUS["a100-80gb"]}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm_1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm_2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in self.qkv(self.norm_1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm_2(x))))


class Decoder(nn.Module):
    """Gives the loss."""

    def __init__(self, layers, width, heads, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_VOCABULARY, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, _VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), ids.flatten())


class Foundry(NamedTuple):
    """With float32 weights under autocast. ``form`` is "plain", or "transformers" for its GPT-2 without dropout."""

    name: str
    layers: int
    width: int
    heads: int
    batch: int
    length: int
    form: str = "plain"

    compiled = False

    def arguments(self):
        model = _model(self.form, self.layers, self.width, self.heads, self.length)
        ids = torch.ones(self.batch, self.length, dtype=torch.int64, device="meta")
        inputs = {"inputs": ids} if self.form == "plain" else {"kwargs": {"input_ids": ids, "labels": ids}}
        return {"model": model, **inputs, "autocast": torch.bfloat16}

    def tensor_plan(self):
        return None


@functools.lru_cache(maxsize=1)
def _model(form, layers, width, heads, length):
    with torch.device("meta"):
        if form == "plain":
            return Decoder(layers, width, heads, length)
        import transformers

        sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": length, "vocab_size": _VOCABULARY}
        config = transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
        return transformers.GPT2LMHeadModel(config).train()


def read_foundry(folder, form="plain"):
    """Three rows keep the weights gathered from forward to backward. They are taken as fully sharded, like the rest."""
    for row in rows_of(folder / "llm-foundry" / "train.csv"):
        if row["precision"] == "amp_bf16":
            sizes = (int(row[name]) for name in ("layers", "d_model", "heads", "micro_batch", "seq"))
            yield Measured(
                Foundry(row["model"], *sizes, form),
                _GPUS[row["gpu"]],
                Training(accumulate=int(row["grad_accum"]), checkpoint=row["activation_checkpointing"] == "True"),
                Parallel(data=int(row["gpus"]), shard="full"),
                float(row["tokens_per_s"]),
            )
