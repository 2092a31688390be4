"""One metric of a costed trace, rolled up by module."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from analyzer.analysis.rollup import by_caller, by_owner
from analyzer.compat.costing import Costed
from analyzer.compat.jit_values import jit_kind
from handles.names import operator_key

ROLL_UPS = {"owner": by_owner, "caller": by_caller}

# Selections and roundings, which fvcore and mmengine never list as unsupported.
_UNREPORTED = frozenset(
    f"aten::{name}"
    for name in (
        *("relu", "relu_", "clamp", "clamp_", "max", "masked_fill", "index_put_", "dropout"),
        *("floor", "floor_divide", "remainder", "eq", "ge", "gt"),
    )
)


class Tally:
    """``metric`` is a field of Cost, or None where only the user's functions count."""

    def __init__(self, costed: Costed, metric: str | None, ancestors: str) -> None:
        self.costed = costed
        self._metric = metric
        self._roll_up = ROLL_UPS[ancestors]
        self._names = [module.name for module in costed.graph.modules]

    @cached_property
    def totals(self) -> dict[str, Any]:
        return self._by_name((call, amount) for _, call, amount in self._amounts)

    @cached_property
    def operators(self) -> dict[str, Counter[str]]:
        return self._by_name_and_key(self._amounts)

    @cached_property
    def unsupported(self) -> dict[str, Counter[str]]:
        left_out = [
            node
            for node, cost in self.costed.known
            if cost.flops and not (self._metric and getattr(cost, self._metric)) and node.op.name not in _UNREPORTED
        ]
        return self._by_name_and_key((jit_kind(node.op), node.call, 1) for node in (*left_out, *self.costed.unknown))

    @cached_property
    def uncalled(self) -> set[str]:
        entered = self._by_name((call, 1) for call in range(len(self.costed.graph.calls)))
        return {name for name, calls in entered.items() if not calls}

    @cached_property
    def _amounts(self) -> list[tuple[str, int, float]]:
        metric, known = self._metric, self.costed.known
        built_in = [(operator_key(n.op.name), n.call, getattr(cost, metric)) for n, cost in known] if metric else []
        return [entry for entry in (*built_in, *self.costed.custom) if entry[2]]

    def _by_name(self, own: Iterable[tuple[int, Any]]) -> dict[str, Any]:
        return dict(zip(self._names, self._roll_up(self.costed.graph, own)))

    def _by_name_and_key(self, entries: Iterable[tuple[str, int, float]]) -> dict[str, Counter[str]]:
        by_key = defaultdict(list)
        for key, call, amount in entries:
            by_key[key].append((call, amount))
        result: dict[str, Counter[str]] = {name: Counter() for name in self._names}
        for key, own in by_key.items():
            for name, amount in self._by_name(own).items():
                if amount:
                    result[name][key] = amount
        return result
