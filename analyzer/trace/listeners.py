"""Two cases where operators are not simply charged to the current call: module handles, and TorchScript modules."""

from __future__ import annotations

from typing import Any

import torch

from analyzer.graph import Call, first_calls
from analyzer.trace.job import Job
from analyzer.trace.recorder import Recorder
from analyzer.trace.sandbox import Sandbox, storages_of
from analyzer.trace.scripted import is_scripted
from analyzer.trace.standin import StandIn


class ModuleHandles:
    """Replaces all that ran inside a module with one operator, where the user has a handle for its class."""

    def __init__(self, job: Job, recorder: Recorder) -> None:
        self._job, self._recorder = job, recorder
        self._open: tuple[int, int, tuple, dict[str, Any]] | None = None
        self.covered: set[int] = set()  # the calls inside such modules

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._open is None and self._job.module_handle(self._recorder.scopes.calls[call].module):
            self._open = call, len(self._recorder.nodes), args, kwargs
        if self._open is not None:
            self.covered.add(call)

    def left(self, call: int, output: Any) -> None:
        if self._open is None or self._open[0] != call:
            return
        (_, start, args, kwargs), self._open = self._open, None
        recorder = self._recorder
        module = recorder.scopes.calls[call].module
        op = self._job.module_op(module, args, kwargs, output)
        recorder.formulas[op] = self._job.module_handle(module)  # type: ignore[assignment]
        del recorder.nodes[start:]
        caller, recorder.scopes.current = recorder.scopes.current, call
        recorder.record(op)
        recorder.scopes.current = caller


class ScriptedOwners:
    """TorchScript calls its own children out of Python's sight. An operator goes to the child whose weight it uses."""

    def __init__(self, job: Job, sandbox: Sandbox, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inner = recorder.locate
        self._owners: dict[Any, int] = {}
        self._scripted = {index for index, module in enumerate(sandbox.modules) if is_scripted(module)}
        self._parents = job.tree.parents
        self._weightless = []
        for index in sorted(self._scripted):
            module = sandbox.modules[index]
            tensors: list[Any] = [
                tensor for table in (module._parameters, module._buffers) for _, tensor in table.items()
            ]
            tensors = [tensor for tensor in tensors if tensor is not None]
            for tensor in tensors:
                self._owners.setdefault(_memory(tensor), index)
            if not tensors and not module._modules:
                self._weightless.append(index)
        self.has_children = any(self._parents[index] in self._scripted for index in self._scripted)

    def locate(self, args: tuple) -> tuple[int, str, str | None]:
        recorder, calls = self._recorder, self._recorder.scopes.calls
        call, phase, category = self._inner(args) if self._inner else (recorder.scopes.current, "forward", None)
        if phase != "backward" and calls[call].module in self._scripted:
            used = (self._owners.get(_memory(arg)) for arg in args if isinstance(arg, torch.Tensor))
            owner = next((index for index in used if index is not None), None)
            if owner is not None and owner != calls[call].module:
                calls.append(Call(owner, call))
                call = len(calls) - 1
        return call, phase, category

    def assume_called(self) -> None:
        """Nothing shows whether a child without weights ran, and calling it uncalled would mostly be wrong."""
        calls = self._recorder.scopes.calls
        first = first_calls(calls)
        for index in self._weightless:
            top = index
            while self._parents[top] in self._scripted:
                top = self._parents[top]
            if top != index and top in first:
                calls.append(Call(index, first[top]))


def _memory(tensor: torch.Tensor) -> Any:
    """What a tensor has in common with its views."""
    if isinstance(tensor, StandIn):
        return tensor._standin_storage
    with torch._C.DisableTorchFunction():
        return next((storage._cdata for storage in storages_of(tensor)), id(tensor))
