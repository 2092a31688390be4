"""ptflops' two backends. Each prepares a job, counts what was traced, and then gives its per-layer text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from analyzer.analysis.pricing import price
from analyzer.analysis.rollup import roll_up
from analyzer.compat.layer_rules import Rule, RuledJob, Traced
from analyzer.compat.ptflops_counts import AtenHooks, with_layer_terms
from analyzer.compat.ptflops_text import annotated_repr
from analyzer.graph import Node


class ByLayer:
    """The ``pytorch`` backend. Its hooks and ignored classes match a module's exact class."""

    def __init__(
        self, job: RuledJob, hooks: dict[Any, Any], ignored: list[Any], count_functional: bool, batch: int
    ) -> None:
        classes = list(map(type, job.tree.objects))
        self._job, self._batch = job, batch
        self._hooked = {index for index, cls in enumerate(classes) if cls in hooks}
        self._ignored = {index for index, cls in enumerate(classes) if cls in ignored}
        self._layers_only = () if count_functional else (0,)
        for index in self._hooked - self._ignored:
            if hooks[classes[index]] is not None and not self._is_inside_hooked(index):
                job.rules[index] = Rule(hooks[classes[index]], "__flops__", _other_attributes)

    def _is_inside_hooked(self, index: int) -> bool:
        """Whether every module that holds this one has a hook, or is inside one that has."""
        tree = self._job.tree
        holders = [tree.parents[index], *(other for other in tree.other_parents.get(index, ()) if other < index)]
        return index > 0 and all(holder in self._hooked or self._is_inside_hooked(holder) for holder in holders)

    def count(self, traced: Traced) -> tuple[int, list[Node]]:
        nodes = traced.nodes_outside(whole=self._hooked, own=self._ignored, functional=self._layers_only)
        costs = price(traced.graph, self._job.handles)
        amounts = {op: with_layer_terms(op, cost) for op, cost in costs.items() if cost is not None}
        own = [(traced.module_of(node), amounts[node.op]) for node in nodes if node.op in amounts]
        self._counts = roll_up(traced.tree.parents, [*own, *traced.by_rules.items()])
        return int(self._counts[0] // self._batch), [node for node in nodes if node.op not in amounts]

    def text(self, macs_text: Callable[..., str], params_text: Callable[..., str], params: list[int]) -> str:
        def figures(index: int) -> str:
            count = self._counts[index]
            return (
                f"{params_text(params[index])}, {params[index] / max(params[0], 1):.3%} Params, "
                f"{macs_text(count / self._batch)}, {count / max(self._counts[0], 1):.3%} MACs"
            )

        return annotated_repr(self._job.tree.objects, figures)


class ByOperator:
    """The ``aten`` backend. It lists the operators of the whole model, and of each of the root's children."""

    def __init__(self, job: RuledJob, hooks: dict[Any, Any], ignored: Iterable[Any]) -> None:
        self._job, self._hooks = job, AtenHooks(hooks | dict.fromkeys(ignored))
        job.handles, job.detail = self._hooks.handles(), True
        self._total: Counter[str] = Counter()
        self._children: dict[str, Counter[str]] = {}

    def count(self, traced: Traced) -> tuple[int, list[Node]]:
        costs, unknown = price(traced.graph, self._job.handles), []
        for node in traced.nodes_outside():
            child = traced.tree.names[traced.module_of(node)].partition(".")[0]
            for name, amount in self._hooks.count(node, costs[node.op]):
                if amount is None:
                    unknown.append(node)
                elif amount:
                    self._total[name] += amount
                    if child:
                        self._children.setdefault(child, Counter())[name] += amount
        return self._total.total(), unknown

    def text(self, macs_text: Callable[..., str]) -> str:
        lines = [f"Total:{macs_text(self._total.total())}"]
        for module, amounts in [("Global", self._total), *self._children.items()]:
            lines += [f"Module:  {module}", *(f"{name}: {macs_text(amount)}" for name, amount in amounts.items()), ""]
        return "\n".join(lines)


def _other_attributes(module: nn.Module) -> dict[str, Any]:
    trained = (tensor for tensor in module.parameters() if tensor.requires_grad and not nn.parameter.is_lazy(tensor))
    return {"__params__": sum(tensor.numel() for tensor in trained)}
