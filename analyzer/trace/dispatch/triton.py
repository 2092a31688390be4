"""A launch of a Triton kernel never reaches the dispatcher. It is recorded as the operator ``triton::<name>``."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.isolation.patches import Patch, PatchSet
from analyzer.trace.operators import plain
from analyzer.trace.tensors import specs_of, tensors_in
from handles import Op


def is_loaded() -> bool:
    return "triton.runtime.autotuner" in sys.modules


def recording_launches(recorder: Recorder) -> AbstractContextManager[None]:
    return _PATCHES.applied(recorder) if is_loaded() else nullcontext()


def _patches() -> Iterator[Patch]:
    yield sys.modules["triton.runtime.jit"].JITFunction, "run", _launch
    yield sys.modules["triton.runtime.autotuner"].Autotuner, "run", _launch_tuned


def _launch(recorder: Recorder, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    recording, executor = recorder.recording, recorder.executor
    if not (executor.is_real or executor.is_on_gpu):
        raise recording.ask_for_cuda()
    if not kwargs.get("warmup"):
        parameters = inspect.signature(kernel.fn).parameters
        given = dict(zip(parameters, args), **kwargs)
        named = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
        op = Op(f"triton::{kernel.fn.__name__}", specs_of(named), (), plain(named))
        recorder.record_whole(len(recording.nodes), op, named, ())
    if executor.is_real:
        return original(kernel, *args, **kwargs)
    for tensor in tensors_in((args, kwargs)):  # nothing tells which of them it writes
        executor.adopt(tensor).standin_storage.value = None
    return None


def _launch_tuned(recorder: Recorder, original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Tuning would time many launches. The first configuration serves."""
    return tuner.fn.run(*args, **{**tuner.configs[0].all_kwargs(), **kwargs})


_PATCHES = PatchSet(_patches)
