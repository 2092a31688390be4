"""State of the process that a forward pass may change or depend on: settings, generators, the compiler, warnings."""

from __future__ import annotations

import functools
import gc
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any

import torch

from analyzer.trace.devices import DEVICES
from analyzer.trace.torch_internals.gpu_state import open_autocast_blocks, set_open_autocast_blocks
from analyzer.trace.torch_internals.modes import function_modes_restored, no_dispatch_modes
from analyzer.trace.torch_internals.objects import caches_restored, compiler_stance

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # how to read it, and how to write it


@contextmanager
def process_restored(used_rng: Callable[[], bool]) -> Iterator[None]:
    """Run a block without the caller's dispatch modes and inference mode, and undo what it changes."""
    with (
        torch.inference_mode(False),  # on exit it puts back the gradient mode, and whether autocast is on
        no_dispatch_modes(),
        function_modes_restored(),
        _restored(_THREAD_SETTINGS),
        _process_settings,
        _random_state(used_rng),
        caches_restored(),
    ):
        yield


@contextmanager
def settings_undone() -> Iterator[None]:
    """Undo what a block does to torch's settings. An analysis inside the block still undoes its own changes."""
    with torch.inference_mode(False), function_modes_restored(), _restored([*_THREAD_SETTINGS, *_PROCESS_SETTINGS]):
        yield


def uncompiled() -> AbstractContextManager:
    """Run compiled functions as plain Python in this thread, leaving dynamo's caches as they are."""
    return _uncompiled if compiler_stance() else nullcontext()


class SharedByThreads:
    """A process-wide context that threads overlap in. The first to come enters it, and the last to go leaves it."""

    def __init__(self, make: Callable[[], AbstractContextManager]) -> None:
        self.threads: list[int] = []
        self._make, self._lock = make, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self.threads:
                self._context = self._make()
                self._context.__enter__()
            self.threads.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.threads.remove(threading.get_ident())
            if not self.threads:
                self._context.__exit__(None, None, None)


def _flags(paths: str) -> Iterator[Setting]:
    """Those of these attributes of ``torch.backends`` that this torch has."""
    for path in paths.split():
        where, _, name = f"backends.{path}".rpartition(".")
        with suppress(AttributeError):
            owner = attrgetter(where)(torch)
            with suppress(RuntimeError):
                getattr(owner, name)
            yield functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_THREAD_SETTINGS: list[Setting] = [
    (open_autocast_blocks, set_open_autocast_blocks),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *(
        (functools.partial(torch.get_autocast_dtype, name), functools.partial(torch.set_autocast_dtype, name))
        for name in DEVICES
    ),
]
_PROCESS_SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda was: torch.set_anomaly_enabled(*was),
    ),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    *(
        (getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
    # The older ways to set a precision come first, since they also write the newer.
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *_flags("""
        cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 mkldnn.enabled quantized.engine
        cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction
        opt_einsum.enabled opt_einsum.strategy fp32_precision cudnn.fp32_precision cuda.matmul.fp32_precision
        cudnn.conv.fp32_precision cudnn.rnn.fp32_precision mkldnn.matmul.fp32_precision
    """),
]


@contextmanager
def _restored(settings: list[Setting]) -> Iterator[None]:
    before = [_read(read) for read, _ in settings]
    try:
        yield
    finally:
        for (read, write), value in zip(settings, before):
            if value is not None and _read(read) != value:
                write(value)


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # torch refuses to read a precision in the older way once it was set in the newer
        return None


@contextmanager
def _settings_restored() -> Iterator[None]:
    filters, saved = warnings.filters, list(warnings.filters)
    try:
        with _restored(_PROCESS_SETTINGS):
            yield
    finally:
        filters[:] = saved  # type: ignore[index]


def current_settings() -> tuple:
    """Something that changes with any of torch's flags that can change which operators or kernels run."""
    autocast = (torch.is_autocast_enabled(name) for name in DEVICES)
    return *(_read(read) for read, _ in (*_THREAD_SETTINGS, *_PROCESS_SETTINGS)), *autocast, torch.is_grad_enabled()


def host_random_state() -> Any:
    """Something that changes when a number is drawn from the global generator of Python or NumPy."""
    numpy: Any = sys.modules.get("numpy.random")
    state = numpy and numpy.get_state(legacy=False)["state"]
    return hash(random.getstate()), state and [getattr(item, "tobytes", item.__repr__)() for item in state.values()]


@contextmanager
def _random_state(used_rng: Callable[[], bool]) -> Iterator[None]:
    """If the run drew nothing from torch's generators, a change in them is another thread's, and is left alone."""
    seed, python = torch.initial_seed(), random.getstate()
    devices = [device.save_random_state() for device in DEVICES.values()]
    numpy: Any = sys.modules.get("numpy.random")
    numpy_state = numpy and numpy.get_state()
    try:
        yield
    finally:
        if used_rng() or threading.active_count() == 1 or torch.initial_seed() != seed:
            for restore in reversed(devices):  # the CPU last, since the others look at its seed
                restore()
        random.setstate(python)
        if numpy:
            numpy.set_state(numpy_state)


class _EagerInTracingThreads:
    """Dynamo's stance is one per process. This one reads "force_eager" in tracing threads, and as before in others."""

    def __getattr__(self, name: str) -> Any:
        if name == "stance" and threading.get_ident() in _uncompiled.threads:
            return "force_eager"
        return getattr(self._before, name)

    def __enter__(self) -> None:
        self._before = compiler_stance()
        compiler_stance(self)

    def __exit__(self, *_: object) -> None:
        if compiler_stance() is self:
            compiler_stance(self._before)


@contextmanager
def _collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _warnings_routed() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("always", message=".*trace")  # the jit tracer's, which a filter may make errors
        show = warnings.showwarning

        def route(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
            if _caught.lists:
                _caught.lists[-1].append((category, str(message)))
            else:
                show(message, category, *rest, **more)

        warnings.showwarning = route
        yield


class _Caught(threading.local):
    def __init__(self) -> None:
        self.lists: list[list[tuple[type[Warning], str]]] = []


@contextmanager
def collected_warnings() -> Iterator[list[tuple[type[Warning], str]]]:
    """Collect this thread's warnings rather than show them."""
    _caught.lists.append([])
    try:
        with _warning_router:
            yield _caught.lists[-1]
    finally:
        _caught.lists.pop()


_caught = _Caught()
_process_settings = SharedByThreads(_settings_restored)
_uncompiled = SharedByThreads(_EagerInTracingThreads)
_warning_router = SharedByThreads(_warnings_routed)
# A run on stand-ins makes many small objects and nothing large. One collection would take longer than all of it.
no_collection = SharedByThreads(_collector_paused)
