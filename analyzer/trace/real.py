"""Run operators for real, for a model that needs values."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.describe import Operator, operator_of
from analyzer.trace.footprint import footprint
from analyzer.trace.modes import unrecorded
from analyzer.trace.recorder import Recorder
from analyzer.trace.sandbox import RealTensors, is_dense, is_wrapper, storages_of
from analyzer.trace.scratch import CONVOLUTIONS, convolution_scratch, has_pieces, metered, run_plainly
from analyzer.trace.signals import WritesWeights
from analyzer.trace.values import flat_tensors
from handles.registry import HandleSet


class RealRecorder(Recorder):
    def __init__(self, handles: HandleSet, tensors: RealTensors, *, autograd: bool = False) -> None:
        super().__init__(handles, autograd=autograd)
        self.tensors = tensors
        self._alive: set[int] = set()

    def adopt(self, tensor: Tensor) -> Tensor:
        twin = self.tensors.redirect(tensor)
        if twin is tensor and self.autograd and self._is_users_leaf(tensor):
            return self.tensors.take_in(tensor)
        return twin

    def _is_users_leaf(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            if type(tensor) is not Tensor or not (tensor.requires_grad and tensor.is_leaf) or self.tensors.owns(tensor):
                return False
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                return False
            return not any(storage._cdata in self._alive for storage in storages_of(tensor))

    def release(self, inputs: list[Tensor]) -> None:
        for tensor in filter(is_dense, inputs):
            end = (-footprint([tensor]), 0, "input")
            if self.tensors.forget(tensor):
                weakref.finalize(tensor.untyped_storage(), self.events.append, end).atexit = False

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator = operator_of(func)
        with unrecorded():
            if "inplace_view" not in operator.tags:
                self._protect(flat_tensors(operator.writes(args, kwargs)))
            if "nondeterministic_seeded" in operator.tags:
                self.protect_generators(args, kwargs)
            before = operator.describe(args, kwargs, None) if "inplace_view" in operator.tags else None
            result, scratch = _run(operator, args, kwargs)
            self.record(before or operator.describe(args, kwargs, result))
            given = {part._cdata for tensor in flat_tensors([args, [*kwargs.values()]]) for part in storages_of(tensor)}
            for tensor in flat_tensors(result):
                for storage in storages_of(tensor):
                    if storage._cdata not in given and storage._cdata not in self._alive:
                        self._track(storage)
        if scratch:
            self.events += [(nbytes, self.scopes.current, self.phase) for nbytes in (scratch, -scratch)]
        return result

    def _protect(self, written: list[Tensor]) -> None:
        """Shared weights need a new start. Anything else from outside, such as a global's buffer, is put back."""
        if self.tensors.holds(written):
            raise self.stop(WritesWeights())
        for tensor in written:
            for storage in storages_of(tensor):
                key = storage._cdata
                if key not in self._alive and key not in self._restore and not self.tensors.owns(tensor):
                    self._restore[key] = functools.partial(_put_back, storage, storage.clone())

    def _track(self, storage: Any) -> None:
        key, nbytes, call, phase = storage._cdata, storage.nbytes(), self.scopes.current, self.phase
        alive, events = self._alive, self.events
        alive.add(key)
        events.append((nbytes, call, phase))

        def free() -> None:
            alive.discard(key)
            events.append((-nbytes, call, phase))

        weakref.finalize(storage, free).atexit = False


def _put_back(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() == saved.nbytes():
        storage.copy_(saved)


def _run(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, int]:
    if has_pieces(operator) and all(is_dense(tensor) and not is_wrapper(tensor) for tensor in flat_tensors(args)):
        return metered(operator, args, kwargs, _run)
    result = run_plainly(operator, args, kwargs)
    plain = operator.name in CONVOLUTIONS and type(args[0]) is Tensor and not is_wrapper(args[1])
    return result, convolution_scratch(operator, args, kwargs, result) if plain else 0
