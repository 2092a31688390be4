"""Switch this thread's dispatch and function modes.

``TorchDispatchMode`` is not used: entering one sets process-wide flags, and its handler imports the compiler.
"""

from __future__ import annotations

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


class no_dispatch_modes:
    """Set the dispatch modes aside. Tensor subclasses still dispatch."""

    def __enter__(self) -> None:
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]

    def __exit__(self, *_: object) -> None:
        for mode in reversed(self._modes):
            torch._C._push_on_torch_dispatch_stack(mode)


class unrecorded(no_dispatch_modes):
    """Run operators as they are, out of sight of any mode, autocast or vmap."""

    def __enter__(self) -> None:
        super().__enter__()
        self._guards = [torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast()]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        super().__exit__()
