"""Parameter counts, which need no trace."""

from __future__ import annotations

import reprlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from analyzer.analysis.rollup import roll_up
from analyzer.errors import AnalysisError
from analyzer.graph import Module
from analyzer.render.complexity import Item, parameter_rows
from analyzer.render.grid import box_table
from analyzer.trace import list_modules


def parameter_count(model: nn.Module) -> defaultdict[str, int]:
    """Elements of each parameter, and of each module that holds any; ``""`` is the total. Tied ones count once.

    >>> import torch
    >>> from analyzer import parameter_count
    >>> dict(parameter_count(torch.nn.Sequential(torch.nn.Linear(7, 5))))
    {'': 40, '0': 40, '0.weight': 35, '0.bias': 5}
    """
    return count_parameters(_sized_modules(model))


def parameter_count_table(model: nn.Module, max_depth: int = 3) -> str:
    """A table of parameter counts and shapes, ``max_depth`` levels deep.

    >>> import torch
    >>> from analyzer import parameter_count_table
    >>> print(parameter_count_table(torch.nn.Linear(7, 5)).split("\\n", 1)[1], end="")  # less its title
    +---------+--------------------+
    | name    | #elements or shape |
    +---------+--------------------+
    | model   | 40                 |
    |  weight |  (5, 7)            |
    |  bias   |  (5,)              |
    +---------+--------------------+
    """
    rows = parameter_rows(list_items(_sized_modules(model)), max_depth=max_depth)
    return box_table(["name", "#elements or shape"], rows, title=f"parameter count of {type(model).__name__}")


def as_module(model: Any) -> nn.Module:
    """The module that holds a model's parameters."""
    if isinstance(model, ExportedProgram):
        return model.module()
    if not isinstance(model, nn.Module):
        raise AnalysisError(f"the model must be a torch.nn.Module or an ExportedProgram, not {reprlib.repr(model)}")
    return model


def _sized_modules(model: Any) -> list[Module]:
    module = as_module(model)
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise AnalysisError(
                f"parameter {name!r} of a lazy module has no size yet; run the model once, "
                "or use get_model_complexity_info, which takes the sizes from its trace"
            )
    return list_modules(module)[0]


def count_parameters(modules: Sequence[Module]) -> defaultdict[str, int]:
    return defaultdict(int, {item.name: item.params for item in list_items(modules) if item.params is not None})


def list_items(modules: Sequence[Module]) -> list[Item]:
    """The modules, each followed by its own parameters."""
    parents = [module.parent for module in modules]
    tensors = roll_up(parents, enumerate(len(module.parameters) for module in modules))
    elements = roll_up(parents, ((i, p.spec.numel) for i, module in enumerate(modules) for p in module.parameters))
    items: list[Item] = []
    places = {-1: -1}
    for index, module in enumerate(modules):
        place = places[index] = len(items)
        items.append(Item(module.name, places[module.parent], elements[index] if tensors[index] else None))
        prefix = module.name + "." if module.name else ""
        items += [Item(prefix + name, place, spec.numel, spec.shape) for name, spec, _ in module.parameters]
    return items
