"""The GPU whose kernels a pass on stand-ins chooses."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from analyzer.predict.gpu import Gpu


class AssumedGpu(NamedTuple):
    """By default an A100. Later GPUs choose the same kernels for nearly all calls."""

    name: str = "NVIDIA A100-SXM4-80GB"
    capability: tuple[int, int] = (8, 0)
    memory: int = 80 * 2**30
    sms: int = 108

    @classmethod
    def of(cls, gpu: Gpu) -> AssumedGpu:
        return cls(gpu.name, gpu.capability, gpu.memory, gpu.sms or cls().sms)

    @classmethod
    def like(cls, device: torch.device) -> AssumedGpu:
        """A GPU that is there."""
        found = torch.cuda.get_device_properties(device)
        return cls(found.name, (found.major, found.minor), found.total_memory, found.multi_processor_count)


class _Assumption(threading.local):
    gpu = AssumedGpu()


_assumption = _Assumption()


def assumed_gpu() -> AssumedGpu:
    return _assumption.gpu


@contextmanager
def assuming(gpu: AssumedGpu) -> Iterator[None]:
    outer, _assumption.gpu = _assumption.gpu, gpu
    try:
        yield
    finally:
        _assumption.gpu = outer
