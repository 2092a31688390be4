"""The dispatch tracer: try the cheapest pass, and start again with more of reality where the model needs it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from analyzer.errors import AnalysisError
from analyzer.graph import Call, Graph, Node, first_calls
from analyzer.trace.job import Job
from analyzer.trace.passes import Pass, Settings
from analyzer.trace.process import compiler, no_collection
from analyzer.trace.scopes import place, summary
from analyzer.trace.signals import NeedsAutograd, NeedsValues, WritesWeights, wants_autograd
from analyzer.trace.simulator import Simulator
from handles.loss import early_gradients

_CHUNKED_LOSS = "torch_nn::_linear_cross_entropy_batch_chunked"
_RETRIES = 3
_NULL_POINTER = ("data pointer", "not allocated")


def trace_dispatch(job: Job) -> Graph:
    settings, notes = Settings(), list[str]()
    graph = _settle(job, settings, notes, backward=False)
    if job.backward:
        _add_backward(graph, _settle(job, settings, notes, backward=True))
    graph.notes = list(dict.fromkeys(notes + graph.notes))
    return graph


def _settle(job: Job, settings: Settings, notes: list[str], *, backward: bool) -> Graph:
    retries = _RETRIES
    while True:
        had_compiler, loaded = compiler() is not None, len(sys.modules)
        attempt = Pass(job, settings, backward=backward)
        with nullcontext() if settings.real else no_collection():
            attempt.run()
        recorder, graph = attempt.recorder, attempt.graph
        recorder.scopes.check_threads(graph.modules)
        # An import in mid-run spoils it. The compiler comes too late to be held off, and may run operators as it
        # loads; and a module that keeps a caught error keeps the tensors of every frame that led to it.
        kept = len(sys.modules) > loaded and sum(n for n, _, phase in recorder.events if phase != "input") > 0
        if retries and (kept or (not had_compiler and compiler() is not None)):
            retries -= 1
            continue
        if not _escalate(attempt, settings, notes):
            break
    if isinstance(recorder, Simulator):
        notes += _doubts(recorder, graph)
    unfused = recorder.unfused
    if unfused is None and recorder.autograd:
        softmaxes = (node for node in graph.nodes if node.op.name == "aten::_safe_softmax")
        unfused = next((graph.calls[node.call].module for node in softmaxes), None)
    if unfused is not None and not any(note.startswith("Attention in") for note in notes):
        notes.append(
            f"Attention in {place(graph.modules[unfused])} has no fused kernel on {graph.lifetimes.device} for these "
            "arguments, so its memory includes the whole score matrix."
        )
    return graph


def _doubts(simulator: Simulator, graph: Graph) -> Iterator[str]:
    """Where a run on stand-ins, which was the only one possible or worth making, may differ from a real one."""
    if simulator.unlike is not None:
        yield f"A real run may differ from this one on stand-ins: {simulator.unlike}."
    if simulator.doubt is not None:
        yield f"The model caught an error that real tensors might not raise: {summary(simulator.doubt)}"
    if simulator.wrapper is not None and simulator.autograd:
        yield f"Weights of class {simulator.wrapper.__name__} were differentiated as plain floating-point ones."
    if simulator.asked is not None:
        yield (_assumed if simulator.assume_ones else _depends)(graph, simulator.asked)


def _escalate(attempt: Pass, settings: Settings, notes: list[str]) -> bool:
    """Change ``settings`` so that another pass may succeed. False if this one did; raises if none can."""
    recorder, graph, error = attempt.recorder, attempt.graph, attempt.error
    signal = recorder.signal
    simulator = recorder if isinstance(recorder, Simulator) else None
    can_be_real = simulator is not None and not simulator.has_meta
    if isinstance(signal, WritesWeights):
        settings.private = True
    elif isinstance(signal, NeedsAutograd) or (not signal and not recorder.autograd and wants_autograd(error)):
        settings.autograd = True
        notes.append("The forward pass uses autograd itself; what that runs is counted as forward work.")
    elif isinstance(signal, NeedsValues) and can_be_real:
        settings.real = True
        notes.append(_depends(graph, signal))
    elif isinstance(signal, NeedsValues):
        if not (signal.branch and simulator and simulator.meta_integers and not settings.assume_ones):
            raise AnalysisError(
                f"{_asks(graph, signal, folder=True)}, and a model or input on the meta device has none. Analyse it "
                "with real weights and inputs (random ones will do), or in a setting that does not branch on data"
            )
        settings.assume_ones = True
    elif isinstance(error, AnalysisError):
        raise error
    elif error is not None:
        where = recorder.scopes.explain(error, graph.modules, graph.inputs)
        function = attempt.foreign_function()
        if any(words in str(error) for words in _NULL_POINTER):
            culprit = recorder.scopes.culprit(error)
            where = f"{place(graph.modules[culprit])}, where compiled code reads a tensor's memory"
            settings.foreign = (culprit, function) if function else None
            if not can_be_real:
                raise AnalysisError(f"stand-ins failed in {where}; analyse it with real weights and inputs") from error
        if not can_be_real:
            raise AnalysisError(f"{attempt.failed_in} failed in {where}") from error
        settings.real = True
        notes.append(
            f"The model was run for real, since stand-ins failed in {where.rstrip('.')}. "
            "Work that it does outside torch's operators is not counted."
        )
    elif simulator is not None and can_be_real and (simulator.doubt or simulator.unlike):
        settings.real = True  # the model may have taken a path that it would not take on its own tensors
    else:
        return False
    return True


def _asks(graph: Graph, signal: NeedsValues, *, folder: bool = False) -> str:
    """Notes are saved and shared, so they name the file without its folder."""
    line = signal.line if folder else os.path.basename(signal.line)
    return f"{place(graph.modules[signal.module])} needs values for {signal.what} at {line}"


def _depends(graph: Graph, signal: NeedsValues) -> str:
    return f"The count depends on the data: {_asks(graph, signal)}."


def _assumed(graph: Graph, signal: NeedsValues) -> str:
    return (
        f"The count depends on the data: {_asks(graph, signal)}, and integer inputs on the meta device were taken to "
        "be all ones (a mask with no padding)."
    )


def _add_backward(graph: Graph, step: Graph) -> None:
    """Forward counts stay those of whole operators; the training step gives the other phases, and the memory."""
    called = len(graph.calls)
    calls = take_lifetimes(graph, step)
    graph.nodes += [node._replace(call=calls[node.call]) for node in step.nodes if node.phase != "forward"]
    graph.formulas.update(step.formulas)
    for op, call, phase, _ in step.nodes:  # a chunked loss makes its gradients in the forward pass
        if phase == "forward" and op.name == _CHUNKED_LOSS:
            graph.nodes.append(Node(op, calls[call], "backward"))
            graph.formulas[op] = early_gradients
    graph.notes += step.notes
    if len(graph.calls) > called:
        graph.notes.append(
            f"The forward count leaves out {place(graph.modules[graph.calls[called].module])}, which runs only when "
            "gradients are on; its backward work counts."
        )


def take_lifetimes(graph: Graph, other: Graph) -> list[int]:
    """Give ``graph`` the memory of another run of the same model. Returns its call for each of the other's."""
    first = first_calls(graph.calls)
    for module, _ in other.calls:
        if module not in first:
            first[module] = len(graph.calls)
            graph.calls.append(Call(module, 0))
    calls = [first[module] for module, _ in other.calls]
    graph.lifetimes = other.lifetimes
    graph.lifetimes.events = [(nbytes, calls[call], phase) for nbytes, call, phase in other.lifetimes.events]
    return calls
