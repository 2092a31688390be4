"""Switch this thread's dispatch modes, function modes and dispatch keys.

``TorchDispatchMode`` is not used: entering one sets process-wide flags, and its handler imports the compiler.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import _C

no_function_modes = _C.DisableTorchFunction
no_python_dispatch = _C._DisableTorchDispatch
no_autocast = _C._DisableAutocast
below_autograd = _C._AutoDispatchBelowADInplaceOrView  # where composite operators reach a mode whole
is_below_autograd = partial(_C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality)
# Inside a dispatch mode torch ignores that a tensor is marked as conjugated or negated, and so computes wrong values.
_LAZY_FLAGS = (_C.DispatchKey.Conjugate, _C.DispatchKey.Negative)
_push, _pop, _depth = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack, _C._len_torch_dispatch_stack


class dispatch_mode:
    """Send operators to ``mode.__torch_dispatch__``."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        _push(self._mode)

    def __exit__(self, *_: object) -> None:
        if _depth():
            _pop(None)


class no_dispatch_modes:
    """Set the dispatch modes aside, and drop any that the block leaves active. Tensor subclasses still dispatch."""

    def __enter__(self) -> None:
        self._modes = [_pop(None) for _ in range(_depth())]

    def __exit__(self, *_: object) -> None:
        while _depth():
            _pop(None)
        for mode in reversed(self._modes):
            _push(mode)


class unrecorded(no_dispatch_modes):
    """Run operators as they are, out of sight of any mode, autocast or vmap."""

    def __enter__(self) -> None:
        super().__enter__()
        flags = (_C._SetExcludeDispatchKeyGuard(key, False) for key in _LAZY_FLAGS)
        self._guards = no_function_modes(), _C._DisableFuncTorch(), no_autocast(), *flags
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        super().__exit__()


@contextmanager
def function_modes_restored() -> Iterator[None]:
    """Drop the function modes that the block leaves active. ``torch.set_default_device`` leaves one."""
    default, depth = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), _C._len_torch_function_stack()
    try:
        yield
    finally:
        if getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) is not default:
            torch.set_default_device(default and default.device)
            if default is None:  # in torch 2.6, get_default_device fails on the None that was just stored
                del torch._GLOBAL_DEVICE_CONTEXT.device_context
        while _C._len_torch_function_stack() > depth:
            _C._pop_torch_function_stack()


def autocast_dtype_at_call(device_type: str) -> torch.dtype | None:
    """Inside a dispatch mode torch turns autocast off. This is its dtype where the operator was called, if any."""
    with _C._RestorePythonTLSSnapshot():
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@contextmanager
def autocast_as_at_call(keys: Any) -> Iterator[None]:
    """Inside a dispatch mode, put the autocast ``keys`` back as they were where the operator was called."""
    included = _C._dispatch_tls_local_include_set()
    excluded = _C._dispatch_tls_local_exclude_set() - keys
    for key in (_C.DispatchKey.PythonTLSSnapshot, *_LAZY_FLAGS):
        excluded -= _C.DispatchKeySet(key)
    with (
        _C._RestorePythonTLSSnapshot(),
        _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set() | excluded),
    ):
        yield


def hide_from_dynamo(function: Any) -> None:
    """Dynamo leaves the function's frames alone. Unlike ``torch.compiler.disable``, this does not import it."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    else:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
