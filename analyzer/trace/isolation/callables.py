"""Copy a callable, so that its globals and closures lead to the copies of the modules."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from analyzer.trace.callables.code import names_in
from analyzer.trace.callables.reach import Reach
from analyzer.trace.isolation.copying import Copier, entries_of
from analyzer.trace.plain_objects import is_plain_object

_UNSET = object()


class CallableCopier(Copier):
    """Copies only what leads to a module or a tensor. The rest is shared, and is for a snapshot to put back."""

    def __init__(self, twin: Callable[[Tensor, bool], Tensor], reach: Reach) -> None:
        super().__init__(twin)
        self._reach, self._rebound = reach, _free_to_rebind(reach)
        self._if_copied: list[tuple[Any, Any]] = []  # (holder, key) of values to replace only by an existing copy
        # A method and the callable may both use one global, say a dict of features, and have to see the same object.
        self._shared = {key: value for key, value in reach.fixed.items() if _is_mutable_data(type(value))}
        self._memo.update(self._shared)
        self._in_modules: int | None = None  # how many tensors those hold; they are copied before the callable is

    def __call__(self, value: Any) -> Any:
        if value is self._reach.function and self._in_modules is None:
            self._in_modules = len(self.tensors)
        return super().__call__(value)

    def loose_tensors(self) -> list[Tensor]:
        return [] if self._in_modules is None else self.tensors[self._in_modules :]

    def copy_inputs(self, inputs: Any) -> Any:
        twin = super().copy_inputs(inputs)
        for holder, key in self._if_copied:
            holder[key] = self.copy_of(holder[key])
        return twin

    def copy_of(self, value: Any) -> Any:
        """The value itself, if it was not copied."""
        return self._memo.get(id(value), value)

    def originals(self) -> tuple[list[nn.Module], list[Tensor], list[Any]]:
        modules, tensors, others = super().originals()
        return modules, tensors, [*others, *self._reach.variables, *self._shared.values()]

    def _leads_to_copy(self, value: Any, depth: int) -> bool:
        if id(value) in self._shared:
            return False
        if id(value) in self._reach.leading:
            return True
        if id(value) in self._reach.skipped:  # its modules, if it has any, are not the callable's
            return self.copy_of(value) is not value
        return super()._leads_to_copy(value, depth)

    def _fill_later(self, original: Any, holder: Any) -> None:
        skipped, entries = self._reach.skipped.get(id(original), ()), entries_of(holder)
        self._if_copied += [(holder, key) for key, _ in entries if key in skipped]
        self._unfilled.append((holder, [entry for entry in entries if entry[0] not in skipped]))

    def _globals_for(self, function: FunctionType) -> dict[str, Any]:
        if id(function) not in self._rebound:
            return function.__globals__
        names, real = names_in(function.__code__), function.__globals__
        used = {name: real[name] for name in names.variables if name in real}
        namespace = _Globals(real, used, names.stored)
        self._unfilled.append((namespace, [item for item in used.items() if id(item[1]) in self._reach.leading]))
        self._if_copied += [(namespace, name) for name, value in used.items() if id(value) not in self._reach.leading]
        return namespace

    def _copy_cached(self, function: Any) -> Any:
        """A cache that is in use may hold modules, and the callable has to get those and not new ones."""
        if function.cache_info().currsize and id(function) in self._reach.leading:
            return function
        if id(function) in self._reach.leading:
            return functools.lru_cache(**function.cache_parameters())(self._linked(function.__wrapped__))
        return super()._copy_cached(function)


class _Globals(dict):
    """A function's own globals. A name that it neither assigns to nor has a copy for is read from the ``real`` ones."""

    def __init__(self, real: dict[str, Any], used: dict[str, Any], stored: Iterable[str]) -> None:
        super().__init__(real)
        self._real, self._before = real, {name: value for name, value in used.items() if name not in stored}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return self._real[name] if self._before.get(name, _UNSET) is value else value


def _free_to_rebind(reach: Reach) -> set[int]:
    """The functions that can have globals of their own: they share no name with another function that assigns to it."""

    def keys(function: FunctionType, *, stored_only: bool) -> set[tuple[int, str]]:
        names = names_in(function.__code__)
        return {(id(function.__globals__), name) for name in (*names.stored, *(() if stored_only else names.variables))}

    functions = reach.functions.values()
    users = Counter(key for function in functions for key in keys(function, stored_only=False))
    contested = {key for function in functions for key in keys(function, stored_only=True) if users[key] > 1}
    return {id(function) for function in functions if contested.isdisjoint(keys(function, stored_only=False))}


def _is_mutable_data(cls: type) -> bool:
    return issubclass(cls, (dict, list, set)) or is_plain_object(cls)


@contextmanager
def globals_restored(reach: Reach) -> Iterator[None]:
    """Undo the assignments that the user's functions make by ``global``."""
    functions = reach.functions.values()
    places = [(function.__globals__, name) for function in functions for name in names_in(function.__code__).stored]
    before = [namespace.get(name, _UNSET) for namespace, name in places]
    try:
        yield
    finally:
        for (namespace, name), value in zip(places, before):
            if value is _UNSET:
                namespace.pop(name, None)
            else:
                namespace[name] = value
