"""A run on many GPUs, in words."""

from __future__ import annotations

from analyzer.predict.parallel import Parallel

_METHODS = {None: "DDP", "optimizer": "ZeRO-1", "full": "FSDP"}


def layout_words(parallel: Parallel, *, trains: bool = True) -> str:
    """
    >>> layout_words(Parallel(data=4, shard="full", tensor=8, pipeline=2))
    '4 replicas under FSDP, tensor parallelism over 8, a pipeline of 2 stages'
    """
    method = f" under {_METHODS[parallel.shard]}" if trains or parallel.shard == "full" else ""
    parts = {
        f"{parallel.data:,} replicas{method}": parallel.data,
        f"tensor parallelism over {parallel.tensor:,}": parallel.tensor,
        f"a pipeline of {parallel.pipeline:,} stages": parallel.pipeline,
    }
    return ", ".join(words for words, size in parts.items() if size > 1) or "no parallelism"


def cluster_words(parallel: Parallel) -> str:
    if parallel.gpus <= parallel.gpus_per_node:
        return "one node"
    return f"nodes of {parallel.gpus_per_node:,}, with {float(parallel.network) * 8 / 1e9:,g} Gb/s for each GPU"
