"""``analyze``: a model and its inputs to a Report."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.analysis.decoding import notes_on_decoding
from analyzer.analysis.memory import OPTIMIZER_STATES, memory_of
from analyzer.analysis.pricing import warn_unknown
from analyzer.analysis.remarks import notes_on_operators
from analyzer.analysis.tally import active_params, module_rows, tally, ties
from analyzer.errors import AnalysisError, unknown_name
from analyzer.graph import Graph
from analyzer.report import Report
from analyzer.trace import Job, as_arguments, guarded_interrupts, no_collection, trace
from handles.registry import Handle, HandleSet


def analyze(
    model: Any,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tracer: str = "auto",
    method: str | None = None,
    handles: Mapping[Any, Handle] | None = None,
    backward: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: str | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Count what one call of ``model`` costs, module by module, without its arithmetic where that can be done.

    >>> import torch
    >>> report = analyze(torch.nn.Linear(7, 5), torch.ones(3, 7))
    >>> report.macs, report.params
    (105, 40)

    Args:
        model: an ``nn.Module`` with real or meta weights, an ``ExportedProgram``, or any callable, such as a function,
            a bound method or a diffusers pipeline. It is left as it was.
        inputs: a tuple of positional arguments; anything else is one argument.
        kwargs: keyword arguments.
        tracer: ``"auto"``, ``"dispatch"``, ``"fx"`` or ``"jit"``.
        method: the name of a method to call in place of ``forward``, such as ``"generate"``.
        handles: functions from an ``Op`` to a ``Cost`` or MACs, keyed by operator name or by module class.
        backward: count the backward pass too, and give the memory of a training step.
        loss: maps the output to a scalar. The default is the output's ``loss``, else the sum of its floating tensors.
        optimizer: ``"sgd"``, ``"sgd-momentum"``, ``"adam"`` or ``"adamw"``; its state is added to the memory.
        device: ``"cuda"`` for the memory as on a GPU, with or without one, or ``"cpu"``. By default it is where the
            tensors are, or CUDA if the model asks for that. The counts are the same on both.
    """
    if optimizer is not None:
        given, optimizer = optimizer, str(optimizer).strip().lower().replace("_", "-")
        if optimizer not in OPTIMIZER_STATES:
            raise unknown_name("optimizer", given, OPTIMIZER_STATES)
    if not backward and (loss is not None or optimizer is not None):
        raise AnalysisError(f"{'optimizer' if loss is None else 'loss'}= is for a training step; add backward=True")
    if loss is not None and not callable(loss):
        raise AnalysisError(
            f"loss= must be a function from the model's output to a scalar, not a {type(loss).__name__}"
        )
    handle_set, module_handles = split_handles(handles)
    job = Job(model, *as_arguments(inputs, kwargs), handle_set, method, module_handles, backward, loss)
    job.device = _device_type(device)
    with guarded_interrupts():
        return report_of(trace(job, tracer), handle_set, optimizer)


def report_of(graph: Graph, handles: HandleSet, optimizer: str | None) -> Report:
    """For a public function to call, since a warning of unknown operators points at that function's caller."""
    with no_collection:
        for note in notes_on_operators(graph):
            graph.add_note(note)
        entries, unknown = tally(graph, handles)
        for note in notes_on_decoding(graph, entries):
            graph.add_note(note)
        modules, memory = module_rows(graph), memory_of(graph, optimizer)
    if unknown:
        warn_unknown(((item.operator, graph.modules[item.module].name, item.calls) for item in unknown), stacklevel=3)
    counted = modules, entries, unknown, graph.inputs, memory, graph.worded_notes(), graph.tracer
    kinds = frozenset(note.kind for note in graph.notes)
    labels: dict[str, Any] = {"model_name": modules[0].kind, "mode": graph.mode, "generation": graph.generation}
    labels["rank"], labels["world_size"] = graph.rank or (None, 1)
    active, tied = active_params(graph, modules), ties(graph, modules)
    return Report(*counted, **labels, _active_params=active, _ties=tied, _note_kinds=kinds)


def _device_type(device: str | torch.device | None) -> str | None:
    if device is None:
        return None
    name = re.fullmatch(r"(cpu|cuda|gpu)(:\d+)?", str(device).strip().lower())
    if name is None:
        raise unknown_name("device", str(device), ("cpu", "cuda"))
    return "cpu" if name[1] == "cpu" else "cuda"


def split_handles(handles: Mapping[Any, Handle] | None) -> tuple[HandleSet, dict[type, Handle]]:
    """Those for operators, and those for module classes."""
    if not isinstance(handles, Mapping):
        return HandleSet(handles), {}
    by_class = {key: handle for key, handle in handles.items() if isinstance(key, type) and issubclass(key, nn.Module)}
    for cls, handle in by_class.items():
        if not callable(handle):
            raise TypeError(f"the handle for {cls.__name__} must be a function from an Op to a Cost or an int")
    return HandleSet({key: handle for key, handle in handles.items() if key not in by_class}), by_class
