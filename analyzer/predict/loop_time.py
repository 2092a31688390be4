"""The time of one step of a loop, from the kernels of one traced pass. The loop is that of ``loop.py``."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import charged_modules
from analyzer.graph import Graph, Lifetimes
from analyzer.predict.gpu import Gpu
from analyzer.predict.speed import evidence
from analyzer.predict.speed.chip import Chip, chip_of
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.tasks import Task, accumulating, tasks_of, updating
from analyzer.predict.speed.timeline import Machine, finishing_times
from analyzer.predict.times import Time, TimeEntry
from analyzer.predict.training import Training
from handles import Cost, Op

_LEAST_SHARE_OF_FLOPS = 0.1  # for a dtype's peak to be the one that MFU is a share of


class Batch(NamedTuple):
    """What one call takes in."""

    samples: int | None
    tokens: int | None


class Step(NamedTuple):
    """A step's last micro-batch and its optimizer follow each other without a wait, and so are played together."""

    parts: list[tuple[list[Task], int]]  # tasks, and how often they run

    def seconds(self, machine: Machine, gpu_factor: float = 1, host_factor: float = 1) -> float:
        factors = {"gpu_factor": gpu_factor, "host_factor": host_factor}
        return sum(times * finishing_times(tasks, machine, **factors)[-1] for tasks, times in self.parts if tasks)

    def demands(self) -> Counter[Demand]:
        """How often each demand runs."""
        counted: Counter[Demand] = Counter()
        for tasks, times in self.parts:
            for demands, calls in Counter(task.work.demands for task in tasks).items():
                for demand in demands:
                    counted[demand] += times * calls
        return counted

    def least_seconds(self, chip: Chip) -> float:
        """What the datasheet allows at best, kernel by kernel."""
        demands = self.demands().items()
        return sum(times * max(d.flops / chip.peaks[d.dtype], d.bytes / chip.bandwidth) for d, times in demands)


def step_of(
    lifetimes: Lifetimes, chip: Chip, training: Training | None, cost_of: Callable[[Op], Cost | None], compiled: bool
) -> Step:
    first = tasks_of(lifetimes, chip, cost_of, compiled=compiled)
    if training is None or training.accumulate == 1:
        return Step([(first + (updating(lifetimes, training) if training else []), 1)])
    makers = {storage: lifetimes.nodes[node].call for nbytes, storage, node in lifetimes.events if nbytes > 0 <= node}
    later = first + accumulating(lifetimes, makers)
    parts = [(first, 1), (later, training.accumulate - 2), (later + updating(lifetimes, training), 1)]
    return Step([part for part in parts if part[1]])


def loop_time(
    graph: Graph,
    report: Counts,
    gpu: Gpu,
    training: Training | None,
    *,
    compiled: bool,
    batch: Batch,
    cost_of: Callable[[Op], Cost | None],
) -> Time:
    """``graph`` is one pass as on CUDA, with its kernels, and ``report`` has its counts."""
    chip = chip_of(gpu, graph.lifetimes.tf32)
    machine, step = Machine(gpu, chip), step_of(graph.lifetimes, chip, training, cost_of, compiled)
    entries = _entries(step, machine, charged_modules(graph.modules, graph.calls))
    workload = workload_of(step, machine, chip, trains=training is not None, compiled=compiled)
    spreads = zip(evidence.gpu_spread(gpu, workload), evidence.HOST_SPREAD)
    low, high = (1e3 * step.seconds(machine, *factors) for factors in spreads)
    passes = training.accumulate if training else 1
    return Time(
        entries=entries,
        ms_range=(max(low, 1e3 * step.least_seconds(chip)), high),
        peak_dtype=workload.dtype,
        peak_flops=chip.peaks[workload.dtype],
        model_flops=2 * passes * (report.macs - report.total("macs", phase="recompute")),
        hardware_flops=2 * passes * report.macs,
        samples=batch.samples and passes * batch.samples,
        tokens=batch.tokens and passes * batch.tokens,
        extrapolated=tuple(evidence.why_extrapolated(gpu, workload)),
        untimed=tuple(report.unknown_ops),
    )


def _entries(step: Step, machine: Machine, modules: list[int]) -> tuple[TimeEntry, ...]:
    """The time for which the GPU waits for a task is the host's, and so is the time that it takes to start one."""
    sums: dict[tuple[int, str, str], list[float]] = defaultdict(lambda: [0.0] * 6)
    for tasks, times in step.parts:
        start = 0.0
        for (call, operator, phase, work, _), end in zip(tasks, finishing_times(tasks, machine)):
            compute, memory, _ = machine.busy(work.demands)
            row = sums[modules[call], operator, phase]
            for demand in work.demands:
                row[0] += times * demand.launches
                row[1] += times * demand.flops
                row[2] += times * demand.bytes
            row[3] += times * 1e3 * compute
            row[4] += times * 1e3 * memory
            row[5] += times * 1e3 * max(0.0, end - start - compute - memory)
            start = end
    rows = ((key, row) for key, row in sums.items() if any(row))
    return tuple(TimeEntry(*key, round(row[0]), round(row[1]), round(row[2]), *row[3:]) for key, row in rows)


def workload_of(step: Step, machine: Machine, chip: Chip, *, trains: bool, compiled: bool) -> evidence.Workload:
    flops: dict[str, float] = defaultdict(float)
    seconds: dict[str, float] = defaultdict(float)
    for demand, times in step.demands().items():
        busy = machine.busy((demand,))
        flops[demand.dtype] += times * demand.flops
        seconds[demand.family] += times * (busy.compute + busy.memory)
    large = [dtype for dtype, amount in flops.items() if amount > _LEAST_SHARE_OF_FLOPS * sum(flops.values())]
    dtype = max(large, key=chip.peaks.__getitem__, default="float32")
    working, whole = sum(seconds.values()), step.seconds(machine)
    shares = {family: amount / working for family, amount in seconds.items() if amount}
    return evidence.Workload(trains, compiled, dtype, 1 - working / whole if whole else 0.0, shares)
