"""Which steps of decoding are traced. A step is named by its *length*: the tokens in the text when it begins."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Settings that may name a length at which decoding changes, or a period with which it does.
_LENGTH_NAME = re.compile(r"window|chunk|position|length|block|ratio|rate|stride|interval|period|index_topk|_len$")
_AT_EACH_END = 3  # the first step and the last often differ, and a line takes two more
_AROUND = 2  # steps on each side of a length that matters
_PIECES = 8  # that a gap is cut into when it proves unsound
_PIECES_FOR_TIME = 4  # time is no straight line, since it follows the slower of the host and the GPU


class Schedule:
    """It lasts over the passes of one analysis, and only ever gains steps. Loops are numbered as they begin."""

    def __init__(self, *, for_time: bool) -> None:
        self._pieces = _PIECES_FOR_TIME if for_time else 1
        self._added: dict[int, set[int]] = defaultdict(set)

    def stops(self, loop: int, steps: range, lengths: set[int]) -> Stops:
        """``lengths`` are those that the model's settings name."""
        probes = dict(_probes(steps, lengths))
        chosen = {*steps[:_AT_EACH_END], *steps[-_AT_EACH_END:], *_cuts(steps, self._pieces), *self._added[loop]}
        return Stops(sorted(chosen.union(*map(around, (*lengths, *probes)))), probes)

    def look_inside(self, loop: int, gap: range) -> None:
        self._added[loop].update(gap[:_AROUND], gap[-_AROUND:], _cuts(gap, _PIECES))

    def trace_every(self, period: int, loop: int, steps: range) -> None:
        for multiple in range(steps.start // period * period, steps.stop + period, period):
            self._added[loop].update(around(multiple))


class Stops:
    """The steps of one loop that must be traced.

    Work that comes back with a period, as when a model compresses every 128 tokens, could hide inside a gap. So
    ``probes`` has a multiple of each period that is likely, with the period to go by if the work is there.
    """

    def __init__(self, lengths: list[int], probes: dict[int, int]) -> None:
        self._lengths, self.probes = lengths, probes

    def count_in(self, steps: range) -> int:
        return bisect_left(self._lengths, steps.stop) - bisect_left(self._lengths, steps.start)

    def gap_from(self, length: int) -> range:
        """The steps to leave out from here on. Their number is even, so that each end can stand for half."""
        following = bisect_left(self._lengths, length)
        count = self._lengths[following] - length if following < len(self._lengths) else 0
        return range(length, length + count - count % 2)


def around(length: int) -> range:
    return range(length - _AROUND, length + _AROUND + 1)


def lengths_named_in(settings: Mapping[Any, Any], name: str = "") -> Iterator[int]:
    """In a config as a dict, at any depth."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from lengths_named_in(value, f"{name} {key}")
        elif _LENGTH_NAME.search(f"{name} {key}"):
            values = value if isinstance(value, (list, tuple)) else [value]
            yield from (item for item in values if type(item) is int and item > 1)


def _cuts(steps: range, pieces: int) -> Iterable[int]:
    return (steps[len(steps) * piece // pieces] for piece in range(1, pieces) if steps)


def _probes(steps: range, lengths: set[int]) -> Iterator[tuple[int, int]]:
    """The roundest length tries all powers of two at once, and a period that divides it needs no other."""
    inner = steps[_AT_EACH_END + _AROUND : -_AT_EACH_END - _AROUND]

    def multiple_of(period: int) -> int | None:
        multiples = range(-(-inner.start // period) * period, inner.stop, period)
        return next((at for at in multiples if all(abs(at - edge) > 2 * _AROUND for edge in lengths)), None)

    roundest = next(filter(None, (multiple_of(2**power) for power in range(inner.stop.bit_length(), 0, -1))), None)
    if roundest is not None:
        yield roundest, 1
        for period in sorted(lengths, reverse=True):
            if roundest % period and (multiple := multiple_of(period)):
                yield multiple, period
