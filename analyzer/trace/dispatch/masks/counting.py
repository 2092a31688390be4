"""The share of a mask's elements that are set, exactly, at a cost that goes with the length of its edges.

A mask that depends only on the distance from query to key is read once for each diagonal. Any other is cut into tiles.
A tile whose bounds agree is counted whole, and the others are cut again.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from analyzer.trace.dispatch.masks.terms import TOO_LARGE, Term, Unknowable
from analyzer.trace.tensors import CPU

_AT_ONCE = 1 << 20  # elements that are evaluated together
_MOST_ELEMENTS = 1 << 28  # that are evaluated one by one, which takes about a second
_MOST_TILES = 1 << 17  # that are cut again
_CUTS, _SMALLEST_SIDE = 4, 16
_REMEMBERED = 4


class Counter:
    """It remembers the last few, since every layer may build the same mask anew."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Term, tuple[int, ...], int | None]] = deque(maxlen=_REMEMBERED)

    def share(self, term: Term, shape: Sequence[int]) -> Fraction:
        sizes = tuple(size if varies else 1 for size, varies in zip(shape, term.varies))
        elements = math.prod(sizes)
        if term.largest_table or 1 in sizes[-2:] or elements <= _AT_ONCE // 8:
            return Fraction(_count_by_rows(term, sizes), elements)
        found = next((known for known in self._recent if known[1] == sizes and known[0].equals(term)), None)
        if found is None:
            edge = elements // min(sizes[-2:])
            count = _count_by_diagonals if edge <= 16 * _AT_ONCE and term.drift() == 0 else _count_by_tiles
            self._recent.append(found := (term, sizes, count(term, sizes)))
        if found[2] is None:
            raise Unknowable(TOO_LARGE)
        return Fraction(found[2], elements)


def _count_by_rows(term: Term, sizes: tuple[int, ...]) -> int:
    elements = math.prod(sizes)
    if elements > max(_MOST_ELEMENTS, term.largest_table):
        raise Unknowable(TOO_LARGE)
    step = max(1, _AT_ONCE * sizes[-2] // elements)
    return sum(int(torch.count_nonzero(term.in_rows(slice(at, at + step)))) for at in range(0, sizes[-2], step))


def _count_by_diagonals(term: Term, sizes: tuple[int, ...]) -> int:
    """Each diagonal starts in the first row, or below it in the first column."""
    queries, keys = sizes[-2:]
    top = term.in_rows(slice(1)).expand(*sizes[:-2], 1, keys).reshape(-1, keys)
    left = term.in_rows(slice(1, None), slice(1)).expand(*sizes[:-2], queries - 1, 1).reshape(-1, queries - 1)
    count = 0
    for starts, longest in ((top, queries), (left, keys)):
        room = starts.shape[1] - starts.nonzero()[:, 1]  # from each start that is set to the end of its edge
        count += int(room.clamp_(max=longest).sum())
    return count


def _planes(sizes: tuple[int, ...]) -> Tensor:
    """The first element of each plane of queries and keys, as [dimensions, planes]."""
    return torch.ones(*sizes[:-2], 1, 1, dtype=torch.bool, device=CPU).nonzero().T


def _count_by_tiles(term: Term, sizes: tuple[int, ...]) -> int | None:
    side, count = _SMALLEST_SIDE, 0
    while side < max(sizes[-2:]):
        side *= _CUTS
    # The first element of each tile that is not settled yet, as a tensor [tiles, 1, 1] for each dimension.
    starts = _planes(sizes)[..., None, None].unbind()
    while side > _SMALLEST_SIDE and 0 < len(starts[0]) <= _MOST_TILES:
        side //= _CUTS
        first, last, areas = _cut(starts, _CUTS, side, sizes)
        always, ever, _ = term.within(first, last)
        count += int((areas * always).sum())
        tile, row, column = ((areas > 0) & ever & ~always).nonzero().unbind(1)
        origins = (*(index[tile, 0, 0] for index in first[:-2]), first[-2][tile, row, 0], first[-1][tile, 0, column])
        starts = tuple(index[:, None, None] for index in origins)
    if len(starts[0]) * side**2 > _MOST_ELEMENTS:
        return None
    step = max(1, _AT_ONCE // side**2)
    for at in range(0, len(starts[0]), step):
        *outer, top, left = (index[at : at + step] for index in starts)
        offsets = torch.arange(side, device=CPU)
        rows, columns = top + offsets[:, None], left + offsets
        values = term.at((*outer, rows.clamp(max=sizes[-2] - 1), columns.clamp(max=sizes[-1] - 1)))
        count += int(torch.count_nonzero(values & (rows < sizes[-2]) & (columns < sizes[-1])))
    return count


def _cut(starts: Sequence[Tensor], cuts: int, side: int, sizes: Sequence[int]) -> tuple[list, list, Tensor]:
    """The first and last element of each new tile, and its area. One that lies beyond the mask's edge has none."""
    offsets = torch.arange(cuts, device=CPU) * side
    first, last, lengths = list(starts[:-2]), list(starts[:-2]), []
    for start, size in ((starts[-2] + offsets[:, None], sizes[-2]), (starts[-1] + offsets, sizes[-1])):
        first.append(start.clamp(max=size - 1))
        last.append((start + side - 1).clamp(max=size - 1))
        lengths.append((size - start).clamp(0, side))
    return first, last, lengths[0] * lengths[1]
