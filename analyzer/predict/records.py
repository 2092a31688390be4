"""The figures of an estimate as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from analyzer.analysis.counts import Counts, Memory, subtree
from analyzer.analysis.rollup import roll_up
from analyzer.errors import AnalysisError, unknown_name
from analyzer.graph import STAGES
from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import Parallel
from analyzer.predict.times import BOUNDS, Time, TimeEntry
from analyzer.predict.training import Training

LOOP_PHASES = ("forward", *STAGES, "backward", "recompute", "optimizer", "communication", "bubble")
# All that is allocated at any moment is of one of these kinds.
HOLDERS: tuple[str, ...] = (
    "parameters",
    "buffers",
    "inputs",
    "activations",
    "gradients",
    "optimizer state",
    "temporaries",
    "workspace",
)
HOLDERS += ("gathered weights", "communication buffers")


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
    compiled: bool = False
    parallel: Parallel | None = None  # without its tensor_plan; ``memory`` is then the worst rank's
    time: Time | None = None  # None for a GPU whose rates are not given, and then a note says so
    _quantized: bool = field(default=False, compare=False)  # some weights are; an older file does not say

    @property
    def fits(self) -> bool:
        """Whether ``memory.reserved`` is within the GPU's memory."""
        return self.memory.reserved <= self.gpu.memory

    @property
    def ms(self) -> float | None:
        """The predicted time of one call, or of one optimizer step with all its micro-batches."""
        return None if self.time is None else self.time.ms

    @property
    def ms_range(self) -> tuple[float, float] | None:
        """The times between which a real run is expected, four times in five or more."""
        return None if self.time is None else self.time.ms_range

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilization: twice the forward and backward MACs a second, as a share of the datasheet's peak."""
        return None if self.time is None else self._per_second(self.time.model_flops / self.time.peak_flops)

    @property
    def hfu(self) -> float | None:
        """Hardware FLOPs utilization: as ``mfu``, with the work that checkpoints repeat."""
        return None if self.time is None else self._per_second(self.time.hardware_flops / self.time.peak_flops)

    @property
    def samples_per_second(self) -> float | None:
        """The batch is taken to be the inputs' first dimension."""
        return None if self.time is None else self._per_second(self.time.samples)

    @property
    def tokens_per_second(self) -> float | None:
        """The tokens that the model takes, as ids or ``inputs_embeds``, or else None.

        For a generation, they are the new tokens of all sequences, over the whole time with the prefill.
        """
        return None if self.time is None else self._per_second(self.time.tokens)

    @property
    def first_token_ms(self) -> float | None:
        """For a generation, the time to the first token."""
        return None if self.time is None else self.time.first_token_ms

    @property
    def ms_per_token(self) -> float | None:
        """For a generation, the mean time from one token of a sequence to its next."""
        if self.time is None or not self.time.decoding_steps:
            return None
        phases = self.by_phase()  # communication is a phase of its own, whichever stage it is in
        ms = self.time.ms - (self.first_token_ms or 0) if "communication" in phases else phases.get("decode", 0.0)
        return ms / self.time.decoding_steps

    def by_module(self, *, phase: str | None = None) -> dict[str, float]:
        """Every module's predicted ms, its children included; ``""`` is the root, which also has the optimizer."""
        rows = self.report.modules
        own = ((entry.module, entry.ms) for entry in self._entries("", phase))
        return {row.name: float(ms) for row, ms in zip(rows, roll_up([row.parent for row in rows], own))}

    def by_operator(self, *, module: str = "", phase: str | None = None) -> dict[str, float]:
        """A module's predicted ms, split by operator."""
        return _sum_by((entry.operator, entry.ms) for entry in self._entries(module, phase))

    def by_phase(self, *, module: str = "") -> dict[str, float]:
        """A module's predicted ms, split into forward (or prefill and decode), backward, recompute and optimizer.

        On many GPUs there are also the communication that nothing overlaps, and a pipeline's bubble.
        """
        return _sum_by((entry.phase, entry.ms) for entry in self._entries(module, None))

    def by_bound(self, *, module: str = "", phase: str | None = None) -> dict[str, float]:
        """A module's predicted ms, split by what bounds each kernel: compute, memory, host or waiting."""
        entries = self._entries(module, phase)
        return _sum_by((bound, getattr(entry, f"{bound}_ms")) for bound in BOUNDS for entry in entries)

    def _per_second(self, amount: float | None) -> float | None:
        return None if amount is None or not self.ms else amount / self.ms * 1e3

    def _entries(self, module: str, phase: str | None) -> list[TimeEntry]:
        if self.time is None:
            raise AnalysisError(
                f"this estimate has no time, which takes the peak_flops and bandwidth of {self.gpu.name}"
            )
        if phase is not None and phase not in LOOP_PHASES:
            raise unknown_name("phase", phase, LOOP_PHASES)
        within = subtree(self.report, module)
        return [entry for entry in self.time.entries if entry.module in within and phase in (None, entry.phase)]


def _sum_by(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for key, ms in pairs:
        sums[key] += ms
    return {key: ms for key, ms in sums.items() if ms}
