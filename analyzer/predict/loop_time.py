"""The time of one step of a loop, from the kernels of one traced pass. The loop is that of ``loop.py``."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import charged_modules
from analyzer.graph import Graph, Kernel, Lifetimes, Node
from analyzer.predict.decoding import tasks_by_span
from analyzer.predict.gpu import Gpu
from analyzer.predict.speed import evidence
from analyzer.predict.speed.chip import Chip, chip_of
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.exchanges import Exchange, Overlap
from analyzer.predict.speed.links import Group, Links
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

    def seconds(self, machine: Machine, gpu_factor: float = 1, host_factor: float = 1, link_factor: float = 1) -> float:
        factors = {"gpu_factor": gpu_factor, "host_factor": host_factor, "link_factor": link_factor}
        return sum(times * finishing_times(tasks, machine, **factors)[-1] for tasks, times in self.parts if tasks)

    def demands(self) -> Counter[Demand]:
        """How often each demand runs."""
        counted: Counter[Demand] = Counter()
        for tasks, times in self.parts:
            for demands, calls in Counter(task.work.demands for task in tasks).items():
                for demand in demands:
                    counted[demand] += times * calls
        return counted

    def exchanges(self) -> set[Exchange]:
        return {task.work.exchange for tasks, _ in self.parts for task in tasks if task.work.exchange}

    def groups(self, links: Links) -> set[Group]:
        return {links.traced(exchange.collective, exchange.stride) for exchange in self.exchanges()}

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


class Loop(NamedTuple):
    """What the time of a traced pass is worked out from."""

    graph: Graph  # as on CUDA, with its kernels
    gpu: Gpu
    compiled: bool
    batch: Batch
    cost_of: Callable[[Op], Cost | None]
    macs: int  # on the GPU, in one pass
    repeated_macs: int  # those of them that checkpoints compute again
    unknown_ops: tuple[str, ...]

    @property
    def chip(self) -> Chip:
        return chip_of(self.gpu, self.graph.lifetimes.tf32)

    def step(self, training: Training | None) -> Step:
        graph = self.graph
        if graph.generation is None:
            return step_of(graph.lifetimes, self.chip, training, self.cost_of, self.compiled)
        compiled = self.compiled and not graph.compiles_decoding
        return Step(tasks_by_span(graph, self.chip, self.cost_of, compiled=compiled))

    def workload(self, step: Step, machine: Machine, training: Training | None) -> evidence.Workload:
        generation = self.graph.generation
        return workload_of(step, machine, self.chip, trains=training is not None, compiled=self.compiled)._replace(
            samples=generation.sequences if generation else self.batch.samples,
            tokens=generation.sequences if generation else self.batch.tokens,  # in one step of decoding
            has_unknown_operators=bool(self.unknown_ops),
            compiles_decoding=self.graph.compiles_decoding,
            gpus=machine.gpus,
        )

    def time(self, training: Training | None, links: Links | None = None) -> Time:
        """Of the pass as it was traced, with the collectives that are in it."""
        step = self.step(training)
        gpus = max((exchange.collective.group_size * exchange.stride for exchange in step.exchanges()), default=1)
        machine = Machine(self.gpu, self.chip, links=links, gpus=max(gpus, 1))
        workload, groups = self.workload(step, machine, training), step.groups(machine.links)
        low, high = (
            1e3 * step.seconds(machine, *x) for x in evidence.factors(self.gpu, workload, machine.links, groups)
        )
        entries = entries_of(step, machine, charged_modules(self.graph.modules, self.graph.calls))
        waiting = sum(entry.waiting_ms for entry in entries) / (sum(entry.ms for entry in entries) or 1)
        decoding = next((at for at, span in enumerate(self.graph.spans) if span.stage == "decode"), len(step.parts) - 1)
        prefill = Step(step.parts[:decoding])
        return self.described(
            training,
            workload,
            entries=entries,
            ms_range=(max(low, 1e3 * step.least_seconds(self.chip)), high),
            extrapolated=(
                *evidence.why_extrapolated(self.gpu, workload),
                *evidence.why_links(self.gpu, workload, machine.links, groups, waiting),
            ),
            first_token_ms=1e3 * prefill.seconds(machine) if self.graph.generation else None,
            decoding_steps=self.graph.decoding_steps,
        )

    def described(self, training: Training | None, workload: evidence.Workload, **times: Any) -> Time:
        """These times, with the amounts that one replica gets done in them."""
        passes, (samples, tokens) = training.accumulate if training else 1, self.batch
        if generation := self.graph.generation:
            samples, tokens = generation.sequences, generation.sequences * generation.new_tokens
        return Time(
            peak_dtype=workload.dtype,
            peak_flops=self.chip.peaks[workload.dtype],
            model_flops=2 * passes * (self.macs - self.repeated_macs),
            hardware_flops=2 * passes * self.macs,
            samples=samples and passes * samples,
            tokens=tokens and passes * tokens,
            untimed=self.unknown_ops,
            **times,
        )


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
    macs = _macs_on_gpu(graph.lifetimes, report, cost_of)
    return Loop(graph, gpu, compiled, batch, cost_of, *macs, tuple(report.unknown_ops)).time(training)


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
    compute: float = 0  # seconds, like the rest
    memory: float = 0
    host: float = 0
    waiting: float = 0

    def entry(self, module: int, operator: str, phase: str) -> TimeEntry:
        times_ms = 1e3 * self.compute, 1e3 * self.memory, 1e3 * self.host, 1e3 * self.waiting
        return TimeEntry(module, operator, phase, self.launches, round(self.flops), round(self.bytes), *times_ms)


def entries_of(step: Step, machine: Machine, modules: list[int]) -> tuple[TimeEntry, ...]:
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
            rest, waiting = max(0.0, end - start - compute - memory), 0.0
            if exchange := work.exchange:
                waiting = rest if exchange.overlap is Overlap.JOIN else min(rest, machine.exchanging(exchange))
            row.host += times * (rest - waiting)
            row.waiting += times * waiting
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
    working, whole = sum(seconds.values()), step.seconds(machine, link_factor=0)
    shares = {family: amount / working for family, amount in seconds.items() if amount}
    return evidence.Workload(trains, compiled, dtype, 1 - working / whole if whole else 0.0, shares)
