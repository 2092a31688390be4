"""The figures of an estimate as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from analyzer.analysis.counts import Counts, Memory
from analyzer.predict.gpu import Gpu
from analyzer.predict.training import Training

LOOP_PHASES = ("forward", "backward", "recompute", "optimizer")
# All that is allocated at any moment is of one of these kinds.
HOLDERS = ("parameters", "buffers", "inputs", "activations", "gradients", "optimizer state", "temporaries", "workspace")


@dataclass(frozen=True, repr=False)
class GpuMemory(Memory):
    """Bytes on the GPU once the loop has settled.

    ``peak`` is what ``torch.cuda.max_memory_allocated()`` would give. ``reserved`` is what nvidia-smi would show: all
    that torch's allocator has taken from the driver, and the ``context``. ``at_peak`` adds up to ``peak``.
    """

    reserved: int = field(kw_only=True)
    context: int = field(kw_only=True)
    peak_phase: str = field(kw_only=True)  # one of LOOP_PHASES, as are the phases in the timeline
    at_peak: tuple[tuple[str, int], ...] = field(kw_only=True)  # (one of HOLDERS, bytes), the largest first


class Remedy(NamedTuple):
    """A change to a run that does not fit, and the memory with it."""

    change: str  # in words, such as "activation checkpointing"
    peak: int
    reserved: int
    fits: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class Prediction:
    """All that an estimate holds. The renderings and the file take this, as they take Counts for a report."""

    report: Counts  # the exact count of one micro-batch
    gpu: Gpu
    memory: GpuMemory  # its modules are the report's
    training: Training | None = None
    autocast: str | None = None  # a dtype's name
    remedies: tuple[Remedy, ...] = ()
    notes: tuple[str, ...] = ()  # the report's included

    @property
    def fits(self) -> bool:
        """Whether ``memory.reserved`` is within the GPU's memory."""
        return self.memory.reserved <= self.gpu.memory
