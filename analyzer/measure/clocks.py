"""Devices that can be timed, and a clock for each."""

from __future__ import annotations

import platform
import time
from collections.abc import Collection
from itertools import pairwise
from typing import Any, Protocol

import torch

from analyzer.errors import AnalysisError


class Clock(Protocol):
    def start(self) -> None:
        """Forget earlier marks, and wait for work that is under way."""

    def mark(self) -> None:
        """Note the moment at which all work asked for so far is done, without waiting for it."""

    def intervals(self) -> list[float]:
        """Milliseconds from each mark to the next."""


class CpuClock:
    def start(self) -> None:
        self._marks: list[int] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter_ns())

    def intervals(self) -> list[float]:
        return [(stop - start) / 1e6 for start, stop in pairwise(self._marks)]


class CudaClock:
    """Waiting at each mark would drain the queue and add a launch to every layer, so events are read afterwards."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[Any] = []  # kept from pass to pass, as CUDA creates one when it is first recorded

    def start(self) -> None:
        self._used = 0
        self._stream = torch.cuda.current_stream(self._device)  # events keep their order only within one stream
        torch.cuda.synchronize(self._device)

    def mark(self) -> None:
        if self._used == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._used].record(self._stream)
        self._used += 1

    def intervals(self) -> list[float]:
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(stop) for start, stop in pairwise(self._events[: self._used])]


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else CpuClock()


def find_device(name: Any) -> torch.device:
    """The device that the user means, with its index, if it is there and can be timed."""
    try:
        device = torch.device(name.strip().lower() if isinstance(name, str) else name)
    except (RuntimeError, TypeError):
        if not isinstance(name, int) or isinstance(name, bool) or name < 0:
            raise AnalysisError(f"{name!r} is not a device; use 'cpu', 'cuda' or 'cuda:N'") from None
        device = torch.device("cuda", name)  # torch refuses a bare index where there is no accelerator
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise AnalysisError(f"time can be measured on 'cpu' and 'cuda', not on {str(device)!r}")
    if not torch.cuda.is_available():
        why = "no GPU is visible" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        raise AnalysisError(f"device {str(device)!r} is not available: {why}. Use 'cpu'")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise AnalysisError(f"device {str(device)!r} is not available: the last GPU is 'cuda:{count - 1}'")
    return torch.device("cuda", index)


def device_among(devices: Collection[torch.device]) -> torch.device:
    """Where a model runs whose tensors are on these devices. One on a GPU may well keep some on the CPU."""
    others = sorted(str(device) for device in devices if device.type != "cpu")
    if len(others) > 1:
        raise AnalysisError(f"the model is spread over {' and '.join(others)}; pass device= to time it on one of them")
    return find_device(others[0] if others else "cpu")


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine() or 'CPU'}, {threads} thread{'s' * (threads != 1)}"
