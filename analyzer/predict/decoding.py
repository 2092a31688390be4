"""A generation as tasks: the prefill, and each traced step of decoding, eager or as transformers compiles it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from analyzer.graph import Event, Graph, Lifetimes, Span
from analyzer.predict.fusion import compiled_pass
from analyzer.predict.speed import host
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.tasks import Task, tasks_of
from handles import Cost, Op


def tasks_by_span(
    graph: Graph, chip: Chip, cost_of: Callable[[Op], Cost | None], *, compiled: bool
) -> list[tuple[list[Task], int]]:
    """Each span's tasks, and how often they run. Its stage is the phase of all but the collectives.

    ``compiled`` is for the whole graph.
    """
    lifetimes = graph.lifetimes

    def tasks_in(nodes: range) -> list[Task]:
        part = replace(lifetimes, nodes=lifetimes.nodes[nodes.start : nodes.stop])
        return tasks_of(part, chip, cost_of, compiled=compiled)

    parts = []
    for span in graph.spans:
        nodes = range(len(lifetimes.nodes))[span.nodes]
        if graph.compiles_decoding and span.stage == "decode" and (forward := _forward_in(span, nodes, lifetimes)):
            fused = tasks_of(compiled_pass(_cut_out(forward, lifetimes)), chip, cost_of, compiled=True)
            before, after = range(nodes.start, forward.start), range(forward.stop, nodes.stop)
            # The host is a step ahead, so it does the loop's own work while the GPU runs the model.
            tasks = [*_as_cuda_graph(fused, span.calls.start), *tasks_in(before), *tasks_in(after)]
        else:
            tasks = tasks_in(nodes)
        staged = [task if task.work.exchange else task._replace(phase=span.stage or task.phase) for task in tasks]
        parts.append((staged, span.times))
    return parts


def _forward_in(span: Span, nodes: range, lifetimes: Lifetimes) -> range:
    """The model's call within a step. The loop's own work, such as choosing a token, is in an earlier call."""
    inside = [index for index in nodes if lifetimes.nodes[index].call >= span.calls.start]
    return range(inside[0], inside[-1] + 1) if inside else range(0)


def _cut_out(nodes: range, lifetimes: Lifetimes) -> Lifetimes:
    """These nodes as a pass by themselves. What later nodes read is its result, and so does not end."""
    last = lifetimes.nodes[nodes.stop :]
    own: list[Event] = []
    for nbytes, storage, node in lifetimes.events:
        if node >= nodes.stop:
            break
        if node >= nodes.start:
            own.append(Event(nbytes, storage, node - nodes.start))
    results = {x.storage for node in last[: len(nodes)] for kernel in node.kernels for x in kernel.inputs}
    events = [event for event in own if event.nbytes > 0 or event.storage not in results]
    return replace(lifetimes, nodes=lifetimes.nodes[nodes.start : nodes.stop], events=events, returned=[])


def _as_cuda_graph(tasks: list[Task], call: int) -> list[Task]:
    """The host launches them all at once. That is charged to the model's ``call``, and not to its first layer."""
    tasks = [task._replace(work=task.work._replace(issuing=0.0), overhead=0.0) for task in tasks]
    return [*(task._replace(call=call, overhead=host.COMPILED_CALL) for task in tasks[:1]), *tasks[1:]]
