"""The Ultra-Scale Playbook's runs of nanotron, as transformers' Llama with bfloat16 weights and float32 masters."""

import functools
from typing import NamedTuple

import torch

from analyzer.predict.catalog import GPUS
from analyzer.predict.parallel import Parallel
from analyzer.predict.training import Training
from benchmarks.prediction.jobs import Measured
from benchmarks.prediction.runs import rows_of
from benchmarks.prediction.titan import Shape

# As nanotron divides it: the norms along the sequence, and the loss along the vocabulary.
_NANOTRON_PLAN = {
    "embed_tokens": "rowwise_scatter_sequence",
    "layers.*.*layernorm": "sequence_parallel",
    "self_attn": "gather_sequence",
    "[qkv]_proj": "colwise",
    "o_proj": "rowwise_scatter_sequence",
    "mlp": "gather_sequence",
    "gate_proj": "colwise",
    "up_proj": "colwise",
    "down_proj": "rowwise_scatter_sequence",
    "model.norm": "sequence_parallel",
    "lm_head": "colwise_parallel_loss",
}


class Nanotron(NamedTuple):
    name: str
    shape: Shape
    tied: bool
    batch: int
    length: int
    plan: str | None  # "nanotron", or None for the one that the model carries

    compiled = False

    def arguments(self):
        ids = torch.ones(self.batch, self.length, dtype=torch.int64, device="meta")
        return {"model": _model(self.shape, self.tied), "kwargs": {"input_ids": ids, "labels": ids}}

    def tensor_plan(self):
        return _NANOTRON_PLAN if self.plan else None


@functools.lru_cache(maxsize=1)
def _model(shape, tied):
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.ffn,
        vocab_size=shape.vocab,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16).train()


def read_ultrascale(folder, plan="nanotron"):
    """The runs that finished, less those with more stages than layers, which ``estimate`` refuses."""
    for row in rows_of(folder / "ultrascale" / "runs.csv"):
        if row["status"] != "ok" or int(row["pp"]) > int(row["layers"]):
            continue
        shape, tensor = Shape(*(int(row[name]) for name in Shape._fields)), int(row["tp"])
        sizes = int(row["micro_batch"]), int(row["seq"])
        shard = "optimizer" if row["zero"] == "1" else None
        yield Measured(
            Nanotron(row["model"], shape, row["tied"] == "True", *sizes, plan if tensor > 1 else None),
            GPUS["h100"],
            Training("adamw-fused", accumulate=int(row["grad_accum"]), master_weights=True),
            Parallel(data=int(row["dp"]), shard=shard, tensor=tensor, pipeline=int(row["pp"])),
            float(row["tokens_per_s"]),
            float(row["memory_gib"]) if row["memory_gib"] else None,
        )
