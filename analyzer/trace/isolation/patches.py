"""Replace attributes of torch, or of another library, for the threads that are inside a block."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import GetSetDescriptorType
from typing import Any

from analyzer.trace.isolation.process import SharedByThreads

# An owner; the name of a function, method, property or class of it; and what to call in its place, with the block's
# context, the original and the arguments.
Patch = tuple[Any, str, Callable[..., Any]]
_INHERITED = object()


class _Lifted(threading.local):
    depth = 0


_lifted = _Lifted()


class PatchSet:
    """The attributes are replaced while any thread needs that. Other threads are handed on to the originals."""

    def __init__(self, list_patches: Callable[[], Iterable[Patch]]) -> None:
        self._list_patches = list_patches
        self._thread = threading.local()
        self._installed = SharedByThreads(self._install)

    @contextmanager
    def applied(self, context: Any) -> Iterator[None]:
        outer, self._thread.context = getattr(self._thread, "context", None), context
        try:
            with self._installed:
                yield
        finally:
            self._thread.context = outer

    @staticmethod
    @contextmanager
    def all_lifted() -> Iterator[None]:
        """This thread gets the originals of every set."""
        _lifted.depth += 1
        try:
            yield
        finally:
            _lifted.depth -= 1

    @contextmanager
    def _install(self) -> Iterator[None]:
        patches = [patch for patch in self._list_patches() if hasattr(patch[0], patch[1])]
        before = [vars(owner).get(name, _INHERITED) for owner, name, _ in patches]
        for owner, name, replacement in patches:
            patched = self._patched(getattr(owner, name), replacement)
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            setattr(owner, name, staticmethod(patched) if is_static else patched)
        try:
            yield
        finally:
            for (owner, name, _), original in zip(patches, before):
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)

    def _patched(self, original: Any, replacement: Callable[..., Any]) -> Any:
        """Code that imports the name meanwhile keeps this function, which is the original again after the block."""

        if isinstance(original, GetSetDescriptorType):  # a property that is compiled
            return property(self._patched(original.__get__, replacement))
        if isinstance(original, property):
            return original.getter(self._patched(original.fget, replacement))

        def patched(*args: Any, **kwargs: Any) -> Any:
            context = None if _lifted.depth else getattr(self._thread, "context", None)
            return original(*args, **kwargs) if context is None else replacement(context, original, *args, **kwargs)

        return _class_calling(patched, original) if isinstance(original, type) else functools.wraps(original)(patched)


def _class_calling(make: Callable[..., Any], original: type) -> type:
    """A class that passes for ``original``, whose own constructor is compiled and cannot be replaced."""

    class Forwarding(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Forwarding(original.__name__, (), {"__module__": original.__module__})
