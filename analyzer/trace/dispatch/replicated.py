"""What DistributedDataParallel sends and holds. Its reducer is compiled and cannot be copied, so this follows it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from analyzer.graph import Kernel
from analyzer.notes import NoteKind
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals.dispatcher import when_backward_ends
from analyzer.trace.torch_internals.dtensor import local_part
from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.process_groups import Replication, replication_of
from handles import Op, TensorSpec


def follow_replicas(
    originals: Sequence[nn.Module], copies: Sequence[nn.Module], recorder: Recorder, *, backward: bool
) -> list[int]:
    """Have each copy that is under DDP record its collectives. Gives the bytes of the buckets that DDP keeps."""
    kept: list[int] = []
    for index, (original, copy) in enumerate(zip(originals, copies)):
        if (replication := replication_of(original)) is not None and replication.group_size > 1:
            recorder.recording.communicates = True
            replica = _Replica(index, replication, recorder, original, copy)
            kept += replica.follow_gradients() if backward else []
    return kept


class _Replica:
    def __init__(self, index: int, ddp: Replication, recorder: Recorder, original: nn.Module, copy: nn.Module) -> None:
        self._index, self._ddp, self._recorder = index, ddp, recorder
        self._trained = [p for p in self._shared(original.parameters(), copy.parameters()) if p.requires_grad]
        self._waiting = set(map(id, self._trained))
        self._filling: Counter[str] = Counter()  # the elements in each dtype's open bucket
        self._sent: set[str] = set()
        if ddp.broadcasts_buffers and (buffers := self._shared(original.buffers(), copy.buffers())):
            copy.register_forward_pre_hook(functools.partial(self._broadcast, _flattened(buffers)))

    def _shared(self, originals: Iterable[Tensor], twins: Iterable[Tensor]) -> list[Tensor]:
        return [twin for original, twin in zip(originals, twins) if id(original) not in self._ddp.ignored]

    def _broadcast(self, buffers: list[TensorSpec], *_: Any) -> None:
        for spec in buffers:
            self._send("c10d::broadcast_", spec)

    def follow_gradients(self) -> list[int]:
        if self._ddp.synchronises:
            for parameter in self._trained:
                parameter.register_post_accumulate_grad_hook(self._add)
            if self._ddp.has_hook:
                self._recorder.recording.note(NoteKind.COMMUNICATION_HOOK)
        return [] if self._ddp.gradients_are_buckets else [spec.nbytes for spec in _flattened(self._trained)]

    def _add(self, parameter: Tensor) -> None:
        """From the second step on, the buckets are filled in the order in which the gradients become ready."""
        if id(parameter) not in self._waiting:
            return
        if len(self._waiting) == len(self._trained):
            when_backward_ends(self._finish)
        self._waiting.remove(id(parameter))
        spec = spec_of(local_part(parameter))
        self._filling[spec.dtype] += spec.numel
        bucket = TensorSpec((self._filling[spec.dtype],), spec.dtype)
        if bucket.nbytes >= self._ddp.bucket_bytes[spec.dtype in self._sent]:
            self._sent.add(spec.dtype)
            del self._filling[spec.dtype]
            self._send("c10d::allreduce_", bucket)

    def _finish(self) -> None:
        """A parameter that got no gradient has its place in a bucket all the same."""
        for spec in _flattened([parameter for parameter in self._trained if id(parameter) in self._waiting]):
            self._filling[spec.dtype] += spec.numel
        for dtype, numel in self._filling.items():
            self._send("c10d::allreduce_", TensorSpec((numel,), dtype))

    def _send(self, name: str, spec: TensorSpec) -> None:
        op = Op(name, (spec,), (spec,), {"tensors": (spec,), "group_size": self._ddp.group_size})
        with self._recorder.on_behalf_of(self._index), no_function_modes():
            recording = self._recorder.recording
            recording.add(op, 0, (Kernel(op, (), ()),) if recording.detail else ())


def _flattened(tensors: Iterable[Tensor]) -> list[TensorSpec]:
    """One for each dtype."""
    sizes: Counter[str] = Counter()
    for spec in map(spec_of, map(local_part, tensors)):
        sizes[spec.dtype] += spec.numel
    return [TensorSpec((numel,), dtype) for dtype, numel in sizes.items()]
