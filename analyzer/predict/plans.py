"""The ways to spread training over GPUs, and what is found of each, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt
from typing import NamedTuple

from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import MOST_GPUS, SHARDINGS, Parallel
from analyzer.predict.training import Training

_SECONDS_PER_DAY = 86_400


class RankBytes(NamedTuple):
    """The worst rank's, as in an estimate's ``memory``."""

    peak: int
    reserved: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One way to train. ``estimate`` gives the same for its ``parallel``, ``training`` and micro-batch."""

    parallel: Parallel
    training: Training
    micro_batch: int
    memory: RankBytes
    ms: float  # of a step over the global batch
    samples_per_second: float
    tokens_per_second: float | None  # None where the inputs are not sequences of tokens
    mfu: float
    extrapolated: bool  # no measurement stands behind its time; its estimate says why

    def days(self, *, tokens: float | None = None, samples: float | None = None) -> float | None:
        """For a job of so many tokens, or samples. None if the model takes no tokens."""
        amount, rate = (samples, self.samples_per_second) if tokens is None else (tokens, self.tokens_per_second)
        return None if amount is None or not rate else amount / rate / _SECONDS_PER_DAY


@dataclass(frozen=True, kw_only=True, repr=False)
class Search:
    """All that a search found. The renderings take this."""

    plans: tuple[Plan, ...]  # those that fit, fastest first
    model_name: str
    gpu: Gpu
    cluster: Parallel  # all the GPUs as replicas, with the nodes and the network
    global_batch: int
    is_batch_first: bool  # otherwise every plan has the inputs as they were given
    training: Training
    autocast: str | None
    compiled: bool
    smallest: Plan | None  # if none fits, one on the fewest GPUs that would do
    notes: tuple[str, ...]


def layouts(cluster: Parallel, tensor: int, micro_batches: int, most_stages: int) -> Iterator[Parallel]:
    """Each way to use all of the cluster's GPUs, with so many ``micro_batches`` shared evenly among the replicas."""
    for pipeline in divisors(cluster.gpus // tensor) if cluster.gpus % tensor == 0 else ():
        data = cluster.gpus // tensor // pipeline
        if pipeline <= most_stages and micro_batches % data == 0:
            for shard in (None, *SHARDINGS) if data > 1 else (None,):
                yield replace(cluster, data=data, shard=shard, tensor=tensor, pipeline=pipeline)


def leanest_layouts(cluster: Parallel, tensor: int, micro_batches: int, most_stages: int) -> list[Parallel]:
    """Those whose replicas shard something, on any number of whole nodes or part of one, from the fewest GPUs up."""
    node = cluster.gpus_per_node
    sizes = ((data, stages) for data in divisors(micro_batches) for stages in range(1, most_stages + 1))
    whole = [size for size in sizes if (gpus := size[0] * size[1] * tensor) < node or gpus % node == 0]
    return [
        replace(cluster, data=data, shard=shard, tensor=tensor, pipeline=stages)
        for data, stages in sorted(whole, key=lambda size: (size[0] * size[1], size[1]))
        if data * stages * tensor <= MOST_GPUS
        for shard in (SHARDINGS if data > 1 else (None,))
    ]


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
