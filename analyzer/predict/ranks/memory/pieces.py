"""Stretches of requests for the allocator, from which a rank's loop is put together."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from analyzer.predict.allocator import block_size
from analyzer.predict.traced_pass import START, Place

GATHERED, COMMUNICATION = "gathered weights", "communication buffers"  # two of records.HOLDERS


class Request(NamedTuple):
    """A block is taken (``nbytes`` > 0) or freed (< 0)."""

    name: Hashable
    nbytes: int
    holder: str
    place: Place = START

    def undone(self) -> Request:
        return Request(self.name, -self.nbytes, self.holder)


def undone(requests: Iterable[Request]) -> list[Request]:
    return [request.undone() for request in requests]


class Piece:
    """Requests in one stream. Many loops share a piece, so what it does to the allocated bytes is worked out once."""

    def __init__(self, requests: Iterable[Request], stream: str = "") -> None:
        self.requests, self.stream = [request for request in requests if request.nbytes], stream

    @cached_property
    def changes(self) -> list[int]:
        return [block_size(nbytes) if nbytes > 0 else -block_size(-nbytes) for _, nbytes, _, _ in self.requests]

    @cached_property
    def net(self) -> int:
        return sum(self.changes)

    @cached_property
    def rise(self) -> int:
        """Its highest level, above that at its start."""
        return max(accumulate(self.changes, initial=0))

    @cached_property
    def for_allocator(self) -> list[tuple[Hashable, int]]:
        return [(name, nbytes if nbytes > 0 else 0) for name, nbytes, _, _ in self.requests]


# A piece, and the micro-batch whose blocks it names. What outlives a micro-batch is named among those of the first.
Turn = tuple[Piece, int]
