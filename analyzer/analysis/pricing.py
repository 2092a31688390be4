"""Apply the handles to a graph's operators."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable

from analyzer.errors import AnalysisError, AnalysisWarning
from analyzer.graph import Graph
from handles import Cost, Op
from handles.registry import HandleSet, as_cost

_MODULES_NAMED = 3


def price(graph: Graph, handles: HandleSet, *, skip: Container[Op] = ()) -> dict[Op, Cost | None]:
    """The cost of each distinct operator call in the graph; None where it is unknown."""
    costs: dict[Op, Cost | None] = {}
    for node in graph.nodes:
        op = node.op
        if op not in costs and op not in skip:
            try:
                formula = graph.formulas.get(op)
                costs[op] = handles.cost(op) if formula is None else as_cost(formula(op))
            except Exception as error:
                module = graph.modules[graph.calls[node.call].module]
                shapes = ", ".join(str(list(spec.shape)) for spec in op.inputs)
                raise AnalysisError(
                    f"the handle for {op.name} failed in module {module.name!r} on shapes {shapes}: "
                    f"{type(error).__name__}: {error}"
                ) from error
    return costs


def describe_unknown(unknown: Iterable[tuple[str, str, int]]) -> str:
    """One sentence that names each unknown operator with its modules, from (operator, module name, calls)."""
    places: dict[str, dict[str, int]] = {}
    for operator, module, calls in unknown:
        modules = places.setdefault(operator, {})
        modules[module] = modules.get(module, 0) + calls
    parts = []
    for operator, modules in places.items():
        names = [repr(name) if name else "the root module" for name in list(modules)[:_MODULES_NAMED]]
        more = f" and {len(modules) - _MODULES_NAMED} more" if len(modules) > _MODULES_NAMED else ""
        parts.append(f"{operator} x{sum(modules.values())} in {', '.join(names)}{more}")
    return f"Totals leave out unknown operators: {'; '.join(parts)}."


def warn_unknown(unknown: Iterable[tuple[str, str, int]], stacklevel: int) -> None:
    """The one warning for an analysis that met unknown operators."""
    message = f"{describe_unknown(unknown)} Give each a handle to count it."
    warnings.warn(message, AnalysisWarning, stacklevel=stacklevel + 1)
