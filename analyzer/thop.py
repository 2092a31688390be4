"""thop's ``profile`` and ``clever_format``, over this project's tracer and handles. docs/migrating.md compares them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from analyzer.analysis.pricing import price
from analyzer.analysis.rollup import roll_up
from analyzer.compat import layer_rules
from analyzer.compat.layer_rules import Rule, RuledJob, Traced

__all__ = ["clever_format", "profile"]

_logger = logging.getLogger("analyzer")
_SUFFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3}


def profile(
    model: nn.Module,
    inputs: Iterable[Any],
    custom_ops: Mapping[type, Callable[[Any, tuple, Any], Any] | None] | None = None,
    verbose: bool = True,
    ret_layer_info: bool = False,
    report_missing: bool = False,
    stride: int | tuple[int, int] | None = None,
    min_cells: int = 1,
) -> tuple[Any, ...]:
    """The count of one call in eval mode, in the ``thop`` convention, and the number of parameters. Both are floats.

    >>> import torch
    >>> from analyzer.thop import profile
    >>> profile(torch.nn.Linear(7, 5), inputs=(torch.ones(3, 7),))
    (105.0, 40.0)

    Args:
        model: an ``nn.Module`` with real or meta weights. It is left as it was.
        inputs: the positional arguments, as a tuple or a list.
        custom_ops: for a module class and its subclasses, a ``rule(module, inputs, output)`` that adds to
            ``module.total_ops``, or None for no cost. It replaces the module's own work. The torch layers inside the
            module are still counted.
        verbose: print which rule of ``custom_ops`` each class gets.
        ret_layer_info: also return ``{child's name: (count, parameters, the same for its children)}``.
        report_missing: print the operators that have no handle. They are warned of in any case.
        stride: with ``min_cells``, lets thop save time by extrapolating from smaller images. The full image is
            always counted here, which gives the figure that the extrapolation aims at.
        min_cells: see ``stride``.
    """
    layer_rules.check_model(model)
    functions = layer_rules.check_rules("custom_ops", custom_ops)
    layer_rules.warn_unused("custom_ops", (key for key in functions if not isinstance(key, type)), "a module class")
    job = RuledJob(model, _as_arguments(inputs), {}, every_step=True)
    job.rules = _choose_rules(job.tree.objects, functions)
    if verbose or report_missing:
        _print_rules(job)
    traced = layer_rules.trace_with_rules(job)
    # A rule that adds nothing, like thop's own for nn.Sequential, does not stand for the work of the blocks inside.
    adding = {index for index, count in traced.by_rules.items() if count}
    nodes = traced.nodes_outside(own=job.rules, functional=adding)
    costs = price(traced.graph, job.handles)
    missing = traced.report_unknown((node for node in nodes if costs[node.op] is None), stacklevel=2)
    if report_missing and missing:
        print(f"[WARN] {missing}")
    own = [(traced.module_of(node), cost.thop) for node in nodes if (cost := costs[node.op]) is not None]
    counts = roll_up(job.tree.parents, [*own, *traced.by_rules.items()])
    _log_overlaps(job, traced, counts)
    params = traced.parameters()
    totals = float(counts[0]), float(params[0])
    return (*totals, _layer_info(traced, counts, params)) if ret_layer_info else totals


def clever_format(nums: Any, format: str = "%.2f") -> str | tuple[str, ...]:
    """Numbers with the suffix T, G, M or K, or B below a thousand. One number gives a string, and several a tuple.

    >>> from analyzer.thop import clever_format
    >>> clever_format([4_111_514_624, 25_557_032], "%.3f")
    ('4.112G', '25.557M')
    """
    texts = tuple(_with_suffix(number, format) for number in (nums if isinstance(nums, Iterable) else [nums]))
    return texts[0] if len(texts) == 1 else texts


def _with_suffix(number: float, pattern: str) -> str:
    suffix = next((suffix for suffix, size in _SUFFIXES.items() if abs(number) >= size), "B")
    return pattern % (number / _SUFFIXES[suffix] if suffix in _SUFFIXES else number) + suffix


def _as_arguments(inputs: Any) -> tuple:
    """thop calls ``model(*inputs)``, so a bare tensor gives its rows, as with ``inputs=(x)`` for ``inputs=(x,)``."""
    if isinstance(inputs, (Mapping, str)) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"inputs must be a tuple or list of positional arguments, not a {type(inputs).__name__}; "
            "analyze(model, kwargs=...) takes keyword arguments"
        )
    return tuple(inputs)


def _choose_rules(modules: list[nn.Module], functions: dict[Any, Any]) -> dict[int, Rule]:
    rules = {}
    for index, module in enumerate(modules):
        cls = next((cls for cls in type(module).__mro__ if cls in functions), None)
        # A rule for nn.Module itself is a fallback, which thop's rules for torch's layers and containers come before.
        is_built_in = layer_rules.is_torch_layer(type(module)) or isinstance(module, nn.Sequential)
        if cls is not None and not (cls is nn.Module and is_built_in):
            rules[index] = Rule(functions[cls] or _count_nothing, "total_ops", _other_attributes)
    return rules


def _count_nothing(module: nn.Module, inputs: tuple, output: Any) -> None:
    pass


def _other_attributes(module: nn.Module) -> dict[str, Any]:
    """Rules written for the original thop may write to this buffer, which no release of thop adds to its result."""
    return {"total_params": torch.zeros(1, dtype=torch.float64, device="cpu")}


def _print_rules(job: RuledJob) -> None:
    for cls, rule in {type(job.tree.objects[index]): rule for index, rule in job.rules.items()}.items():
        print(f"[INFO] {cls.__name__} is counted by {rule.name}().")


def _log_overlaps(job: RuledJob, traced: Traced, counts: list[float]) -> None:
    """The original thop lets a rule replace a block's layers, and ultralytics-thop adds them. Scripts assume either."""
    first = {
        type(job.tree.objects[index]): (count, counts[index] - count)
        for index, count in reversed(traced.by_rules.items())
        if 0 < count < counts[index]
    }
    for cls, (by_rule, by_layers) in reversed(first.items()):
        _logger.warning(
            "The layers inside %s are counted in addition to its rule in custom_ops. If the rule includes them, as "
            "thop 0.1 expects, they count twice. In the first such module, the rule gives %d and the layers add %d.",
            cls.__name__,
            by_rule,
            by_layers,
        )


def _layer_info(traced: Traced, counts: list[float], params: list[int]) -> dict[str, tuple]:
    numbers = {id(module): index for index, module in enumerate(traced.tree.objects)}
    tables: list[dict[str, tuple]] = [{} for _ in numbers]
    for table, module in zip(tables, traced.tree.objects):
        for name, child in module.named_children():
            index = numbers[id(child)]
            table[name] = float(counts[index]), float(params[index]), tables[index]
    return tables[0]
