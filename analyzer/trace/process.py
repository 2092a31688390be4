"""State of the process that a forward pass may touch or depend on: random generators, the compiler, warnings."""

from __future__ import annotations

import gc
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class RandomState:
    """Puts the global generators of torch, Python and NumPy back on exit.

    Clear ``drew`` to say that torch's were not used: a change is then another thread's, and is left alone.
    """

    def __enter__(self) -> RandomState:
        self.drew = True
        self._seed = torch.initial_seed()
        self._generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            self._generators += torch.cuda.default_generators
        self._states = [generator.get_state() for generator in self._generators]
        self._python = random.getstate()
        self._numpy: Any = sys.modules.get("numpy.random")
        self._numpy_state = self._numpy.get_state() if self._numpy else None
        return self

    def __exit__(self, *_: object) -> None:
        if self.drew or threading.active_count() == 1 or torch.initial_seed() != self._seed:
            for generator, state in zip(self._generators, self._states):
                generator.set_state(state)
        random.setstate(self._python)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)


class _EagerHere:
    """Dynamo's stance is one per process. This one reads "force_eager" in tracing threads, and as before in others."""

    threads: list[int] = []
    lock = threading.Lock()

    def __init__(self, before: Any) -> None:
        self.before = before

    def __getattr__(self, name: str) -> Any:
        if name == "stance" and threading.get_ident() in self.threads:
            return "force_eager"
        return getattr(self.before, name)


def compiler() -> Any:
    """Dynamo's entry module, if something has loaded it."""
    return sys.modules.get("torch._dynamo.eval_frame")


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled functions as plain Python in this thread, leaving dynamo's caches as they are."""
    dynamo = compiler()
    if not hasattr(dynamo, "_stance"):
        yield
        return
    with _EagerHere.lock:
        _EagerHere.threads.append(threading.get_ident())
        if not isinstance(dynamo._stance, _EagerHere):
            dynamo._stance = _EagerHere(dynamo._stance)
    try:
        yield
    finally:
        with _EagerHere.lock:
            _EagerHere.threads.remove(threading.get_ident())
            if not _EagerHere.threads and isinstance(dynamo._stance, _EagerHere):
                dynamo._stance = dynamo._stance.before


@contextmanager
def torch_caches() -> Iterator[None]:
    """Take the sandbox's tensors out of the two global caches where torch may put them."""
    parametrize = torch.nn.utils.parametrize
    cached = set(parametrize._cache)
    try:
        yield
    finally:
        for key in set(parametrize._cache) - cached:
            parametrize._cache.pop(key, None)
        nested = sys.modules.get("torch.nested._internal.nested_tensor")
        dummy = getattr(nested, "_dummy_instance", None)
        if dummy is not None and not dummy._values.is_meta:
            nested._dummy_instance = None  # type: ignore[union-attr]


class no_collection:
    """Hold off the cycle collector, whose passes over a process full of libraries outlast a run on stand-ins.

    Such a run makes many small objects, but no cycles of its own and nothing large.
    """

    _lock = threading.Lock()
    _depth = 0
    _was_on = False

    def __enter__(self) -> None:
        with self._lock:
            if not no_collection._depth:
                no_collection._was_on = gc.isenabled()
                gc.disable()
            no_collection._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            no_collection._depth -= 1
            if not no_collection._depth and self._was_on:
                gc.enable()


class _WarningRouter:
    """``catch_warnings`` is process-wide, and two threads that overlap in it leave it changed. This enters it once."""

    lock = threading.Lock()
    lists: dict[int, list] = {}  # by thread
    entered: Any = None

    @classmethod
    def install(cls) -> None:
        cls.entered = warnings.catch_warnings()
        cls.entered.__enter__()
        warnings.filterwarnings("always", message=".*trace")  # the jit tracer's, which a filter may make errors
        before = warnings.showwarning

        def show(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
            caught = cls.lists.get(threading.get_ident())
            if caught is None:
                before(message, category, *rest, **more)
            else:
                caught.append((category, str(message)))

        warnings.showwarning = show


@contextmanager
def collected_warnings() -> Iterator[list[tuple[type[Warning], str]]]:
    """Collect this thread's warnings rather than show them."""
    router, thread = _WarningRouter, threading.get_ident()
    with router.lock:
        if not router.lists:
            router.install()
        outer = router.lists.get(thread)
        caught = router.lists[thread] = []
    try:
        yield caught
    finally:
        with router.lock:
            del router.lists[thread]
            if outer is not None:
                router.lists[thread] = outer
            if not router.lists:
                router.entered.__exit__(None, None, None)
