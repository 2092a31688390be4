"""Analyses as tables and as an architecture string."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from analyzer.analysis.pricing import describe_unknown
from analyzer.compat.analysis import ActivationAnalyzer, FlopAnalyzer, JitModelAnalysis
from analyzer.compat.parameters import count_parameters, list_items
from analyzer.compat.tally import Tally
from analyzer.graph import Module
from analyzer.render.complexity import Column, Layer, architecture, complexity_rows
from analyzer.render.grid import box_table, pipe_table
from analyzer.render.text import printable
from analyzer.trace.torch_internals.objects import children_of, class_name


def complexity_stats_table(
    flops: FlopAnalyzer,
    max_depth: int = 3,
    activations: ActivationAnalyzer | None = None,
    show_param_shapes: bool = True,
) -> str:
    """Parameters, flops and, if given, activations by module, in mmengine's layout.

    >>> import torch
    >>> from analyzer import FlopAnalyzer, complexity_stats_table
    >>> print(complexity_stats_table(FlopAnalyzer(torch.nn.Linear(7, 5), torch.ones(3, 7))), end="")
    +---------+----------------------+--------+
    | module  | #parameters or shape | #flops |
    +---------+----------------------+--------+
    | model   | 40                   | 0.105K |
    |  weight |  (5, 7)              |        |
    |  bias   |  (5,)                |        |
    +---------+----------------------+--------+

    A module with nothing to count has no row, one that adds nothing to its only child shares the child's, and an
    uncalled one has blank counts. Unknown operators are named below the table.
    """
    tallies = _tallies(flops, activations)
    return box_table(*_cells(tallies, max_depth, show_param_shapes)) + _caveat(tallies, "{}\n")


def flop_count_table(
    flops: FlopAnalyzer,
    max_depth: int = 3,
    activations: ActivationAnalyzer | None = None,
    show_param_shapes: bool = True,
) -> str:
    """The rows of ``complexity_stats_table`` in fvcore's layout, which is a Markdown table.

    >>> import torch
    >>> from analyzer import FlopCountAnalysis, flop_count_table
    >>> print(flop_count_table(FlopCountAnalysis(torch.nn.Linear(7, 5), torch.ones(3, 7))))
    | module   | #parameters or shape   | #flops   |
    |:---------|:-----------------------|:---------|
    | model    | 40                     | 0.105K   |
    |  weight  |  (5, 7)                |          |
    |  bias    |  (5,)                  |          |
    """
    tallies = _tallies(flops, activations)
    return pipe_table(*_cells(tallies, max_depth, show_param_shapes)) + _caveat(tallies, "\n\n{}")


def complexity_stats_str(flops: FlopAnalyzer, activations: ActivationAnalyzer | None = None) -> str:
    """The model as ``print`` shows it, with each module's counts; an uncalled module has N/A.

    >>> import torch
    >>> from analyzer import FlopAnalyzer, complexity_stats_str
    >>> print(complexity_stats_str(FlopAnalyzer(torch.nn.Linear(7, 5), torch.ones(2, 7))))
    Linear(
      in_features=7, out_features=5, bias=True
      #params: 40, #flops: 70
    )
    """
    tallies = _tallies(flops, activations)
    model, modules = flops._model, tallies[0].costed.graph.modules
    layers = _live_layers(model) if isinstance(model, nn.Module) else _recorded_layers(modules)
    columns = {label: Column(tally.totals, tally.uncalled) for label, tally in zip(("#flops", "#acts"), tallies)}
    return architecture(list(layers), count_parameters(modules), columns) + _caveat(tallies, "\n{}")


def _tallies(flops: FlopAnalyzer, activations: ActivationAnalyzer | None) -> list[Tally]:
    analyses = [flops] if activations is None else [flops, activations]
    for analysis in analyses:
        if not isinstance(analysis, JitModelAnalysis):
            kind = f"{type(analysis).__module__}.{type(analysis).__name__}"
            raise TypeError(f"expected this package's FlopAnalyzer or ActivationAnalyzer, not a {kind}")
    tallies = [analysis._tally(log_uncalled=False) for analysis in analyses]  # each layout marks them itself
    if tallies[0].totals.keys() != tallies[-1].totals.keys():
        raise ValueError("flops and activations are analyses of different models")
    return tallies


def _cells(tallies: Sequence[Tally], max_depth: int, show_shapes: bool) -> tuple[list[str], list[list[str]]]:
    header = ["module", "#parameters or shape" if show_shapes else "#parameters", "#flops", "#activations"]
    items = list_items(tallies[0].costed.graph.modules)
    columns = [Column(tally.totals, tally.uncalled) for tally in tallies]
    return header[: 2 + len(columns)], complexity_rows(items, columns, max_depth=max_depth, show_shapes=show_shapes)


def _caveat(tallies: Sequence[Tally], layout: str) -> str:
    """The unknown operators, if any. Those that two analyses have in common are named once."""
    places: list[tuple[str, str, int]] = []
    for tally in tallies:
        named = {operator for operator, _, _ in places}
        places += [place for place in tally.costed.unknown_places() if place[0] not in named]
    return layout.format(printable(describe_unknown(places))) if places else ""


def _live_layers(model: nn.Module) -> Iterator[Layer]:
    """Every slot of the tree: a shared module shows at each of its names, but a module never within itself."""
    path: list[nn.Module] = []
    pending: list[tuple[int, str, str, Any]] = [(0, "", "", model)]
    while pending:
        depth, key, name, module = pending.pop()
        del path[depth:]
        if module is None:
            yield Layer(depth, key, name, None)
        elif any(module is outer for outer in path):
            yield Layer(depth, key, name, class_name(module), "...")
        else:
            yield Layer(depth, key, name, class_name(module), module.extra_repr())
            path.append(module)
            slots = list(children_of(module).items())  # named_children() skips shared modules and empty slots
            pending += [(depth + 1, k, f"{name}.{k}" if name else k, child) for k, child in reversed(slots)]


def _recorded_layers(modules: Sequence[Module]) -> Iterator[Layer]:
    """The tree of an exported program, which has the names and classes of its modules but no longer the modules."""
    depths = {-1: -1}
    for index, module in enumerate(modules):
        depths[index] = depths[module.parent] + 1
        yield Layer(depths[index], module.name.rpartition(".")[2], module.name, module.kind)
