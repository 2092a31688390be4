"""The time of one step of a loop, from the kernels of one traced pass. The loop is that of ``loop.py``."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import charged_modules
from analyzer.graph import Graph, Kernel, Lifetimes, Node
from analyzer.predict.decoding import tasks_by_span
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
    births = (event for event in lifetimes.events if event.nbytes > 0 and event.node >= 0)
    makers = {event.storage: lifetimes.nodes[event.node].call for event in births}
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
    machine, first_token_ms = Machine(gpu, chip), None
    if graph.generation is None:
        step = step_of(graph.lifetimes, chip, training, cost_of, compiled)
    else:
        step = Step(tasks_by_span(graph, chip, cost_of, compiled=compiled and not graph.compiles_decoding))
        prefill = next((at for at, span in enumerate(graph.spans) if span.stage == "decode"), len(step.parts) - 1)
        first_token_ms = 1e3 * Step(step.parts[:prefill]).seconds(machine)
        batch = Batch(graph.generation.sequences, graph.generation.sequences * graph.generation.new_tokens)
    entries = _entries(step, machine, charged_modules(graph.modules, graph.calls))
    workload = workload_of(step, machine, chip, trains=training is not None, compiled=compiled)._replace(
        samples=batch.samples,
        tokens=batch.tokens if graph.generation is None else batch.samples,  # in one step of decoding
        has_unknown_operators=bool(report.unknown_ops),
        compiles_decoding=graph.compiles_decoding,
    )
    spreads = zip(evidence.gpu_spread(gpu, workload), evidence.HOST_SPREAD)
    low, high = (1e3 * step.seconds(machine, *factors) for factors in spreads)
    passes = training.accumulate if training else 1
    macs, repeated_macs = _macs_on_gpu(graph.lifetimes, report, cost_of)
    return Time(
        entries=entries,
        ms_range=(max(low, 1e3 * step.least_seconds(chip)), high),
        peak_dtype=workload.dtype,
        peak_flops=chip.peaks[workload.dtype],
        model_flops=2 * passes * (macs - repeated_macs),
        hardware_flops=2 * passes * macs,
        samples=batch.samples and passes * batch.samples,
        tokens=batch.tokens and passes * batch.tokens,
        extrapolated=tuple(evidence.why_extrapolated(gpu, workload)),
        untimed=tuple(report.unknown_ops),
        first_token_ms=first_token_ms,
        decoding_steps=graph.decoding_steps,
    )


def kernels_on_host(lifetimes: Lifetimes) -> Iterator[tuple[Node, Kernel]]:
    """Those that work on CPU tensors alone."""
    for node in lifetimes.nodes:
        for kernel in node.kernels:
            if {tensor.device for tensor in (*kernel.inputs, *kernel.outputs)} == {"cpu"}:
                yield node, kernel


def _macs_on_gpu(lifetimes: Lifetimes, report: Counts, cost_of: Callable[[Op], Cost | None]) -> tuple[int, int]:
    """All of them, and those that checkpoints compute again."""
    on_host: Counter[str] = Counter()
    for node, kernel in kernels_on_host(lifetimes):
        on_host[node.phase] += cost.macs if (cost := cost_of(kernel.op)) else 0
    return max(0, report.macs - on_host.total()), max(0, report.total("macs", phase="recompute") - on_host["recompute"])


@dataclass
class _Sums:
    """The amounts of a TimeEntry, as they are added up."""

    launches: int = 0
    flops: float = 0
    bytes: float = 0
    compute: float = 0  # seconds, like the next two
    memory: float = 0
    host: float = 0

    def entry(self, module: int, operator: str, phase: str) -> TimeEntry:
        times_ms = 1e3 * self.compute, 1e3 * self.memory, 1e3 * self.host
        return TimeEntry(module, operator, phase, self.launches, round(self.flops), round(self.bytes), *times_ms)


def _entries(step: Step, machine: Machine, modules: list[int]) -> tuple[TimeEntry, ...]:
    """The time for which the GPU waits for a task is the host's, and so is the time that it takes to start one."""
    sums: dict[tuple[int, str, str], _Sums] = defaultdict(_Sums)
    for tasks, times in step.parts:
        start = 0.0
        for (call, operator, phase, work, _), end in zip(tasks, finishing_times(tasks, machine)):
            compute, memory, _ = machine.busy(work.demands)
            row = sums[modules[call], operator, phase]
            for demand in work.demands:
                row.launches += times * demand.launches
                row.flops += times * demand.flops
                row.bytes += times * demand.bytes
            row.compute += times * compute
            row.memory += times * memory
            row.host += times * max(0.0, end - start - compute - memory)
            start = end
    return tuple(row.entry(*key) for key, row in sums.items() if row != _Sums())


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
