"""Switch this thread's dispatch and function modes.

``TorchDispatchMode`` is not used: entering one sets process-wide flags, and its handler imports the compiler.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class dispatch_mode:
    """Send operators to ``mode.__torch_dispatch__``."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self._mode)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def no_dispatch_modes() -> Iterator[None]:
    """Set the dispatch modes aside. Tensor subclasses still dispatch."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Run operators as they are, out of sight of any mode, autocast or vmap."""
    with (
        no_dispatch_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
    ):
        yield
