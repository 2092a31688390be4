"""A family's table of handles, and the binding of an operator's arguments to a formula's parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from handles.records import Cost, Op

Formula = TypeVar("Formula", bound=Callable[..., "Cost | None"])

_REQUIRED = inspect.Parameter.empty


def qualify(names: str) -> list[str]:
    """Full names from a list parted by white space, in which a bare name is aten's."""
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


class Rule:
    """A formula as a handle. The result is None where shapes cannot tell the cost.

    A parameter named ``op`` gets the Op, ``x`` its first input and ``out`` its first output; any other gets the
    argument of its name. ``bound`` changes that: a string names the argument to read, anything else is a constant.
    """

    def __init__(self, formula: Callable[..., Cost | None], **bound: Any) -> None:
        self.formula = formula
        self.bound = bound
        self._readers: list[Callable[[Op], Any]] | None = None  # made on first use, to keep the import short

    def __call__(self, op: Op) -> Cost | None:
        if self._readers is None:
            self._readers = [self._reader(item) for item in inspect.signature(self.formula).parameters.values()]
        return self.formula(*[read(op) for read in self._readers])

    def _reader(self, parameter: inspect.Parameter) -> Callable[[Op], Any]:
        if parameter.name not in self.bound and parameter.name in _BY_POSITION:
            return _BY_POSITION[parameter.name]
        source, default = self.bound.get(parameter.name, parameter.name), parameter.default
        if not isinstance(source, str):
            return lambda op: source

        def read(op: Op) -> Any:
            value = op.args.get(source, default)
            if value is _REQUIRED or (value is None and default is not None):
                raise ValueError(f"the cost depends on the argument {source!r}, whose value is not known")
            return value

        return read


_BY_POSITION: dict[str, Callable[[Op], Any]] = {
    "op": lambda op: op,
    "x": lambda op: op.inputs[0],
    "out": lambda op: op.outputs[0],
}


class Table(dict[str, Rule]):
    """Rules by operator name. A name is entered once."""

    def add(self, names: str, /, **bound: Any) -> Callable[[Formula], Formula]:
        """A decorator that enters a formula under each of ``names``; it may be stacked."""

        def enter(formula: Formula) -> Formula:
            rule = Rule(formula, **bound)
            self.merge((name, rule) for name in qualify(names))
            return formula

        return enter

    def merge(self, rules: Iterable[tuple[str, Rule]]) -> None:
        for name, rule in rules:
            if name in self:
                raise ValueError(f"{name} has two built-in handles")
            self[name] = rule
