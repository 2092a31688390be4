"""torch's caching allocator for CUDA, with its default settings.

The allocator takes *segments* from the driver and cuts them into *blocks*. A block that is freed merges with its free
neighbours and waits for another request. A segment goes back only when the driver has no room for a new one. Each
stream has segments of its own, and cannot use the free blocks of another.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable

_MIB = 2**20
_UNIT = 512  # every block is a multiple of this
_LARGEST_SMALL = _MIB  # requests up to this size have a pool of their own
_SMALL_SEGMENT = 2 * _MIB
_SHARES_BELOW = 10 * _MIB  # a large request below this gets a segment that others can share
_SHARED_SEGMENT = 20 * _MIB
_SEGMENT_UNIT = 2 * _MIB


class _Pool:
    """The free blocks for small requests, or for large ones."""

    __slots__ = ("by_size", "largest_unsplit", "segments", "sizes", "starts")

    def __init__(self, largest_unsplit: int) -> None:
        self.largest_unsplit = largest_unsplit  # a remainder up to this size stays with the block that is given out
        self.by_size: list[tuple[int, int]] = []  # (size, start), sorted, so that the first that fits is the best fit
        self.sizes: dict[int, int] = {}  # by start
        self.starts: dict[int, int] = {}  # by end
        self.segments: dict[int, int] = {}  # the sizes of all the pool's segments, by start

    def release_unused(self) -> int:
        """Drop the segments that are one free block, and return their bytes."""
        unused = [(size, start) for size, start in self.by_size if self.segments.get(start) == size]
        for size, start in unused:
            del self.by_size[bisect_left(self.by_size, (size, start))]
            del self.sizes[start], self.starts[start + size], self.segments[start]
        return sum(size for size, _ in unused)


class Allocator:
    """One GPU's allocator.

    >>> allocator = Allocator(capacity=2**30)
    >>> allocator.run([("a", 1000), ("b", 3 * 2**20), ("a", 0)])
    [1024, 3145728, -1024]
    >>> allocator.reserved // 2**20
    22

    Where torch would run out of memory, this goes over ``capacity`` and carries on. ``most_reserved`` then tells by how
    much the run misses.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reserved = 0  # torch.cuda.memory_reserved()
        self.most_reserved = 0  # torch.cuda.max_memory_reserved()
        self.segments_taken = 0
        self._pools: dict[str, tuple[_Pool, _Pool]] = defaultdict(lambda: (_Pool(0), _Pool(_LARGEST_SMALL)))
        # By scope and name: the size, the start and the pool of each block.
        self._in_use: dict[int, dict[Hashable, tuple[int, int, _Pool]]] = defaultdict(dict)
        self._next_start = 0

    def run(self, requests: Iterable[tuple[Hashable, int]], *, stream: str = "", scope: int = 0) -> list[int]:
        """Serve each (name, bytes), where 0 bytes frees the block of that name. Each ``scope`` has its own names.

        The result is what each request adds to ``torch.cuda.memory_allocated()``. An estimate serves some hundred
        thousand requests, so the work on a pool is written out here; method calls would double the time.
        """
        in_use, (small, large) = self._in_use[scope], self._pools[stream]
        changes = []
        for name, nbytes in requests:
            if nbytes:
                size = (nbytes + _UNIT - 1) & -_UNIT
                pool = small if size <= _LARGEST_SMALL else large
                by_size = pool.by_size
                best = bisect_left(by_size, (size,))
                if best < len(by_size):
                    found, start = by_size.pop(best)
                    del pool.sizes[start], pool.starts[start + found]
                else:
                    found, start = self._take_segment(size, pool)
                if found - size > pool.largest_unsplit:
                    rest, rest_start = found - size, start + size
                    insort(by_size, (rest, rest_start))
                    pool.sizes[rest_start], pool.starts[start + found] = rest, rest_start
                else:
                    size = found
                in_use[name] = size, start, pool
                changes.append(size)
            else:
                size, start, pool = in_use.pop(name)
                changes.append(-size)
                by_size, sizes, starts, end = pool.by_size, pool.sizes, pool.starts, start + size
                if end in sizes:  # the block after it is free
                    after = sizes.pop(end)
                    del by_size[bisect_left(by_size, (after, end))]
                    end += after
                if start in starts:  # the block before it is free
                    start = starts.pop(start)
                    del by_size[bisect_left(by_size, (sizes[start], start))]
                sizes[start], starts[end] = end - start, start
                insort(by_size, (end - start, start))
        return changes

    def _take_segment(self, request: int, pool: _Pool) -> tuple[int, int]:
        size = _segment_size(request)
        if self.reserved + size > self.capacity:
            self.reserved -= sum(each.release_unused() for pools in self._pools.values() for each in pools)
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        self.segments_taken += 1
        # Of two free blocks of one size, torch takes the one in the older segment. The gap keeps segments from merging.
        start, self._next_start = self._next_start, self._next_start + size + _UNIT
        pool.segments[start] = size
        return size, start


def block_size(nbytes: int) -> int:
    """The least that a request adds to the allocated bytes."""
    return (nbytes + _UNIT - 1) & -_UNIT


def _segment_size(request: int) -> int:
    if request <= _LARGEST_SMALL:
        return _SMALL_SEGMENT
    return _SHARED_SEGMENT if request < _SHARES_BELOW else -(-request // _SEGMENT_UNIT) * _SEGMENT_UNIT
