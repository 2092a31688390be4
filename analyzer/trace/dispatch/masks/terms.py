"""A mask as a formula over its indices, so that one which is far too large to hold can still be counted.

All terms of a formula have the mask's dimensions, of which the last two are the queries and the keys. A term gives its
values at some indices, or bounds on its values within tiles. Run all of this unrecorded.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analyzer.trace.operators import Operator
from analyzer.trace.tensors import CPU, swap

Index = Sequence[Tensor]  # a tensor for each dimension; they broadcast together
ALL = slice(None)

CASTS = frozenset(f"aten::{name}" for name in "to _to_copy type_as clone contiguous detach alias".split())
# These only rise or only fall with each operand, so they are extreme where their operands are.
_MONOTONE = frozenset(
    """add sub rsub mul neg lt le gt ge less greater less_equal greater_equal where masked_fill minimum maximum clamp
    clamp_min clamp_max cast""".split()
)
_DIVISIONS = frozenset({"div", "floor_divide", "true_divide"})
_TURN_AT_ZERO = frozenset({"abs", "square", "logical_not", "logical_and", "logical_or", "truth"})
_EQUALITIES = frozenset({"eq", "ne", "not_equal"})
_COMPARISONS = _EQUALITIES | {"lt", "le", "gt", "ge", "less", "greater", "less_equal", "greater_equal"}
_UNTAGGED = frozenset({"__and__", "__or__", "__xor__", "__iand__", "__ior__", "__ixor__"})
_POINTWISE = _MONOTONE | _DIVISIONS | _TURN_AT_ZERO | _EQUALITIES | _UNTAGGED


class Unknowable(Exception):
    """Its text says why, after the words "its mask"."""


NO_VALUES, TOO_LARGE = "depends on weights or on meta tensors", "is too large and irregular to count"


class Bounds(NamedTuple):
    low: Tensor
    high: Tensor
    holds: Any = True  # or a tensor that is false for the tiles about which nothing is known


class Term:
    """``varies`` says for each dimension whether the value depends on it."""

    varies: tuple[bool, ...]
    largest_table = 0  # the elements of the largest one in it that depends on both the query and the key

    def at(self, index: Index) -> Tensor:
        raise NotImplementedError

    def in_rows(self, rows: slice, columns: slice = ALL) -> Tensor:
        """All its values for these queries and keys, with a size of 1 where they do not vary."""
        raise NotImplementedError

    def within(self, first: Index, last: Index) -> Bounds:
        """Tiles are ranges of queries and of keys, at one index of each other dimension."""
        raise NotImplementedError

    def drift(self) -> int | None:
        """What it gains from one query and key to the next of both, if that is the same everywhere."""
        return None

    def equals(self, other: Any) -> bool:
        raise NotImplementedError


class Table(Term):
    """Values that are held. ``values`` has a size of 1 where they do not vary."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.varies = values, tuple(size > 1 for size in values.shape)
        self.largest_table = values.numel() if all(self.varies[-2:]) else 0

    def at(self, index: Index) -> Tensor:
        return _look_up(self.values, index)

    def in_rows(self, rows: slice, columns: slice = ALL) -> Tensor:
        return self.values[..., rows if self.varies[-2] else ALL, columns if self.varies[-1] else ALL]

    def within(self, first: Index, last: Index) -> Bounds:
        """For a table that depends on the query or on the key, and not on both."""
        start = self.at(first)
        if not any(self.varies[-2:]):
            return Bounds(start, start)
        end, turns = self.at(last), self._turns
        holds = turns is None or functools.reduce(
            torch.logical_or, (_look_up(n, first) == _look_up(n, last) for n in turns)
        )
        return _settled(torch.minimum(start, end), torch.maximum(start, end), holds)

    @functools.cached_property
    def _turns(self) -> tuple[Tensor, Tensor] | None:
        """How often it has risen, and fallen, up to each element. None if it does only one of these."""
        dim = -1 if self.varies[-1] else -2
        before = torch.cat([self.values.narrow(dim, 0, 1), self.values.narrow(dim, 0, self.values.shape[dim] - 1)], dim)
        rises, falls = self.values > before, self.values < before
        return (rises.cumsum(dim), falls.cumsum(dim)) if rises.any() and falls.any() else None

    def drift(self) -> int | None:
        if not any(self.varies[-2:]):
            return 0
        line = self.values.squeeze(-2 if self.varies[-1] else -1)
        if line.dtype is not torch.int64:
            return 0 if bool((line == line[..., :1]).all()) else None
        least, most = map(int, torch.aminmax(line.diff()))
        return least if least == most else None

    def equals(self, other: Any) -> bool:
        return type(other) is Table and _same(self.values, other.values)


class Blocks(Term):
    """A yes or no for each block of ``size`` (queries, keys)."""

    def __init__(self, flags: Tensor, size: tuple[int, int], shape: Sequence[int]) -> None:
        self.flags, self.size, self._shape = flags, size, tuple(shape[-2:])
        self.varies = (*(n > 1 for n in flags.shape[:-2]), *(n > 1 for n in self._shape))

    def _block(self, index: Index) -> Index:
        return (*index[:-2], index[-2] // self.size[0], index[-1] // self.size[1])

    def at(self, index: Index) -> Tensor:
        return _look_up(self.flags, self._block(index))

    def in_rows(self, rows: slice, columns: slice = ALL) -> Tensor:
        queries, keys = (torch.arange(n, device=CPU) // size for n, size in zip(self._shape, self.size))
        return self.flags[..., queries[rows] if self.varies[-2] else queries, :][
            ..., keys[columns] if self.varies[-1] else keys
        ]

    def within(self, first: Index, last: Index) -> Bounds:
        *outer, top, left = self._block(first)
        bottom, right = (index + 1 for index in self._block(last)[-2:])
        corners = (_look_up(self._sums, (*outer, row, column)) for row in (bottom, top) for column in (right, left))
        count = next(corners) - next(corners) - next(corners) + next(corners)
        return Bounds(count == (bottom - top) * (right - left), count > 0)

    @functools.cached_property
    def _sums(self) -> Tensor:
        """The blocks that are set, above and to the left of each corner."""
        return torch.constant_pad_nd(self.flags.cumsum(-1).cumsum(-2), (1, 0, 1, 0))

    def equals(self, other: Any) -> bool:
        return type(other) is Blocks and self.size == other.size and _same(self.flags, other.flags)


class Pointwise(Term):
    """``function`` of its operands. ``arguments`` are positional and by name, with an ellipsis for each operand."""

    def __init__(self, name: str, function: Callable[..., Tensor], operands: Sequence[Term], arguments: Any = None):
        self._name, self.function, self.operands = name, function, operands
        self.arguments: Any = arguments or ((...,) * len(operands), {})
        self.varies = tuple(map(any, zip(*(operand.varies for operand in operands))))
        self.largest_table = max(operand.largest_table for operand in operands)

    def _apply(self, values: Sequence[Tensor]) -> Tensor:
        if self._name == "masked_fill":  # its first operand must have the whole shape
            values = [values[0].expand(torch.broadcast_tensors(*values[:2])[0].shape), *values[1:]]
            values[2:] = [fill.flatten()[0] for fill in values[2:]]
        given = iter(values)
        args, kwargs = swap(self.arguments, type(...), lambda _: next(given))
        return self.function(*args, **kwargs)

    def at(self, index: Index) -> Tensor:
        return self._apply([operand.at(index) for operand in self.operands])

    def in_rows(self, rows: slice, columns: slice = ALL) -> Tensor:
        return self._apply([operand.in_rows(rows, columns) for operand in self.operands])

    def within(self, first: Index, last: Index) -> Bounds:
        ranges = [operand.within(first, last) for operand in self.operands]
        ends = ([low] if low is high else [low, high] for low, high, _ in ranges)
        corners = [self._apply(corner) for corner in itertools.product(*ends)]
        low, high = functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)
        holds = functools.reduce(lambda a, b: a & b, (bounds.holds for bounds in ranges))
        if self._name == "abs":
            return Bounds(low.masked_fill(_spans(ranges[0], 0), 0), high, holds)
        return _settled(low, high, holds & self._is_extreme_at_corners(ranges))

    def _is_extreme_at_corners(self, ranges: list[Bounds]) -> Any:
        name = self._name
        if name in _MONOTONE:
            return True
        if name in _DIVISIONS:
            return len(ranges) == 1 or ~_spans(ranges[1], 0)
        sure: Any = True
        for low, high, _ in ranges:
            if low is not high and low.dtype is not torch.bool:
                sure = sure & ((low >= 0) | (high <= 0) if name in _TURN_AT_ZERO else low == high)
        if name in _EQUALITIES:
            other = ranges[1] if len(ranges) > 1 else Bounds(*[self.arguments[0][1]] * 2)
            return sure | (ranges[0].high < other.low) | (ranges[0].low > other.high)
        return sure

    def drift(self) -> int | None:
        drifts = [drift for operand in self.operands if (drift := operand.drift()) is not None]
        if len(drifts) < len(self.operands):
            return None
        first, second = (*drifts, 0)[:2]
        if not any(drifts) or (self._name in _COMPARISONS and first == second):
            return 0
        args, kwargs = self.arguments
        if (
            self._name in ("add", "sub")
            and not kwargs
            and all(arg is ... or type(arg) is int for arg in args)
            and len(args) == 2
        ):
            return first + second if self._name == "add" else first - second
        return None

    def equals(self, other: Any) -> bool:
        if type(other) is not Pointwise or self.function is not other.function:
            return False
        pairs = zip(self.operands, other.operands)
        return _same(self.arguments, other.arguments) and all(ours.equals(theirs) for ours, theirs in pairs)


def is_pointwise(operator: Operator) -> bool:
    is_known = "pointwise" in operator.tags or _bare_name(operator) in _POINTWISE or operator.name in CASTS
    return is_known and operator.is_builtin and not operator.is_random and "out" not in operator.parameters


def applied(operator: Operator, operands: Sequence[Term], arguments: Any, dtype: torch.dtype) -> Term:
    """A call for which ``is_pointwise`` holds, and whose result has this dtype."""
    if operator.name in CASTS:
        return cast(operands[0], dtype)
    name = _bare_name(operator)
    if not operator.written:
        return Pointwise(name, operator.func, operands, arguments)
    name = name.replace("__i", "__")
    return cast(Pointwise(name, getattr(torch.ops.aten, name), operands, arguments), dtype)


def cast(term: Term, dtype: torch.dtype) -> Term:
    return Pointwise("truth" if dtype is torch.bool else "cast", Tensor.to, [term], ((..., dtype), {}))


def negated(term: Term) -> Term:
    return Pointwise("logical_not", torch.logical_not, [term])


def either(*terms: Term) -> Term:
    return functools.reduce(lambda a, b: Pointwise("logical_or", torch.logical_or, [a, b]), terms)


def at_most(term: Term, limit: Term | float) -> Term:
    if isinstance(limit, Term):
        return Pointwise("le", torch.le, [term, limit])
    return Pointwise("le", torch.le, [term], ((..., limit), {}))


def indices(shape: Sequence[int], dim: int) -> Table:
    """Each element's index along one dimension."""
    sizes = [1] * len(shape)
    sizes[dim] = shape[dim]
    return Table(torch.arange(shape[dim], device=CPU).view(sizes))


def _bare_name(operator: Operator) -> str:
    name = operator.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def _look_up(values: Tensor, index: Index) -> Tensor:
    if values.numel() == 1:
        return values.reshape(())
    return values[tuple(at if size > 1 else 0 for at, size in zip(index, values.shape))]


def _spans(bounds: Bounds, number: int) -> Tensor:
    return (bounds.low <= number) & (bounds.high >= number)


def _settled(low: Tensor, high: Tensor, holds: Any) -> Bounds:
    """An unknown yes or no still has bounds. A NaN has none."""
    if low.dtype is not torch.bool:
        return Bounds(low, high, holds & (low <= high) if low.is_floating_point() else holds)
    return Bounds(low, high) if holds is True else Bounds(low & holds, high | ~holds)


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return a.dtype is b.dtype and torch.equal(a, b)
    if isinstance(a, dict):
        return _same(list(a.items()), list(b.items()))
    return len(a) == len(b) and all(map(_same, a, b)) if isinstance(a, (list, tuple)) else a == b
