"""Three tracers, each giving the same plain Graph. docs/architecture.md walks through this package."""

from __future__ import annotations

from torch import nn
from torch.fx import GraphModule

from analyzer.errors import AnalysisError, JitCannotTrace, ModelError, unknown_name
from analyzer.graph import Graph
from analyzer.progress import report_progress
from analyzer.trace.devices.assumed import AssumedGpu
from analyzer.trace.dispatch.tracer import trace_dispatch
from analyzer.trace.fx import trace_fx
from analyzer.trace.hints import hint_about_inputs
from analyzer.trace.interrupts import guarded_interrupts
from analyzer.trace.isolation.process import no_collection
from analyzer.trace.jit.tracer import add_memory, trace_jit
from analyzer.trace.job import Job, as_arguments
from analyzer.trace.operators import check_operator_names
from analyzer.trace.scopes.tree import list_modules, mode_of
from analyzer.trace.whole_reach import with_whole_reach

__all__ = [
    "TRACERS",
    "AssumedGpu",
    "Job",
    "as_arguments",
    "guarded_interrupts",
    "list_modules",
    "no_collection",
    "trace",
]

TRACERS = ("auto", "dispatch", "fx", "jit")


def trace(job: Job, tracer: str = "auto", *, memory: bool = True) -> Graph:
    """The right graph, or an AnalysisError. The model, the inputs and the process are left as they were.

    Without ``memory``, a tracer that would need a second pass for that leaves it out.
    """
    model, is_program = job.model, not isinstance(job.model, nn.Module)
    if tracer not in TRACERS:
        raise unknown_name("tracer", tracer, TRACERS)
    if job.method is not None and not callable(getattr(model, job.method, None)):
        raise unknown_name("method", job.method, (name for name in dir(type(model)) if not name.startswith("_")))
    if is_program and tracer not in ("auto", "fx"):
        error = JitCannotTrace if tracer == "jit" else AnalysisError
        raise error(f"an ExportedProgram is read by the fx tracer, not by {tracer}")
    check_operator_names(job.handles.given)
    report_progress("tracing")
    try:
        with guarded_interrupts():
            graph = with_whole_reach(job, lambda: _run_tracer(job, tracer, memory))
    except ModelError as error:
        if error.in_forward and (hint := hint_about_inputs(job)):
            error.args = (error.args[0], f"{error.args[1].rstrip('.')}. {hint}")
        raise
    graph.mode = "exported" if is_program else mode_of(job.tree)
    return graph


def _run_tracer(job: Job, tracer: str, memory: bool) -> Graph:
    if (
        tracer == "fx"
        or not isinstance(job.model, nn.Module)
        or (tracer == "auto" and isinstance(job.model, GraphModule))
    ):
        return trace_fx(job)
    if tracer != "jit":
        return trace_dispatch(job)
    graph = trace_jit(job)
    if memory:
        add_memory(graph, trace_dispatch(job))
    return graph
