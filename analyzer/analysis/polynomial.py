"""Find the polynomial that a function of sizes is, if it is one, in exact arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

Point = tuple[Fraction, ...]
Function = Callable[[Point], int | None]  # None where it cannot be evaluated

_MOST_SIZES = 8  # along one axis, which is enough for degree 6: attention over a volume
_MOST_TRIES = 12
_PROBES = 2


class Polynomial(NamedTuple):
    """In Newton's form: the term with powers (2, 1) is its coefficient times (x - x0)(x - x1)(y - y0)."""

    axes: Sequence[Sequence[Fraction]]
    terms: dict[tuple[int, ...], Fraction]

    def at(self, point: Sequence) -> object:
        """The value at a point of numbers, or of symbols."""
        return sum(
            math.prod(x - size for x, axis, power in zip(point, self.axes, powers) for size in axis[:power]) * factor
            for powers, factor in self.terms.items()
        )

    def degree(self, axis: int) -> int:
        return max((powers[axis] for powers in self.terms), default=0)


def find_polynomial(function: Function, grid: Sequence[Sequence[Fraction]]) -> Polynomial | None:
    """The polynomial of least degree through the grid, if points that did not determine it confirm it.

    Any n values lie on a polynomial of degree n - 1, which says nothing. So each axis must have a size to spare, and
    gets more sizes until it has. Then points off the grid are tried as well.
    """
    axes = [sorted(axis) for axis in grid]
    further = [_further_sizes(axis) for axis in axes]
    while True:
        found = _interpolate(function, axes)
        short = next((at for at, axis in enumerate(axes) if len(axis) < found.degree(at) + 2), None)
        if short is None:
            break
        usable = (size for size in further[short] if _can_evaluate(function, axes, short, size))
        size = next(usable, None) if len(axes[short]) < _MOST_SIZES else None
        if size is None:
            return None
        axes[short].append(size)
    probes = (tuple(next(sizes, axis[0]) for sizes, axis in zip(further, axes)) for _ in range(_PROBES))
    return found if all(function(point) in (None, found.at(point)) for point in probes) else None


def step_of(axis: Sequence[Fraction]) -> Fraction:
    """The largest number that all the sizes are multiples of."""
    return Fraction(math.gcd(*(size.numerator for size in axis)), math.lcm(*(size.denominator for size in axis)))


def _further_sizes(axis: Sequence[Fraction]) -> Iterator[Fraction]:
    """Multiples of the axis's step, since a model may take no others: between its sizes, and then outside them."""
    step, last = step_of(axis), axis[-1]
    gaps = sorted(itertools.pairwise(axis), key=lambda gap: gap[0] - gap[1])
    inside = (low + (high - low) // step // 2 * step for low, high in gaps)
    below = (size for n in range(1, 3) if (size := axis[0] - n * step) > 0)
    above = (last + n * step for n in range(1, _MOST_SIZES))
    halves = (middle for low, high in gaps if (middle := (low + high) / 2).denominator == 1)
    sizes = dict.fromkeys(itertools.chain(inside, [2 * last], above, below, halves))
    return iter([size for size in sizes if size not in axis][:_MOST_TRIES])


def _can_evaluate(function: Function, axes: Sequence[Sequence[Fraction]], at: int, size: Fraction) -> bool:
    return all(function(point) is not None for point in itertools.product(*axes[:at], [size], *axes[at + 1 :]))


def _interpolate(function: Function, axes: Sequence[Sequence[Fraction]]) -> Polynomial:
    """Divided differences along each axis in turn."""
    indices = list(itertools.product(*(range(len(axis)) for axis in axes)))
    table = {index: Fraction(function(point) or 0) for index, point in zip(indices, itertools.product(*axes))}
    for at, axis in enumerate(axes):
        for order in range(1, len(axis)):
            for index in reversed(indices):
                if (i := index[at]) >= order:
                    previous = table[(*index[:at], i - 1, *index[at + 1 :])]
                    table[index] = (table[index] - previous) / (axis[i] - axis[i - order])
    return Polynomial([list(axis) for axis in axes], {index: factor for index, factor in table.items() if factor})
