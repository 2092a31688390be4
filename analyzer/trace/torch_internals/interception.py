"""Run Python in place of chosen operators, above autograd, where torch's own autocast runs.

Unlike a function mode, this also sees the calls that torch's C++ makes inside a composite operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C

# Torch sets this key aside for an outside library that defers initialisation, and has no kernels under it.
_KEY_NAME = "DeferredInit"
KEY: Any = _C._parse_dispatch_key(_KEY_NAME)


class Interception:
    """``kernel(func, proceed, args, kwargs)`` answers for the named overloads of aten, inside ``active()`` alone.

    ``proceed`` takes the operator's arguments, and does what torch would have done.
    """

    def __init__(self, names: Iterable[str], kernel: Callable[..., Any]) -> None:
        self._others = torch.library.Library("_", "IMPL", _KEY_NAME)
        self._others.fallback(torch.library.fallthrough_kernel)
        self._named = torch.library.Library("aten", "IMPL", _KEY_NAME)
        for name in names:
            if (func := overload_named(name)) is not None:
                self._named.impl(name, functools.partial(_intercept, kernel, func), with_keyset=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        with _C._IncludeDispatchKeyGuard(KEY):
            yield


def not_intercepted() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(KEY))


def _intercept(kernel: Callable[..., Any], func: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(func, functools.partial(func.redispatch, keys.remove(KEY)), args, kwargs)


def overload_named(name: str) -> Any:
    """For a name such as ``softmax.int``. None if this torch lacks it."""
    operator, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, operator, None), overload or "default", None)
