"""A whole graph from one pass, or for a training step from two.

With autograd on, the dispatcher shows only the pieces of operators. So the forward counts come from a pass without it,
and a second pass gives the other phases and the memory.
"""

from __future__ import annotations

from collections import defaultdict

from analyzer.graph import Call, Graph, Node
from analyzer.notes import Note, NoteKind
from analyzer.trace.dispatch.one_pass import run_pass
from analyzer.trace.job import Job
from analyzer.trace.outcomes import Settings
from analyzer.trace.retry import run_until_whole
from handles.loss import early_gradients

_CHUNKED_LOSS = "torch_nn::_linear_cross_entropy_batch_chunked"


def trace_dispatch(job: Job) -> Graph:
    settings = Settings()
    graph: Graph = run_until_whole(lambda now: run_pass(job, now, backward=False), settings)
    if job.backward:
        _add_backward(graph, run_until_whole(lambda now: run_pass(job, now, backward=True), settings))
    found, graph.notes = graph.notes, []
    for note in (*settings.notes, *found):
        graph.add_note(note)
    return graph


def _add_backward(graph: Graph, step: Graph) -> None:
    forward_calls = len(graph.calls)
    take_lifetimes(graph, step)
    graph.formulas.update(step.formulas)
    graph.notes += step.notes
    for node in graph.lifetimes.nodes:
        if node.phase != "forward":
            graph.nodes.append(node)
        elif node.op.name == _CHUNKED_LOSS:  # it makes its gradients in the forward pass
            graph.nodes.append(Node(node.op, node.call, "backward"))
            graph.formulas[node.op] = early_gradients
    if len(graph.calls) > forward_calls:
        graph.notes.append(Note(NoteKind.ONLY_WITH_GRADIENTS, graph.calls[forward_calls].module))


def take_lifetimes(graph: Graph, other: Graph) -> None:
    """Give ``graph`` the memory of another run of the same model. A module's calls are matched in their order."""
    own_calls: dict[int, list[int]] = defaultdict(list)
    for call, (module, _) in enumerate(graph.calls):
        own_calls[module].append(call)
    matched: list[int] = []
    for call, (module, _) in enumerate(other.calls):
        if call in other.lifetimes.repeats:
            matched.append(matched[other.lifetimes.repeats[call]])
            continue
        candidates = own_calls[module]
        if not candidates:
            candidates.append(len(graph.calls))
            graph.calls.append(Call(module, 0))
        matched.append(candidates.pop(0) if len(candidates) > 1 else candidates[0])
    graph.lifetimes = other.lifetimes
    graph.lifetimes.nodes = [Node(node.op, matched[node.call], *node[2:]) for node in other.lifetimes.nodes]
