"""Run torch's own FSDP2 on a sandbox's stand-ins."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.errors import AnalysisError
from analyzer.trace.devices.carriers import GPU, carrier_of
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.isolation.patches import PatchSet
from analyzer.trace.isolation.process import SharedByThreads
from analyzer.trace.standins.layout import dense_layout
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.storages import StorageTracker
from analyzer.trace.tensors import CPU, swap
from analyzer.trace.torch_internals import fsdp
from analyzer.trace.torch_internals.dtensor import local_part


@contextmanager
def fully_sharded(states: Sequence[Any], modules: Sequence[nn.Module], recorder: Recorder) -> Iterator[None]:
    """``states`` are the copies of FSDP's. Afterwards the modules hold their shards, as they did before."""
    is_on_gpu, numbers = recorder.executor.is_on_gpu, {id(module): index for index, module in enumerate(modules)}
    shards = (local_part(item.sharded_param) for state in states for item in fsdp.parameters_of_state(state))
    device = next((shard.standin_layout.carrier for shard in shards), carrier_of(GPU) if is_on_gpu else CPU)
    if is_on_gpu:  # FSDP does this for a GPU, and takes the carrier for the CPU that it is
        root = fsdp.modules_of(states[0])[0]
        root.register_forward_pre_hook(functools.partial(_move_inputs, device), prepend=True, with_kwargs=True)
    for state in states:
        if is_on_gpu and any(parameter.offload_to_cpu for parameter in fsdp.parameters_of_state(state)):
            raise AnalysisError('a model with a CPUOffloadPolicy cannot be analysed as on CUDA; device="cpu" counts it')
        fsdp.start_afresh(state, device, _padded)
        for group in fsdp.groups_of(state):
            for name in fsdp.STEPS:
                owner = numbers.get(id(group.modules[0]))
                setattr(group, name, functools.partial(_run_step, recorder, group, owner, getattr(group, name)))
    try:
        with _RESIZING.applied(recorder.recording.storages), _CPU_STREAMS:
            yield
    finally:
        fsdp.register_shards(states)
        for group in (group for state in states for group in fsdp.groups_of(state)):
            for name in fsdp.STEPS:  # they would keep the recorder alive until the next collection
                delattr(group, name)


def _move_inputs(device: torch.device, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return swap((args, kwargs), StandIn, lambda tensor: tensor if tensor.is_cuda else tensor.to(device))


def _padded(shard: Any, numel: int) -> Tensor:
    """Each rank holds as much as the one with the most rows."""
    layout, storage = dense_layout((numel,), shard.dtype, shard.standin_layout.device), shard.standin_storage
    storage.size = max(storage.size, layout.nbytes)
    return stand_in(layout, storage)


def _run_step(recorder: Recorder, group: Any, module: int | None, step: Any, *args: Any, **kwargs: Any) -> Any:
    """A gather counts toward the module whose weights it brings, even when it is a prefetch during another."""
    with recorder.on_behalf_of(module):
        result = step(*args, **kwargs)
    for parameter in group.fsdp_params:
        if (gathered := fsdp.gathered(parameter)) is not None:
            recorder.stands_for(local_part(gathered), local_part(parameter.sharded_param))
    return result


def _resize(allocates: bool, tracker: StorageTracker, original: Any, tensor: Any) -> None:
    storage = tensor.standin_storage
    if allocates and storage not in tracker:
        tracker.begin(storage, storage.size)
    elif not allocates and storage in tracker:
        tracker.end(storage)


@contextmanager
def _cpu_streams_completed() -> Iterator[None]:
    """FSDP uses more of a GPU's stream than the CPU's streams have. Which parts are missing depends on the torch."""
    idle: dict[str, Any] = {"record_event": lambda *_: torch.cpu.Event(), "wait_event": lambda *_: None}
    idle |= dict.fromkeys(("stream_id", "device_index", "device_type"), 0)
    missing = [name for name in idle if not hasattr(torch.cpu.Stream, name)]
    for name in missing:
        setattr(torch.cpu.Stream, name, idle[name])
    try:
        yield
    finally:
        for name in missing:
            delattr(torch.cpu.Stream, name)


_CPU_STREAMS = SharedByThreads(_cpu_streams_completed)
_RESIZING = PatchSet(
    lambda: [(*place, functools.partial(_resize, allocates)) for *place, allocates in fsdp.resizing_functions()]  # type: ignore[misc]
)
