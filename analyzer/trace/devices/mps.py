"""Apple's GPUs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from analyzer.trace.devices.base import Device


class Mps(Device):
    def save_random_state(self) -> Callable[[], object]:
        if not torch.backends.mps.is_available():
            return super().save_random_state()
        return functools.partial(torch.mps.set_rng_state, torch.mps.get_rng_state())
