"""The time of a step on many GPUs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from analyzer.analysis.rollup import charged_modules
from analyzer.predict.loop_time import Loop, Step, entries_of, kernels_on_host
from analyzer.predict.parallel import Parallel
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.ranks.schedule import StageTime, step_seconds
from analyzer.predict.ranks.stage_time import Item, Replicas, Seconds, Stage
from analyzer.predict.ranks.stretches import Held, Stretch, bytes_entering, stretches_of, weights_of
from analyzer.predict.speed import evidence
from analyzer.predict.speed.evidence import Factors
from analyzer.predict.speed.links import Group, Links, links_of
from analyzer.predict.speed.timeline import Machine, finishing_times
from analyzer.predict.times import BOUNDS, Time, TimeEntry
from analyzer.predict.training import Training
from handles import Op
from handles.names import operator_key

_AS_PREDICTED = Factors(1, 1, 1)
_BUBBLE = Item("bubble", "bubble")


class _Played(NamedTuple):
    seconds: float
    added: Seconds  # to the traced pass, on one GPU
    passes: float  # how much of the traced pass that GPU runs


class RankTime:
    """For any loop and any data and pipeline parallelism over one Replica. What these share is worked out once.

    The entries of a training pipeline are the mean over its stages, and the bubble is the mean time that a stage
    idles. In inference the stages take turns, and the entries are those of all of them. A generation can have
    neither a pipeline nor sharding.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._machine, self._stretches = cache(self._find_machine), cache(self._find_stretches)
        self._stages = cache(self._find_stages)
        self._traced_time, self._play = cache(self._loop.time), cache(self._find_played)

    def ms(self, training: Training | None, parallel: Parallel) -> float:
        training, parallel = _deciding(training, parallel)
        if _is_as_traced(training, parallel):
            return self._traced_time(training, self._links(parallel)).ms
        return 1e3 * self._play(training, parallel, _AS_PREDICTED).seconds

    def mfu(self, training: Training | None, parallel: Parallel) -> float:
        loop, ms = self._loop, self.ms(training, parallel)
        flops = 2 * (training.accumulate if training else 1) * (loop.macs - loop.repeated_macs) // parallel.pipeline
        return flops / (1e-3 * ms * loop.chip.peaks[self._workload.dtype]) if ms else 0.0

    @property
    def host_share(self) -> float:
        """Of one pass, that in which the GPU waits for the host. A larger batch fills it."""
        return self._workload.host_share

    def of(self, training: Training | None, parallel: Parallel) -> Time:
        training, parallel = _deciding(training, parallel)
        if _is_as_traced(training, parallel):
            time = self._traced_time(training, self._links(parallel))
        else:
            time = self._spread_time(training, parallel)
        return replace(
            time,
            model_flops=time.model_flops // parallel.pipeline,
            hardware_flops=time.hardware_flops // parallel.pipeline,
            samples=time.samples and time.samples * parallel.data,
            tokens=time.tokens and time.tokens * parallel.data,
            gpus=parallel.gpus,
        )

    def _spread_time(self, training: Training | None, parallel: Parallel) -> Time:
        graph, gpu, links = self._replica.graph, self._replica.gpu, self._links(parallel)
        played, machine = self._play(training, parallel, _AS_PREDICTED), self._machine_for(training, parallel)
        traced = entries_of(self._pass, machine, charged_modules(graph.modules, graph.calls))
        entries = (*(_scaled(entry, played.passes) for entry in traced), *_entries(played.added))
        workload = self._loop.workload(self._pass, machine, training)
        groups = {*self._pass.groups(links), *_groups(links, training, parallel)}
        ends = evidence.factors(gpu, workload, links, groups)
        low, high = (1e3 * self._play(training, parallel, factors).seconds for factors in ends)
        waiting = sum(entry.waiting_ms for entry in entries if entry.phase != "bubble") / (1e3 * played.seconds or 1)
        return self._loop.described(
            training,
            workload,
            entries=entries,
            ms_range=(max(low, 1e3 * played.passes * self._pass.least_seconds(self._loop.chip)), high),
            extrapolated=(
                *evidence.why_extrapolated(gpu, workload),
                *evidence.why_links(gpu, workload, links, groups, waiting),
                *why_engine(training, parallel),
            ),
        )

    def _find_played(self, training: Training | None, parallel: Parallel, factors: Factors) -> _Played:
        machine = self._machine_for(training, parallel)
        group, autocasts = (
            machine.links.group(parallel.data, parallel.tensor),
            bool(self._replica.graph.lifetimes.autocast),
        )
        replicas = Replicas(machine, group, parallel.shard, parallel.pipeline > 1, autocasts, factors)
        return self._trained(training, parallel, replicas) if training else self._inferred(parallel, replicas)

    def _trained(self, training: Training, parallel: Parallel, replicas: Replicas) -> _Played:
        links, count = replicas.machine.links, training.accumulate
        stages, sends = self._stages(parallel.pipeline), [0.0, *self._sends(parallel, replicas), 0.0]
        times, added = [], Seconds()
        for index, (stage, own) in enumerate(zip(stages, self._by_stage(stages, replicas))):
            forward, backward, tail = replicas.to_training(stage, own, training)
            # Torch's schedule waits for each send and receive, so that they are not hidden.
            forward[Item("send")] += count * sends[index + 1]
            backward[Item("send")] += count * sends[index]
            tied = links.seconds("all_reduce", stage.tied_bytes, links.pair(0, parallel.gpus - 1))
            tail[Item("all_reduce")] += (
                replicas.factors.links * tied / (parallel.data if parallel.shard == "full" else 1)
            )
            passes = [sum(x.seconds for x in own if x.is_backward == side) for side in (False, True)]
            times.append(
                StageTime(passes[0] + forward.total() / count, passes[1] + backward.total() / count, tail.total())
            )
            for part in (forward, backward, tail):
                added.add(part, 1 / len(stages))
        seconds = step_seconds(times, count)
        if len(stages) > 1:
            added[_BUBBLE] = seconds - sum(count * (x.forward + x.backward) + x.tail for x in times) / len(stages)
        return _Played(seconds, added, count / len(stages))

    def _inferred(self, parallel: Parallel, replicas: Replicas) -> _Played:
        stages, added, traced = self._stages(parallel.pipeline), Seconds(), 0.0
        for stage, own in zip(stages, self._by_stage(stages, replicas)):
            traced += sum(stretch.seconds for stretch in own)
            added.add(replicas.to_inference(stage, own))
        added[Item("send")] += sum(self._sends(parallel, replicas))
        return _Played(traced + added.total(), added, 1)

    def _by_stage(self, stages: list[Stage], replicas: Replicas) -> list[list[Stretch]]:
        numbers = [index for index, stage in enumerate(stages) for _ in stage.units]
        divided: list[list[Stretch]] = [[] for _ in stages]
        for stretch in self._stretches(replicas.machine, replicas.factors):
            divided[numbers[stretch.unit]].append(stretch)
        return divided

    def _sends(self, parallel: Parallel, replicas: Replicas) -> Iterator[float]:
        """The seconds for one micro-batch from each stage to the next, and likewise for its gradient back."""
        links = replicas.machine.links
        for stage, pair in zip(self._stages(parallel.pipeline)[1:], _neighbours(links, parallel)):
            yield replicas.factors.links * links.seconds("send", self._entering[stage.units.start], pair)

    def _links(self, parallel: Parallel) -> Links:
        return links_of(self._replica.gpu, parallel)

    def _machine_for(self, training: Training | None, parallel: Parallel) -> Machine:
        """Only GPUs that work at the same time and wait for each other have the pace of the slowest."""
        replicas = parallel.data if _exchanges_data(training, parallel) else 1
        return self._machine(self._links(parallel), parallel.gpus if training else replicas * parallel.tensor)

    def _find_machine(self, links: Links, gpus: int) -> Machine:
        return Machine(self._replica.gpu, self._loop.chip, links=links, gpus=gpus)

    def _find_stretches(self, machine: Machine, factors: Factors) -> list[Stretch]:
        ((tasks, _),) = self._pass.parts  # only a generation has more, and that is always as traced
        ends = finishing_times(
            tasks, machine, gpu_factor=factors.gpu, host_factor=factors.host, link_factor=factors.links
        )
        return stretches_of(self._replica, tasks, ends, factors.host * machine.launch)

    def _find_stages(self, count: int) -> list[Stage]:
        stages = self._replica.stages(count)
        numbers, held = [index for index, units in enumerate(stages) for _ in units], defaultdict(list)
        for weight in self._weights:
            for index in {numbers[unit] for unit in weight.units}:
                held[index].append(weight)
        return [Stage(units, held[index], self._replica.units - 1) for index, units in enumerate(stages)]

    @cached_property
    def _entering(self) -> list[int]:
        return bytes_entering(self._replica)

    @cached_property
    def _weights(self) -> list[Held]:
        return weights_of(self._replica)

    @cached_property
    def _pass(self) -> Step:
        """One micro-batch, without an optimizer."""
        return self._loop.step(None)

    @cached_property
    def _workload(self) -> evidence.Workload:
        return self._loop.workload(self._pass, self._machine(links_of(self._replica.gpu), 1), None)

    @cached_property
    def _loop(self) -> Loop:
        replica, graph = self._replica, self._replica.graph
        calls: Counter[tuple[Op, str]] = Counter()
        for span in graph.spans:
            for key, times in Counter((node.op, node.phase) for node in graph.lifetimes.nodes[span.nodes]).items():
                calls[key] += times * span.times
        unknown = {operator_key(op.name) for op, _ in calls if replica.cost_of(op) is None}
        calls.subtract((kernel.op, node.phase) for node, kernel in kernels_on_host(graph.lifetimes))
        macs: Counter[str] = Counter()
        for (op, phase), times in calls.items():
            macs[phase] += times * cost.macs if (cost := replica.cost_of(op)) else 0
        amounts = max(0, macs.total()), max(0, macs["recompute"]), tuple(sorted(unknown))
        return Loop(graph, replica.gpu, replica.compiled, replica.batch, replica.cost_of, *amounts)


def _deciding(training: Training | None, parallel: Parallel) -> tuple[Training | None, Parallel]:
    """Without what is in the trace already, so that they can be keys."""
    return training and replace(training, loss=None, checkpoint=False), replace(parallel, tensor_plan=None)


def _exchanges_data(training: Training | None, parallel: Parallel) -> bool:
    return parallel.data > 1 and (training is not None or parallel.shard == "full")


def why_engine(training: Training | None, parallel: Parallel) -> Iterator[str]:
    """The published times that the model matches are all of FSDP without a pipeline."""
    kinds = ["pipelines"] * (parallel.pipeline > 1)
    kinds += ["DDP and ZeRO-1"] * (_exchanges_data(training, parallel) and parallel.shard != "full")
    if kinds:
        yield f"{', '.join(kinds)} were checked only against runs of another engine, whose times were noisy"


def _is_as_traced(training: Training | None, parallel: Parallel) -> bool:
    return parallel.pipeline == 1 and not _exchanges_data(training, parallel)


def _neighbours(links: Links, parallel: Parallel) -> list[Group]:
    """Each stage and the next."""
    ranks = parallel.data * parallel.tensor
    return [links.pair((stage - 1) * ranks, (stage + 1) * ranks - 1) for stage in range(1, parallel.pipeline)]


def _groups(links: Links, training: Training | None, parallel: Parallel) -> list[Group]:
    replicas = [links.group(parallel.data, parallel.tensor)] if _exchanges_data(training, parallel) else []
    return [*replicas, *_neighbours(links, parallel)]


def _scaled(entry: TimeEntry, factor: float) -> TimeEntry:
    counts = {name: round(getattr(entry, name) * factor) for name in ("launches", "flops", "bytes")}
    return entry._replace(**counts, **{f"{bound}_ms": factor * getattr(entry, f"{bound}_ms") for bound in BOUNDS})


def _entries(added: Seconds) -> Iterator[TimeEntry]:
    """They are the root's."""
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for (operator, phase, bound), seconds in added.items():
        if seconds > 0:
            rows[operator, phase][bound] = 1e3 * seconds
    for (operator, phase), ms in rows.items():
        yield TimeEntry(0, operator, phase, 0, 0, 0, *(ms.get(bound, 0.0) for bound in BOUNDS))
