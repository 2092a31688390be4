"""Three tracers, each giving the same plain Graph. Only this package touches torch's private APIs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from analyzer.errors import AnalysisError, unknown_name
from analyzer.graph import Graph
from analyzer.trace.describe import check_operator_names
from analyzer.trace.dispatch import take_lifetimes, trace_dispatch
from analyzer.trace.fx import is_graph, trace_fx
from analyzer.trace.jit import trace_jit
from analyzer.trace.job import Job
from analyzer.trace.modules import list_modules
from analyzer.trace.process import no_collection
from analyzer.trace.signals import JitCannotTrace
from handles.registry import Handle, HandleSet

__all__ = ["TRACERS", "JitCannotTrace", "as_arguments", "list_modules", "no_collection", "trace"]

TRACERS = ("auto", "dispatch", "fx", "jit")


def as_arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple, dict[str, Any]]:
    """A tuple is the positional arguments, and anything else is one. So is a named tuple, such as a packed batch."""
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise AnalysisError(f"kwargs must map argument names to values, not be a {type(kwargs).__name__}")
    positional = isinstance(inputs, tuple) and not hasattr(inputs, "_fields")
    return tuple(inputs) if positional else (inputs,), dict(kwargs or {})


def trace(
    model: Any,
    args: tuple,
    kwargs: dict[str, Any],
    *,
    tracer: str,
    handles: HandleSet,
    method: str | None = None,
    module_handles: Mapping[type, Handle] | None = None,
    memory: bool = False,
    backward: bool = False,
    loss: Callable[[Any], Any] | None = None,
) -> Graph:
    """The right graph, or an AnalysisError. The model, the inputs and the process are left as they were."""
    if tracer not in TRACERS:
        raise unknown_name("tracer", tracer, TRACERS)
    if not isinstance(model, nn.Module) and not is_graph(model):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise AnalysisError(f"the model must be a torch.nn.Module or an ExportedProgram, not {what}")
    if method is not None and not callable(getattr(model, method, None)):
        raise unknown_name("method", method, (name for name in dir(type(model)) if not name.startswith("_")))
    check_operator_names(handles.given)
    job = Job(
        model, args, kwargs, handles, None if method == "forward" else method, module_handles or {}, backward, loss
    )
    if tracer == "fx" or (is_graph(model) and (tracer == "auto" or not isinstance(model, nn.Module))):
        if tracer not in ("auto", "fx"):
            error = JitCannotTrace if tracer == "jit" else AnalysisError
            raise error(f"an ExportedProgram is read by the fx tracer, not by {tracer}")
        return trace_fx(job)
    if tracer != "jit":
        return trace_dispatch(job)
    graph = trace_jit(job)
    if memory:  # a TorchScript graph says nothing of storages
        other = trace_dispatch(job)
        take_lifetimes(graph, other)
        graph.notes += [note for note in other.notes if "outside torch" not in note]  # jit has its own note for that
    return graph
