"""Run operators for real, for a model that needs values."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from analyzer.trace.describe import operator_of
from analyzer.trace.modes import unrecorded
from analyzer.trace.recorder import Recorder
from analyzer.trace.sandbox import RealTensors, storages_of
from analyzer.trace.signals import WritesWeights
from analyzer.trace.values import flat_tensors
from handles.registry import HandleSet


class RealRecorder(Recorder):
    def __init__(self, handles: HandleSet, tensors: RealTensors, *, autograd: bool = False) -> None:
        super().__init__(handles, autograd=autograd)
        self.tensors = tensors
        self._alive: set[int] = set()

    def adopt(self, tensor: Tensor) -> Tensor:
        return self.tensors.redirect(tensor)

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator = operator_of(func)
        with unrecorded():
            if operator.written and "inplace_view" not in operator.tags:
                named = operator.bind(args, kwargs)
                if self.tensors.holds([named.get(name) for name in operator.written]):
                    raise self.stop(WritesWeights())
            before = operator.describe(args, kwargs, None) if "inplace_view" in operator.tags else None
            result = func(*args, **kwargs)
            self.record(before or operator.describe(args, kwargs, result))
            given = {part._cdata for tensor in flat_tensors([args, [*kwargs.values()]]) for part in storages_of(tensor)}
            for tensor in flat_tensors(result):
                for storage in storages_of(tensor):
                    if storage._cdata not in given and storage._cdata not in self._alive:
                        self._track(storage)
        return result

    def _track(self, storage: Any) -> None:
        key, nbytes, call, phase = storage._cdata, storage.nbytes(), self.scopes.current, self.phase
        alive, events = self._alive, self.events
        alive.add(key)
        events.append((nbytes, call, phase))

        def free() -> None:
            alive.discard(key)
            events.append((-nbytes, call, phase))

        weakref.finalize(storage, free).atexit = False
