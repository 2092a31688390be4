"""Choose a tracer, and give each operator of its graph a cost: by the user's function, or else by our handle."""

from __future__ import annotations

import numbers
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from analyzer.analysis.pricing import price
from analyzer.compat.jit_values import look_alike_sites, only_in_jit
from analyzer.errors import AnalysisError, JitCannotTrace, UnknownNameError
from analyzer.graph import Graph, Lifetimes, Node, Site
from analyzer.trace import Job, trace
from analyzer.trace.operators import check_operator_names
from handles import Cost
from handles.registry import HandleSet

JitHandle = Callable[[list[Any], list[Any]], Any]
Overrides = Mapping[str, JitHandle | None]  # by the kind of jit node; None drops it


@dataclass(frozen=True)
class Costed:
    """One trace with its costs. It keeps no tensor and no jit value alive."""

    graph: Graph  # without its operators
    known: list[tuple[Node, Cost]]
    unknown: list[Node]
    custom: list[tuple[str, int, float]]  # what the user's functions gave: key, call, amount
    overridden: Counter[str]  # how many nodes of each kind were dropped or went to a function

    def unknown_places(self) -> list[tuple[str, str, int]]:
        """Operator, module name and one call, for each call of an unknown operator."""
        modules, calls = self.graph.modules, self.graph.calls
        return [(node.op.name, modules[calls[node.call].module].name, 1) for node in self.unknown]


def why_unused(kind: str) -> str | None:
    """Why no node of this kind ever reaches a handle. That is no error: fvcore lets a table hold stale names."""
    if kind.startswith("prim::PythonOp."):
        return None
    if only_in_jit(kind):
        return "such nodes are TorchScript's bookkeeping, and no work of the model's"
    try:
        check_operator_names([kind])
    except UnknownNameError as error:
        return str(error)
    return None if re.fullmatch(r"\w+::\w+", kind, re.ASCII) else "operators have names like 'aten::linear'"


def cost_model(model: Any, args: tuple, kwargs: dict[str, Any], tracer: str, overrides: Overrides) -> Costed:
    """The costs from the tracer named, or for ``"auto"`` from jit wherever it gives a whole, right graph."""
    # A tracer keeps an operator whole if it has a handle, and that is what the user's function must be given.
    whole = HandleSet({kind: lambda op: 0 for kind in overrides if why_unused(kind) is None})

    def run(name: str) -> Costed:
        job = Job(model, args, kwargs, whole, every_step=True)
        return _cost_graph(trace(job, tracer=name, memory=False), overrides)

    if tracer != "auto":
        return run(tracer)
    if isinstance(model, torch.export.ExportedProgram) or (
        isinstance(model, torch.fx.GraphModule) and not any(map(callable, overrides.values()))
    ):
        return run("fx")
    try:
        first = run("jit")
    except JitCannotTrace:
        return run("auto")
    if first.unknown:
        with suppress(AnalysisError):
            second = run("auto")
            if not second.unknown and second.overridden >= first.overridden:
                return second
    return first


def _cost_graph(graph: Graph, overrides: Overrides) -> Costed:
    kept: list[Node] = []
    custom: list[tuple[str, int, float]] = []
    overridden: Counter[str] = Counter()
    done = 0
    for site in _sites(graph, overrides):
        if site.kind not in overrides or site.start < done:  # the latter lies in the body of a replaced PythonOp
            continue
        kept += graph.nodes[done : site.start]
        done = site.stop
        overridden[site.kind] += 1
        if (function := overrides[site.kind]) is not None:
            custom += [(key, site.call, amount) for key, amount in _apply(function, site, graph).items()]
    kept += graph.nodes[done:]
    costs = price(replace(graph, nodes=kept), HandleSet())
    known = [(node, cost) for node in kept if (cost := costs[node.op]) is not None]
    unknown = [node for node in kept if costs[node.op] is None]
    return Costed(replace(graph, nodes=[], sites=None, lifetimes=Lifetimes()), known, unknown, custom, overridden)


def _sites(graph: Graph, overrides: Overrides) -> list[Site]:
    if not overrides:
        return []
    if graph.sites is not None:
        return graph.sites
    for kind, function in overrides.items():
        # Dropping a PythonOp drops its body; the other nodes of jit's own cost nothing to begin with.
        if only_in_jit(kind) and (function is not None or kind.startswith("prim::PythonOp")):
            raise AnalysisError(
                f"the handle for {kind} needs a jit trace, but this graph is from the {graph.tracer} tracer; "
                "use tracer='jit' on a model that it can trace, or leave that handle out"
            )
    return look_alike_sites(graph)


def _apply(function: JitHandle, site: Site, graph: Graph) -> dict[str, float]:
    try:
        result = function(*site.values())
        amounts = result if isinstance(result, Mapping) else {site.kind.split("::", 1)[-1]: result}
        return {key: _plain(amount) for key, amount in amounts.items()}
    except Exception as error:
        module = graph.modules[graph.calls[site.call].module].name
        shapes = ", ".join(
            str(list(s.shape)) for node in graph.nodes[site.start : site.stop][:1] for s in node.op.inputs
        )
        message = f"the handle for {site.kind} failed in module {module!r} on shapes {shapes or '(none)'}: "
        message += f"{type(error).__name__}: {error}"
        if graph.sites is None:
            message += f". The {graph.tracer} tracer gave it look-alikes of jit values; tracer='jit' gives real ones"
        raise AnalysisError(message) from error


def _plain(amount: Any) -> float:
    """A Python number, so that sums of numpy's fixed-width integers cannot overflow."""
    if isinstance(amount, numbers.Integral):
        return int(amount)
    if isinstance(amount, numbers.Number):
        return float(amount)  # type: ignore[arg-type]
    raise TypeError(f"it must return a number or a Counter of numbers, not {type(amount).__name__}")
