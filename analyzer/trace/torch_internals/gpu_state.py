"""What torch remembers of the default device, of a GPU's context, and of an autocast block."""

from __future__ import annotations

from operator import methodcaller
from typing import Any

import torch
from torch.utils import _device


def default_device_for(func: Any) -> torch.device | None:
    """The device that ``torch.set_default_device`` would give this function's result, after all other modes."""
    device = _device.CURRENT_DEVICE
    return device if device is not None and func in _device._device_constructors() else None


def has_context(device: torch.device) -> bool:
    """Whether this process has a CUDA context on that GPU, which takes memory there."""
    return bool(torch._C._cuda_hasPrimaryContext(device.index))


def is_enabled(autocast: Any) -> bool:
    """False too where the user asked for CUDA's autocast, and torch turned it off for want of a GPU."""
    return bool(autocast._enabled)


def open_autocast_blocks() -> int:
    """How many blocks this thread is inside, enabled or not.

    Torch tells only as it changes the count. No Python runs between the two changes, so Ctrl-C cannot part them.
    """
    _, count = map(methodcaller("__call__"), (torch.autocast_increment_nesting, torch.autocast_decrement_nesting))
    return count


def set_open_autocast_blocks(count: int) -> None:
    """Torch drops its casts of weights as the last block ends. With a count that is off, it would use stale ones."""
    while (now := open_autocast_blocks()) != count:
        (torch.autocast_decrement_nesting if now > count else torch.autocast_increment_nesting)()
    if not count:
        torch.clear_autocast_cache()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()
