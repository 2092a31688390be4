"""Record a DTensor's operators as this rank runs them: on its local parts, with the collectives between."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from analyzer.trace.devices.carriers import carried_by
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.isolation.patches import Patch, PatchSet
from analyzer.trace.isolation.process import SharedByThreads
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.torch_internals import dtensor
from analyzer.trace.torch_internals.clues import is_asked_past_function_modes
from analyzer.trace.torch_internals.interception import not_intercepted
from analyzer.trace.torch_internals.modes import unrecorded


class DTensorRecorder(Recorder):
    """Only a process that is part of a job gets this one, so no other pays for its test of each operator."""

    @contextmanager
    def active(self) -> Iterator[None]:
        self._dtensor = dtensor.dtensor_class()
        device_type = "cuda" if self.executor.is_on_gpu else "" if self.executor.is_real else "cpu"
        with _DEVICE_TYPE_PROPERTY, _PATCHES.applied(device_type), super().active():
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.namespace == "profiler":  # FSDP's labels for a profiler, which are many
            with unrecorded():
                return func(*args, **kwargs or {})
        if not any(issubclass(cls, self._dtensor) for cls in types):
            return super().__torch_dispatch__(func, types, args, kwargs)
        operator: Operator = operator_of(func)
        if operator.is_composite:  # in a real run autograd takes it apart first, and DTensor places each piece
            return self._open_composite(operator, args, kwargs or {})
        return NotImplemented  # DTensor answers, and the operators that it runs come back here


def _patches() -> Iterator[Patch]:
    yield from ((*place, _as_in_a_real_run) for place in dtensor.planning_functions())
    yield from ((*place, lambda *_: False) for place in dtensor.shared_randomness())
    yield from ((*place, lambda _, __, result: result) for place in dtensor.result_wrappers())  # nothing is in flight
    # DTensor moves a tensor to its mesh's device, and has no all-to-all on the CPU.
    yield from ((*place, lambda kind, original, mesh: kind or original(mesh)) for place in dtensor.mesh_device_types())
    yield dtensor.dtensor_class(), "device", _device
    for name in ("is_cuda", "is_cpu"):
        yield dtensor.dtensor_class(), name, lambda _, __, tensor, name=name: getattr(dtensor.local_part(tensor), name)


def _device(_: str, original: Any, tensor: Any) -> torch.device:
    """Torch's own answer, for a pretended GPU, is its carrier."""
    device = original(tensor)
    return device if device.type != "cpu" or is_asked_past_function_modes(beyond=1) else carried_by(device)


def _as_in_a_real_run(_: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Planning is no work of the model's. And the job goes on with what it caches, which all ranks must agree on."""
    with unrecorded(), not_intercepted(), PatchSet.all_lifted():
        return original(*args, **kwargs)


_DEVICE_TYPE_PROPERTY = SharedByThreads(dtensor.mesh_device_type_as_property)
_PATCHES = PatchSet(_patches)
