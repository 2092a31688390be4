"""A stand-in's lazy value as a formula. Its small parts are computed, and the large ones are left as terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analyzer.trace.dispatch.masks.terms import (
    CASTS,
    NO_VALUES,
    TOO_LARGE,
    Pointwise,
    Table,
    Term,
    Unknowable,
    applied,
    at_most,
    is_pointwise,
)
from analyzer.trace.standins.layout import Layout
from analyzer.trace.standins.values import BYTE_LIMIT, DRAW, ONES, Step, compute
from analyzer.trace.tensors import CPU, view_of

Value = tuple[Step, int]

SMALL = 1 << 19  # bytes that are quicker to compute than to take apart
_MOST_BYTES = 4 * BYTE_LIMIT  # that are computed for one table, over all its steps
_MOST_STEPS = 256  # that are taken apart for one mask
_FILLS = {"ones": 1, "zeros": 0, "zero_": 0, "full": "fill_value", "fill_": "value"}
_TRIANGLES = frozenset(f"aten::{name}" for name in ("tril", "tril_", "triu", "triu_"))


class _Reading(NamedTuple):
    """The mask's element (i, j, ...) is the storage's element ``offset + i * strides[0] + j * strides[1] + ...``."""

    strides: tuple[int, ...]
    offset: int


def real_value(layout: Layout, value: Value | None, most_bytes: float = _MOST_BYTES) -> Tensor:
    """The tensor, if computing it takes little and changes nothing in the pass."""
    if value is None:
        raise Unknowable(NO_VALUES)
    if value[0].origins & DRAW:
        raise Unknowable("is drawn at random")
    nbytes, seen, pending = 0, set(), [value[0]]
    while pending:
        step = pending.pop()
        if step.results is None and step not in seen:
            seen.add(step)
            if step.plan is None and step.origins != ONES:  # an assumed token must be settled as late as possible
                raise Unknowable(NO_VALUES)
            nbytes += sum(made.nbytes for made in _results_of(step)) if step.plan else 0
            pending += [source[0] for _, source in step.sources if source is not None]
    if nbytes > most_bytes:
        raise Unknowable(TOO_LARGE)
    return compute(layout, value, math.inf)[0]


def term_of(layout: Layout, value: Value | None, shape: Sequence[int]) -> Term:
    """The tensor, broadcast to ``shape``."""
    strides = [stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides)]
    reading = _Reading((*[0] * (len(shape) - len(strides)), *strides), layout.offset)
    return _Builder(shape).term(layout, value, reading)


def _results_of(step: Step) -> list[Layout]:
    return [made for _, made in step.plan.fresh] + [step.sources[position][0] for position in step.plan.written]


class _Builder:
    def __init__(self, shape: Sequence[int]) -> None:
        self._shape, self._steps = shape, 0

    def term(self, layout: Layout, value: Value | None, reading: _Reading) -> Term:
        if value is not None and value[0].results is None and value[0].plan and not value[0].origins & DRAW:
            made = _results_of(value[0])[value[1]]
            is_large = made.nbytes > (SMALL if all(reading.strides[-2:]) else BYTE_LIMIT)
            self._steps += is_large
            if is_large and self._steps < _MOST_STEPS and made.dtype is layout.dtype and layout.nbytes <= made.nbytes:
                along = self._along(made, reading)
                if along is not None and (term := self._taken_apart(value[0], made, along)):
                    return term
        return self._table(real_value(layout, value), reading)

    def _table(self, values: Tensor, reading: _Reading) -> Table:
        sizes = [size if stride else 1 for size, stride in zip(self._shape, reading.strides)]
        return Table(view_of(values.untyped_storage(), sizes, reading.strides, reading.offset, values.dtype).cpu())

    def _along(self, made: Layout, reading: _Reading) -> list[_Reading] | None:
        """For each dimension of a step's result, the index that is read. None if a view runs across two of them."""
        if made.offset or made.own_bytes != made.nbytes:
            return None
        strides, offset = list(reading.strides), reading.offset
        along = [_Reading((0,) * len(strides), 0)] * len(made.shape)
        for dim in sorted(range(len(made.shape)), key=lambda dim: -made.strides[dim]):
            if made.shape[dim] > 1:
                unit = made.strides[dim]
                along[dim] = _Reading(tuple(stride // unit for stride in strides), offset // unit)
                strides, offset = [stride % unit for stride in strides], offset % unit
                last = along[dim].offset + sum(step * (n - 1) for step, n in zip(along[dim].strides, self._shape))
                if last >= made.shape[dim]:
                    return None
        return along

    def _taken_apart(self, step: Step, made: Layout, along: list[_Reading]) -> Term | None:
        operator, args = step.plan.operator, step.plan.work.op.args
        fill = _FILLS.get(operator.name.removeprefix("aten::").removeprefix("new_").removesuffix("_like"))
        fill = args[fill] if isinstance(fill, str) else fill
        if isinstance(fill, (int, float)):
            return Table(torch.full([1] * len(self._shape), fill, dtype=made.dtype, device=CPU))
        if operator.name in _TRIANGLES:
            return self._triangle(step, made, along, args["diagonal"])
        if not is_pointwise(operator) or len(_results_of(step)) > 1:
            return None
        sources = step.sources[:1] if operator.name in CASTS else step.sources
        return applied(operator, [self._operand(*source, along) for source in sources], step.arguments, made.dtype)

    def _triangle(self, step: Step, made: Layout, along: list[_Reading], diagonal: int) -> Term:
        row = self._table(torch.arange(diagonal, diagonal + made.shape[-2], device=CPU), along[-2])
        column = self._table(torch.arange(made.shape[-1], device=CPU), along[-1])
        kept = at_most(column, row) if "tril" in step.plan.operator.name else at_most(row, column)
        zero = Table(torch.zeros([1] * len(self._shape), dtype=made.dtype, device=CPU))
        return Pointwise("where", torch.where, [kept, self._operand(*step.sources[0], along), zero])

    def _operand(self, layout: Layout, value: Any, along: list[_Reading]) -> Term:
        strides, offset = [0] * len(self._shape), layout.offset
        for size, unit, index in zip(reversed(layout.shape), reversed(layout.strides), reversed(along)):
            if size > 1:
                strides = [stride + unit * step for stride, step in zip(strides, index.strides)]
                offset += unit * index.offset
        return self.term(layout, value, _Reading(tuple(strides), offset))
