"""The largest size of a run that still fits: a batch, or a number of tokens."""

from __future__ import annotations

from collections.abc import Callable

from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate
from analyzer.remedies import without_remedies
from analyzer.trace.torch_internals.clues import BATCH_OF_ONE

LARGEST_BATCH = 2**24
_GROWTH = 8  # of the size, while nothing better is known


def largest_batch(run: Callable[[int], Estimate]) -> int:
    """The largest batch that fits, or 0. ``run(batch)`` gives the estimate for a batch.

    >>> import torch
    >>> from analyzer import estimate
    >>> layer = torch.nn.Linear(4096, 4096, device="meta")
    >>> batch = largest_batch(lambda n: estimate(layer, torch.empty(n, 4096, 4096, device="meta"), gpu="t4"))
    >>> 100 < batch < 15 * 2**30 / (2 * 4 * 4096**2)
    True

    The batch that it gives fits, and the next one does not. ``run`` may vary any other size in its place, such as the
    length of a prompt.
    """
    if (batch := largest_size(run, LARGEST_BATCH)) == LARGEST_BATCH:
        raise AnalysisError(f"a batch of {batch:,} still fits; does run(batch) make its inputs for that batch?")
    return batch


def largest_size(run: Callable[[int], Estimate], most: int, tolerance: float = 0) -> int:
    """Up to ``most``. With a ``tolerance``, a size that is larger by that share does not fit."""
    fits, misses = 0, None  # the largest size known to fit, and the smallest known not to
    tried: list[tuple[int, int]] = []  # (size, bytes to spare)
    size = 1
    while True:
        try:
            with without_remedies():
                found = run(size)
        except AnalysisError as error:
            if size > 1 or not BATCH_OF_ONE.search(str(error)):  # a batch norm cannot train on one sample
                raise
            fits, size = 1, 2
            continue
        if not isinstance(found, Estimate):
            raise AnalysisError(f"run(batch) must return an Estimate, but it returned a {type(found).__name__}")
        if not found.fits and not tried:
            return 0
        fits, misses = (size, misses) if found.fits else (fits, size)
        if fits == most or (misses is not None and misses - fits <= max(1, tolerance * fits)):
            return fits
        tried.append((size, found.gpu.memory - found.gpu.context - found.memory.peak))
        size = min(_next_size(tried, fits, misses), most)


def _next_size(tried: list[tuple[int, int]], fits: int, misses: int | None) -> int:
    """Memory is nearly a straight line in the size, so a line through two estimates says where to look next."""
    if misses is not None:
        # The first miss is usually just too large, by the allocator's cache. So look a little below it, and then halve.
        is_first_miss = all(size <= fits for size, _ in tried[:-1])
        return max((fits + misses) // 2, misses * 7 // 8 if is_first_miss else 0)
    (earlier, room_then), (last, room) = tried[0], tried[-1]
    if room >= room_then:  # there is no line yet
        return _GROWTH * fits
    full_at = last + room * (last - earlier) // (room_then - room)  # where the allocated bytes would fill the GPU
    return min(max(full_at, fits + 1), _GROWTH**2 * fits)
