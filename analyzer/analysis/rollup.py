"""The one roll-up: a module's count is its own work plus its children's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from analyzer.graph import Call, Graph, Module

Number = TypeVar("Number", int, float)


def roll_up(parents: Sequence[int], own: Iterable[tuple[int, Number]]) -> list[Number]:
    """Inclusive sums over a tree that lists parents first, from (index, amount) pairs."""
    totals: list = [0] * len(parents)
    for index, amount in own:
        totals[index] += amount
    for index in range(len(parents) - 1, 0, -1):
        totals[parents[index]] += totals[index]
    return totals


def by_owner(graph: Graph, own: Iterable[tuple[int, Number]]) -> list[Number]:
    """Per module, from (call, amount) pairs: work counts toward the modules that hold the one it ran in."""
    calls = graph.calls
    return roll_up([module.parent for module in graph.modules], ((calls[call].module, n) for call, n in own))


def by_caller(graph: Graph, own: Iterable[tuple[int, Number]]) -> list[Number]:
    """Per module, from (call, amount) pairs: work counts toward every module on the call stack, once each."""
    inclusive = roll_up([call.parent for call in graph.calls], own)
    totals: list = [0] * len(graph.modules)
    for index, (module, caller) in enumerate(graph.calls):
        while caller >= 0 and graph.calls[caller].module != module:
            caller = graph.calls[caller].parent
        if caller < 0:  # a recursive call is already within the outer one
            totals[module] += inclusive[index]
    return totals


def charged_modules(modules: Sequence[Module], calls: Sequence[Call]) -> list[int]:
    """For each call, the module that its work counts toward.

    That is the module that was called, unless several blocks share it and it has no parameters, as when one SiLU serves
    a whole network. It is listed under the first of them, and its work for any other counts toward that other.
    """
    charged = [call.module for call in calls]
    shared = [index for index, module in enumerate(modules) if module.other_parents]
    if not shared:
        return charged
    parents = [module.parent for module in modules]
    weights = roll_up(parents, enumerate(len(module.parameters) for module in modules))
    movable = {index for index in shared if not weights[index]}
    for index, (module, caller) in enumerate(calls):
        if caller >= 0 and not weights[module]:
            block, was_moved = charged[caller], charged[caller] != calls[caller].module
            is_elsewhere = block != parents[module] and (
                block in modules[module].other_parents or block not in ancestors(parents, module)
            )
            if was_moved or (module in movable and is_elsewhere):
                charged[index] = block
    return charged


def ancestors(parents: Sequence[int], index: int) -> Iterator[int]:
    while (index := parents[index]) >= 0:
        yield index
