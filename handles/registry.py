"""Which handle answers for an operator: one given for the analysis, one registered, a built-in one, or its tags."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from handles import (
    activation,
    attention,
    conv,
    einsum,
    elementwise,
    fft,
    free,
    indexing,
    libraries,
    linalg,
    loss,
    matmul,
    norm,
    pooling,
    recurrent,
    reduction,
    regions,
    resample,
    spectral,
)
from handles.names import normalise, out_of_place
from handles.records import Cost, Op
from handles.table import Rule, Table

Handle = Callable[[Op], "Cost | int"]
Decorated = TypeVar("Decorated", bound=Handle)

FAMILIES = (
    conv,
    matmul,
    einsum,
    attention,
    recurrent,
    norm,
    activation,
    pooling,
    resample,
    regions,
    elementwise,
    reduction,
    indexing,
    loss,
    fft,
    linalg,
    spectral,
    libraries,
    free,
)

BUILT_IN = Table()
for _family in FAMILIES:
    BUILT_IN.merge(_family.HANDLES.items())

# For torch's own operators that have no handle by name. The first tag that fits decides.
BY_TAG = {
    "view": Rule(free.view),
    "view_copy": Rule(free.movement),
    "inplace_view": Rule(free.view),
    "pointwise": Rule(elementwise.pointwise),
    "reduction": Rule(reduction.fold),
}

# A convolution has another name on each tracer, so it also answers to its key in a report.
_CONVOLUTIONS = dict.fromkeys(
    [f"aten::conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
    + ["aten::convolution", "aten::_convolution", "aten::_convolution_mode"],
    ("aten::conv",),
)

_registered: dict[str, Handle] = {}


def register(*names: Any, replace: bool = False) -> Callable[[Decorated], Decorated]:
    """Make the decorated function the handle of the named operators, for every analysis in this process.

    >>> @register("example::rowwise_dot")
    ... def rowwise_dot(op):
    ...     return Cost(macs=op.inputs[0].numel, category="matmul")

    A name is written ``"mylib::op"`` or ``"mylib.op"``, or is the object ``torch.ops.mylib.op``. An operator that
    already has a handle under its name is refused, unless ``replace`` is true.
    """
    if not names:
        raise TypeError('register() needs the name of an operator, as in @register("mylib::op")')
    operators = [normalise(name) for name in names]

    def enter(handle: Decorated) -> Decorated:
        for name in operators:
            _check_callable(name, handle)
            if not replace and (name in _registered or name in BUILT_IN):
                raise ValueError(f"{name} already has a handle; pass replace=True to use this one instead")
        _registered.update(dict.fromkeys(operators, handle))
        return handle

    return enter


class HandleSet:
    """The handles of one analysis: ``overrides`` by operator name, over those of the process."""

    __slots__ = ("_given", "given")

    def __init__(self, overrides: Mapping[str, Handle] | None = None) -> None:
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TypeError(f"handles must map operator names to functions, not be a {type(overrides).__name__}")
        given: dict[str, Handle] = {}
        for key, handle in (overrides or {}).items():
            name = normalise(key)
            _check_callable(name, handle)
            if given.setdefault(name, handle) is not handle:
                raise ValueError(f"two handles are given for {name}; one handle covers all its overloads")
        self.given = tuple(given)
        self._given = [table for table in (given, dict(_registered)) if table]

    @property
    def is_plain(self) -> bool:
        """Whether only the built-in handles apply."""
        return not self._given

    def cost(self, op: Op) -> Cost | None:
        """What ``op`` costs; None if that is unknown."""
        handle = self._users(op.name)
        if handle is not None:
            return as_cost(handle(op))
        rule = _built_in(op.name) or _by_tag(op)
        return None if rule is None else rule(op)

    def knows(self, op: Op) -> bool:
        """Whether some handle answers for ``op``. None is run."""
        return self.names(op.name) or _by_tag(op) is not None

    def names(self, name: str) -> bool:
        """Whether a handle is entered under this name."""
        name = normalise(name)
        return _built_in(name) is not None or self._users(name) is not None

    def overrides(self, name: str) -> bool:
        """Whether the user gave a handle for this name, for this analysis or with ``register``."""
        return bool(self._given) and self._users(normalise(name)) is not None

    def _users(self, name: str) -> Handle | None:
        for table in self._given:
            for spelling in (name, out_of_place(name), *_CONVOLUTIONS.get(name, ())):
                if spelling in table:
                    return table[spelling]
        return None


def _built_in(name: str) -> Rule | None:
    return BUILT_IN.get(name) or BUILT_IN.get(out_of_place(name))


def _by_tag(op: Op) -> Rule | None:
    if op.tags and op.name.startswith("aten::"):  # a library's own tags say too little: its body is counted instead
        for tag, rule in BY_TAG.items():
            if tag in op.tags:
                return rule
    return None


def _check_callable(name: str, handle: Any) -> None:
    if not callable(handle):
        raise TypeError(f"the handle for {name} must be a function from an Op to a Cost or an int, not {handle!r}")


def as_cost(result: Any) -> Cost:
    if isinstance(result, Cost):
        return result
    if isinstance(result, numbers.Real) and not isinstance(result, bool):
        return Cost(macs=result)  # type: ignore[arg-type]  # Cost refuses what is not a whole number
    raise TypeError(f"a handle must return a Cost or an int of MACs, not {result!r}")
