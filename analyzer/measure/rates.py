"""The rates that a GPU sustains once its clocks have settled, and the host's time for an operator."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from analyzer.measure.clocks import Clock

SIDE = 8192
_LEAST_SIDE = 1024
_SUSTAINED_MS, _ROUND_MS = 2500.0, 100.0
_LEAST_ROUNDS, _MOST_CALLS = 4, 500  # of one round
_LONGEST_KERNEL_MS = 400.0  # a GPU that also drives a display stops a kernel after two seconds
_BUFFER_BYTES = 1 << 30
_LAUNCHES, _LAUNCH_ROUNDS = 500, 60  # a round fits in the driver's queue, so that the host never waits for the GPU


class Rate(NamedTuple):
    per_second: float
    spread: float  # the slowest round's time over the fastest's
    size: int  # the side of the matrices, or the bytes of each buffer


def product_rate(clock: Clock, device: torch.device, dtype: torch.dtype, room: int) -> Rate:
    """FLOP/s of a square product, as large as ``room`` bytes and the GPU's speed allow."""
    side = _LEAST_SIDE
    while side < SIDE and 3 * (2 * side) ** 2 * dtype.itemsize <= room:
        if 8 * _one_call_ms(clock, _product(device, dtype, side)) > _LONGEST_KERNEL_MS:
            break
        side *= 2
    ms, spread = sustained_ms(clock, _product(device, dtype, side))
    return Rate(2 * side**3 / ms * 1e3, spread, side)


def memory_rate(clock: Clock, device: torch.device, room: int) -> Rate:
    """Bytes/s that an element-wise kernel reads and writes."""
    source = _random(device, torch.float32, max(min(_BUFFER_BYTES, room // 2) >> 20, 1) << 18)  # whole mebibytes
    ms, spread = sustained_ms(clock, partial(torch.neg, source, out=torch.empty_like(source)))
    return Rate(2 * source.nbytes / ms * 1e3, spread, source.nbytes)


def launch_microseconds(host_clock: Clock, device: torch.device, wait: Callable[[], object]) -> float:
    """``wait`` returns once the device has done all its work."""
    a, b, rounds = torch.ones(8, device=device), torch.ones(8, device=device), []
    for _ in range(_LAUNCH_ROUNDS):
        wait()
        host_clock.start()
        host_clock.mark()
        for _ in range(_LAUNCHES):
            a + b
        host_clock.mark()
        rounds += host_clock.intervals()
    return statistics.median(rounds) / _LAUNCHES * 1e3


def sustained_ms(clock: Clock, work: Callable[[], object]) -> tuple[float, float]:
    """The time of one call, and the spread of the rounds.

    A GPU starts at its boost clock, and its power limit then slows it. So the first half of the run is left out.
    """
    once = _one_call_ms(clock, work)
    calls = min(math.ceil(_ROUND_MS / once), _MOST_CALLS)
    count = max(round(_SUSTAINED_MS / max(calls * once, _ROUND_MS)), _LEAST_ROUNDS)
    clock.start()
    clock.mark()
    for _ in range(count):
        for _ in range(calls):
            work()
        clock.mark()
    rounds = [_above_zero(ms) for ms in clock.intervals()[count // 2 :]]
    return statistics.median(rounds) / calls, max(rounds) / min(rounds)


def _one_call_ms(clock: Clock, work: Callable[[], object]) -> float:
    work()  # it loads the kernel
    clock.start()
    clock.mark()
    for _ in range(2):
        work()
        clock.mark()
    return _above_zero(min(clock.intervals()))


def _above_zero(ms: float) -> float:
    return max(ms, 1e-6)


def _product(device: torch.device, dtype: torch.dtype, side: int) -> Callable[[], object]:
    left, right = _random(device, dtype, 2, side, side)
    return partial(torch.mm, left, right.T, out=torch.empty_like(left))  # transposed, as a linear layer's weight is


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """On constant values a GPU draws less power, and clocks higher than on a model's."""
    return torch.empty(shape, dtype=dtype, device=device).normal_(generator=torch.Generator(device).manual_seed(0))
