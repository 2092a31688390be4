"""The predicted time of a loop as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

# What sets a kernel's time: the GPU's arithmetic, its memory, or the rate at which the host launches kernels. The
# last is for the time in which the GPU waits for others.
BOUNDS = ("compute", "memory", "host", "waiting")


class TimeEntry(NamedTuple):
    """One operator in one module and phase, over all micro-batches of a step. Its time is split by what bounds it."""

    module: int  # the index in the report's modules; the optimizer's kernels are the root's
    operator: str  # as in a report's ``by_operator``, or the optimizer's name, or "fused" for a compiled kernel
    phase: str  # one of records.LOOP_PHASES
    launches: int
    flops: int  # that its products really run, at two to a MAC: without what a causal mask skips
    bytes: int  # that its kernels read and write
    compute_ms: float
    memory_ms: float
    host_ms: float
    waiting_ms: float = 0.0

    @property
    def ms(self) -> float:
        return self.compute_ms + self.memory_ms + self.host_ms + self.waiting_ms


@dataclass(frozen=True, kw_only=True)
class Time:
    """One call, or one optimizer step with all its micro-batches, once the loop has settled."""

    entries: tuple[TimeEntry, ...]
    ms_range: tuple[float, float]
    peak_dtype: str  # one of gpu.PEAK_DTYPES: what most of the products run in
    peak_flops: float  # the datasheet's FLOP/s for it, of which MFU is a share
    model_flops: int  # twice the MACs of the forward and backward passes
    hardware_flops: int  # the same with the recomputed ones
    samples: int | None  # None where the inputs show no batch
    tokens: int | None  # None where the inputs are not a batch of sequences of ids or embeddings
    extrapolated: tuple[str, ...] = ()  # why no measurement stands behind this time, each as a clause; empty if some do
    untimed: tuple[str, ...] = ()  # the unknown operators, which are charged only for their operands' bytes
    first_token_ms: float | None = None  # of a generation
    decoding_steps: int = 0  # likewise
    gpus: int = 1  # the FLOPs are one GPU's mean share, and the samples and tokens those of all

    @property
    def ms(self) -> float:
        return math.fsum(entry.ms for entry in self.entries)
