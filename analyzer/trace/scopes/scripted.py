"""TorchScript calls its own children out of Python's sight. An operator goes to the child whose weight it uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from analyzer.graph import Call
from analyzer.trace.scopes.calls import Position, Scopes
from analyzer.trace.tensors import storages_of
from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.objects import children_of, own_tensors
from analyzer.trace.torch_internals.torchscript import is_scripted


class ScriptedOwners:
    def __init__(self, scopes: Scopes, modules: Sequence[nn.Module], parents: Sequence[int]) -> None:
        self._calls, self._parents = scopes.calls, parents
        self._scripted = [index for index, module in enumerate(modules) if is_scripted(module)]
        self._owners: dict[Any, int] = {}  # storage -> module
        self._weightless = []
        for index in self._scripted:
            tensors = own_tensors(modules[index])
            for _, tensor in tensors:
                self._owners.setdefault(_storage(tensor), index)
            if not tensors and not children_of(modules[index]):
                self._weightless.append(index)
        self.has_children = any(parents[index] in self._scripted for index in self._scripted)

    def refine(self, position: Position, args: tuple) -> Position:
        (call, phase, category), calls = position, self._calls
        if phase != "backward" and calls[call].module in self._scripted:
            used = (self._owners.get(_storage(arg)) for arg in args if isinstance(arg, Tensor))
            owner = next((index for index in used if index is not None), None)
            if owner is not None and owner != calls[call].module:
                calls.append(Call(owner, call))
                return len(calls) - 1, phase, category
        return position

    def assume_called(self) -> None:
        """Nothing shows whether a child without weights ran, and calling it uncalled would mostly be wrong."""
        first_calls = {module: call for call, (module, _) in reversed(list(enumerate(self._calls)))}
        for index in self._weightless:
            top = index
            while self._parents[top] in self._scripted:
                top = self._parents[top]
            if top != index and top in first_calls:
                self._calls.append(Call(index, first_calls[top]))


def _storage(tensor: Tensor) -> Any:
    with no_function_modes():
        return next(iter(storages_of(tensor)), id(tensor))
