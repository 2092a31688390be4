"""Answers for the functions of ``torch.cuda`` that models call. None of them starts CUDA."""

from __future__ import annotations

import functools
import itertools
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from analyzer.trace.devices.assumed import assumed_gpu
from analyzer.trace.devices.carriers import GPU
from analyzer.trace.isolation.patches import Patch, PatchSet
from analyzer.trace.pretence.moves import dtype_of_cuda_type, gpu_named
from analyzer.trace.torch_internals.clues import stack

# These remember the answer, or load compiled code on the strength of it, and would be wrong ever after.
_LIBRARIES = frozenset("torch transformers diffusers accelerate peft bitsandbytes torchao triton xformers".split())
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_CACHED, _CALLERS_SEARCHED = type(functools.cache(len)), 8
_DO_NOTHING = """
    init synchronize set_device set_stream empty_cache ipc_collect set_rng_state set_rng_state_all
    reset_peak_memory_stats reset_max_memory_allocated set_per_process_memory_fraction
""".split()
_TENSOR_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved".split()


class _Block(NamedTuple):
    """One ``answering_for_cuda``."""

    is_available: bool  # what the user's code is told
    on_request: Callable[[], None]  # called when it does what takes a GPU
    caches: set[Any]  # the functions under ``functools.lru_cache`` that may have kept one of our answers

    def note_caches(self) -> None:
        callers = itertools.islice(stack(), _CALLERS_SEARCHED)
        functions = (frame.f_globals.get(frame.f_code.co_name) for frame in callers)
        self.caches.update(function for function in functions if isinstance(function, _CACHED))


class _Inert:
    """A stream or an event."""

    device, cuda_stream = GPU, 0

    def __enter__(self) -> _Inert:
        return self

    def _nothing(self, *_: Any, **__: Any) -> None:
        return None

    __exit__ = record = wait = wait_event = wait_stream = synchronize = _nothing

    def record_event(self, event: Any = None) -> _Inert:
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return 0.0


@contextmanager
def answering_for_cuda(*, available: bool, on_request: Callable[[], None]) -> Iterator[None]:
    block = _Block(available, on_request, set())
    try:
        with _PATCHES.applied(block):
            yield
    finally:
        for function in block.caches:
            function.cache_clear()


def _patches() -> Iterator[Patch]:
    cuda = torch.cuda
    yield cuda, "is_available", _claiming(True)
    yield cuda, "device_count", _claiming(1)
    yield torch.accelerator, "is_available", _claiming(True)
    yield torch.accelerator, "current_accelerator", _claiming(torch.device("cuda"))
    yield torch, "set_default_tensor_type", _set_default_type
    yield cuda, "is_current_stream_capturing", lambda *_: False
    yield cuda, "is_bf16_supported", lambda *_, **__: True
    yield cuda, "get_device_name", _answering(lambda: assumed_gpu().name)
    yield cuda, "get_device_capability", _answering(lambda: assumed_gpu().capability)
    yield cuda, "get_device_properties", _answering(_properties)
    yield cuda, "mem_get_info", _answering(lambda: (assumed_gpu().memory,) * 2)
    yield cuda, "get_rng_state", _answering(torch.get_rng_state)
    yield cuda, "get_rng_state_all", _answering(lambda: [torch.get_rng_state()])
    yield from ((cuda, name, _answering(lambda: None)) for name in _DO_NOTHING)
    yield from ((cuda, name, _answering(lambda: 0)) for name in _ZERO)
    yield from ((cuda, name, _answering(_Inert)) for name in ("current_stream", "default_stream", "stream"))
    yield from ((cls, "__new__", _answering(_Inert)) for cls in (cuda.Stream, cuda.Event))
    yield from ((cuda.device, name, lambda *_, **__: None) for name in ("__init__", "__enter__", "__exit__"))
    yield from ((cuda.nvtx, name, lambda *_, **__: None) for name in ("range_push", "range_pop", "mark"))
    yield from ((cuda, f"{kind}Tensor", _typed_tensor) for kind in _TENSOR_TYPES)
    yield torch, "Generator", _generator
    yield torch, "Event", _event


def _typed_tensor(block: _Block, original: Any, *args: Any, device: Any = None) -> torch.Tensor:
    """``torch.cuda.FloatTensor`` and its like take sizes, or values."""
    if isinstance(args[0] if args else None, torch.Size) or all(type(size) is int for size in args):
        return torch.empty(*args or (0,), dtype=original.dtype, device=GPU)
    return torch.tensor(args[0], dtype=original.dtype, device=GPU)


def _set_default_type(block: _Block, original: Any, kind: Any) -> None:
    if (dtype := dtype_of_cuda_type(kind)) is None:
        return original(kind)
    torch.set_default_dtype(dtype)
    torch.set_default_device(GPU)


def _generator(block: _Block, original: Any, device: Any = "cpu") -> Any:
    """A pretended GPU draws its numbers on the CPU."""
    return original("cpu" if gpu_named(device) else device)


def _event(block: _Block, original: Any, device: Any = None, **options: Any) -> Any:
    return _Inert() if gpu_named(device) else original(device, **options)


def _answering(answer: Callable[[], Any]) -> Callable[..., Any]:
    def replacement(block: _Block, original: Any, *args: Any, **kwargs: Any) -> Any:
        block.on_request()
        block.note_caches()
        return answer()

    return replacement


def _claiming(claim: Any) -> Callable[..., Any]:
    def replacement(block: _Block, original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = next(frame for frame in stack() if _package_of(frame) != "analyzer")
        if caller.f_globals.get("__name__", "").startswith(("torch.amp", "torch.cuda.amp")):
            return claim  # or autocast would turn itself off
        if not block.is_available or needs_the_truth(caller):
            return original(*args, **kwargs)
        block.note_caches()
        return claim

    return replacement


def needs_the_truth(caller: FrameType) -> bool:
    """Whether this is code that must not be told of an absent GPU: a library's, or any that is being loaded."""
    if _package_of(caller) in _LIBRARIES:
        return True
    loading = next((frame.f_code.co_filename for frame in stack() if frame.f_code.co_name == "<module>"), "")
    is_import = any(_package_of(frame) in ("importlib", "_frozen_importlib") for frame in stack())
    return is_import and loading.startswith(_INSTALLED)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _properties() -> SimpleNamespace:
    name, (major, minor), memory, sms = assumed_gpu()
    known = {"name": name, "major": major, "minor": minor, "total_memory": memory, "multi_processor_count": sms}
    usual = {"warp_size": 32, "max_threads_per_multi_processor": 2048, "shared_memory_per_block": 48 * 2**10}
    # Zero is how a driver says that it does not know. Code that picks kernels by speed then takes its default.
    unknown = dict.fromkeys(
        ("clock_rate", "memory_clock_rate", "memory_bus_width", "L2_cache_size", "is_integrated"), 0
    )
    return SimpleNamespace(**known, **usual, **unknown)


_PATCHES = PatchSet(_patches)
