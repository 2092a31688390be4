"""What DistributedDataParallel sends and holds. Its reducer is compiled and cannot be copied, so this follows it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from torch.utils.hooks import RemovableHandle

from analyzer.graph import Kernel
from analyzer.notes import NoteKind
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.isolation.patches import PatchSet
from analyzer.trace.standins.layout import Storage
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals.dispatcher import when_backward_ends
from analyzer.trace.torch_internals.dtensor import local_part
from analyzer.trace.torch_internals.process_groups import Replication, replication_of
from handles import Op, TensorSpec


@contextmanager
def follow_replicas(
    originals: Sequence[nn.Module], copies: Sequence[nn.Module], recorder: Recorder, *, backward: bool
) -> Iterator[list[int]]:
    """Have each copy that is under DDP record its collectives. Gives the bytes of the buckets that DDP keeps."""
    kept: list[int] = []
    hooks: list[RemovableHandle] = []
    for index, (original, copy) in enumerate(zip(originals, copies)):
        if (replication := replication_of(original)) is not None and replication.group_size > 1:
            recorder.recording.communicates = True
            replica = _Replica(index, replication, recorder, original, copy)
            kept += replica.follow_gradients(hooks) if backward else []
    try:
        yield kept
    finally:
        for hook in hooks:  # the collector does not see a cycle through one, which would keep the user's tensors
            hook.remove()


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

    def follow_gradients(self, hooks: list[RemovableHandle]) -> list[int]:
        hooks += [parameter.register_post_accumulate_grad_hook(self._add) for parameter in self._trained]
        if self._ddp.has_hook:
            self._recorder.recording.note(NoteKind.COMMUNICATION_HOOK)
        return [spec.nbytes for spec in _flattened(self._trained)]

    def _add(self, parameter: Tensor) -> None:
        """From the second step on, the buckets are filled in the order in which the gradients become ready."""
        if id(parameter) not in self._waiting:
            return
        if len(self._waiting) == len(self._trained):
            when_backward_ends(self._finish)
        self._waiting.remove(id(parameter))
        if self._ddp.gradients_are_buckets and type(gradient := parameter.grad) is StandIn:
            # It moves into its bucket, which was there before the pass.
            parameter.grad = stand_in(gradient.standin_layout, Storage(gradient.standin_layout.nbytes))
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
        if self._ddp.finds_unused:
            self._send("c10d::allreduce_", TensorSpec((len(self._trained),), "int32"))

    def _send(self, name: str, spec: TensorSpec) -> None:
        _record(self._recorder, self._index, name, spec, self._ddp.group_size)


def _record(recorder: Recorder, module: int, name: str, whole: TensorSpec, group_size: int) -> None:
    argument = "output_tensor" if "gather" in name else "tensors"
    op = Op(name, (whole,), (whole,), {argument: whole, "group_size": group_size})
    with recorder.on_behalf_of(module):
        recorder.recording.add(op, 0, (Kernel(op, (), ()),) if recorder.recording.detail else ())


def _synchronised_norm(recorder: Recorder, original: Any, norm: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Its kernels exist only for a real GPU. It is a batch norm, whose statistics and their gradients are shared."""
    ranks, module = dist.get_world_size(norm.process_group), recorder.recording.scopes.module
    if not norm.training or ranks == 1:
        return original(norm, input)
    recorder.recording.communicates = True
    _record(recorder, module, "c10d::_allgather_base_", TensorSpec((ranks, 2 * norm.num_features + 1)), ranks)
    output = super(nn.SyncBatchNorm, norm).forward(input)
    if input.requires_grad and output.requires_grad:
        sums = TensorSpec((2 * norm.num_features,))
        output.register_hook(lambda _: _record(recorder, module, "c10d::allreduce_", sums, ranks))
    return output


SYNCHRONISED_NORMS = PatchSet(lambda: [(nn.SyncBatchNorm, "forward", _synchronised_norm)])


def _flattened(tensors: Iterable[Tensor]) -> list[TensorSpec]:
    """One for each dtype."""
    sizes: Counter[str] = Counter()
    for spec in map(spec_of, map(local_part, tensors)):
        sizes[spec.dtype] += spec.numel
    return [TensorSpec((numel,), dtype) for dtype, numel in sizes.items()]
