"""NVIDIA's GPUs, and AMD's, which torch gives the same name."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from analyzer.trace.devices.base import Device


class Cuda(Device):
    def kernel_settings(self) -> bool:
        return bool(torch.backends.cudnn.enabled)

    def recurrent_dtype_under_autocast(self, given: torch.dtype) -> torch.dtype | None:
        """cuDNN's kernel runs in float16, also where autocast asks for bfloat16."""
        return torch.float16 if self.kernel_settings() and given != torch.float64 else None

    def save_random_state(self) -> Callable[[], object]:
        if torch.cuda.is_initialized():
            return functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        # Reading the state would start CUDA. Until it starts, it keeps the last seed that torch was given.
        seed = torch.initial_seed()

        def seed_again() -> None:
            if torch.cuda.is_initialized() or torch.initial_seed() != seed:
                torch.cuda.manual_seed_all(seed)

        return seed_again
