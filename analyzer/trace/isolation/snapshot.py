"""A shallow record of the user's own objects, to put back whatever a run changes in them.

Forward runs on a copy, but a class-level list of instances, a global or a cache can lead it to the originals.
"""

from __future__ import annotations

import functools
import gc
import itertools
import logging
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import is_, itemgetter, methodcaller
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import UninitializedTensorMixin

from analyzer.trace.isolation.copying import CONSTANTS, cached_by_class, is_plain_object, slots_of
from analyzer.trace.torch_internals.objects import HOOK_TABLES, MEMBER_TABLES

_tables_of = itemgetter(*MEMBER_TABLES, *HOOK_TABLES)
_flatten, _values = itertools.chain.from_iterable, methodcaller("values")
_CODE = CONSTANTS | {FunctionType, property, classmethod, staticmethod}
_UNSET = object()


class _Aspect(NamedTuple):
    """One way in which an object can change. ``read`` lists the objects that make up its present state."""

    read: Callable[[Any], list]
    write: Callable[[Any, list], object]


class Snapshot:
    """``others`` are all else that the modules and the inputs hold."""

    def __init__(self, modules: list[nn.Module], tensors: list[Tensor], others: list[Any]) -> None:
        self._loaded = len(sys.modules)
        self._seen = {*map(id, modules), *map(id, tensors)}
        self._saved: list[tuple[Any, _Aspect, list]] = []
        # Nearly all of a model is its modules' tables, most of them empty. They are recorded in bulk, for speed.
        classes = set(map(type, modules))
        attributes = list(map(vars, modules))
        tables = [*attributes, *_flatten(map(_tables_of, attributes)), *map(vars, tensors)]
        self._empty, self._tables = list(itertools.filterfalse(None, tables)), list(filter(None, tables))
        self._saved_tables = list(map(dict, self._tables))
        if any(map(_is_lazy_class, classes)):
            self._saved += [(item, _CLASS, [type(item)]) for item in (*modules, *tensors) if _is_lazy_class(type(item))]
        self._watch(others)
        classes = {base for cls in classes for base in cls.__mro__ if not _is_library(base)}
        self._saved += [(cls, _CLASS_ATTRIBUTES, _CLASS_ATTRIBUTES.read(cls)) for cls in classes]
        data = [
            value for cls in classes for key, value in vars(cls).items() if type(value) not in _CODE and key[:2] != "__"
        ]
        found = self._watch(data)
        self.class_tensors = [tensor for tensor in found if not isinstance(tensor, nn.Parameter)]

    def _watch(self, pending: list[Any]) -> list[Tensor]:
        """Record all that these objects lead to, and give the tensors among it."""
        tensors = []
        while pending:
            item = pending.pop()
            aspects, inside = _how_to_watch(type(item))
            if (aspects or inside) and id(item) not in self._seen:
                self._seen.add(id(item))
                self._saved += [(item, aspect, aspect.read(item)) for aspect in aspects]
                pending += [part for part in inside(item) if type(part) not in CONSTANTS] if inside else ()
                tensors += [item] * isinstance(item, Tensor)
        return tensors

    def restore(self, copies: list[nn.Module]) -> None:
        suspects = [*self._saved, *((table, _ENTRIES, []) for table in filter(None, self._empty))]
        tables, saved = self._tables, self._saved_tables
        now, before = _flatten(map(_values, tables)), _flatten(map(_values, saved))
        if list(map(len, tables)) != list(map(len, saved)) or not all(map(is_, now, before)):
            suspects += [(table, _ENTRIES, _ENTRIES.read(old)) for table, old in zip(tables, saved)]
        changed = [(item, aspect, old) for item, aspect, old in suspects if self._is_change(aspect.read(item), old)]
        if changed and threading.active_count() > 1:  # what the copies have no way to reach is another thread's doing
            reachable = _reachable_from(copies)
            changed = [entry for entry in changed if id(entry[0]) in reachable]
        for item, aspect, old in changed:
            aspect.write(item, old)

    def _is_change(self, now: list, before: list) -> bool:
        """An equal number is none. Nor is a class or function that an import during the run has registered."""
        if len(now) == len(before) and all(map(is_, now, before)):
            return False
        if len(sys.modules) > self._loaded:
            old = set(map(id, before))
            if any(isinstance(value, (type, FunctionType)) and id(value) not in old for value in now[len(now) // 2 :]):
                return False
        same = (a is b or (type(a) is type(b) and type(a) in (int, bytes) and a == b) for a, b in zip(now, before))
        return len(now) != len(before) or not all(same)


def _write_entries(table: Any, saved: list) -> None:
    """By the base class's methods, since a subclass may forbid changes, and with no moment at which it is empty."""
    base: Any = next((cls for cls in (OrderedDict, dict) if isinstance(table, cls)), type(table))
    keys, values = saved[: len(saved) // 2], saved[len(saved) // 2 :]
    for key in set(table) - set(keys):
        base.__delitem__(table, key)
    if not all(map(is_, table, keys)):  # a key was removed or moved
        base.clear(table)
    for key, value in zip(keys, values):
        base.__setitem__(table, key, value)


def _write_items(items: Any, saved: list) -> None:
    items.clear()
    (items.extend if hasattr(items, "extend") else items.update)(saved)


def _write_class_attributes(cls: type, saved: list) -> None:
    before = dict(zip(saved, saved[len(saved) // 2 :]))
    for name in vars(cls).keys() - before.keys():
        type.__delattr__(cls, name)
    for name, value in before.items():
        if vars(cls).get(name, _UNSET) is not value:
            type.__setattr__(cls, name, value)


def _read_slots(item: Any) -> list:
    return [getattr(item, slot.__name__, _UNSET) for slot in slots_of(type(item))]


def _write_slots(item: Any, saved: list) -> None:
    for slot, value in zip(slots_of(type(item)), saved):
        with suppress(AttributeError):
            slot.__delete__(item) if value is _UNSET else slot.__set__(item, value)


def _write_array(array: Any, saved: list) -> None:
    array[...] = sys.modules["numpy"].frombuffer(saved[0], array.dtype).reshape(array.shape)


_ENTRIES = _Aspect(lambda table: [*table, *table.values()], _write_entries)
_ITEMS = _Aspect(list, _write_items)
_CLASS_ATTRIBUTES = _Aspect(lambda cls: [*vars(cls), *vars(cls).values()], _write_class_attributes)
_SLOTS = _Aspect(_read_slots, _write_slots)
_CLASS = _Aspect(lambda item: [type(item)], lambda item, saved: object.__setattr__(item, "__class__", saved[0]))
_ARRAY = _Aspect(lambda array: [] if array.dtype.hasobject else [array.tobytes()], _write_array)
_CACHE = _Aspect(lambda function: [function.cache_info().misses], lambda function, _: function.cache_clear())


def _is_lazy_class(cls: type) -> bool:
    """A lazy layer and its parameters change their classes when they first run."""
    return issubclass(cls, (nn.modules.lazy.LazyModuleMixin, UninitializedTensorMixin))


def _attributes(item: Any) -> list:
    return [item.__dict__] if hasattr(item, "__dict__") else []


@cached_by_class
def _how_to_watch(cls: type) -> tuple[tuple[_Aspect, ...], Callable[[Any], Iterable] | None]:
    """How an instance can change, and a function that gives what it leads to."""
    if cls in CONSTANTS:
        return (), None
    if issubclass(cls, (Tensor, nn.Module, threading.local)):
        return (_CLASS,) * _is_lazy_class(cls), _attributes
    if issubclass(cls, (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)):
        own = _attributes if issubclass(cls, dict) and cls not in (dict, OrderedDict) else lambda _: ()
        return (_ENTRIES,), lambda table: (*table.values(), *own(table))
    if issubclass(cls, (list, set, deque, weakref.WeakSet)):
        return (_ITEMS,), list
    if issubclass(cls, (tuple, weakref.ref)):
        return (), list if issubclass(cls, tuple) else lambda reference: [reference()]
    if cls is type(functools.cache(len)):
        return (_CACHE,), None
    if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        return (_ARRAY,), None
    if is_plain_object(cls):
        return (_SLOTS,) * bool(slots_of(cls)), lambda item: (*_attributes(item), *_read_slots(item))
    return (), None


def _is_library(item: Any) -> bool:
    package = str(getattr(item, "__module__", "")).partition(".")[0]
    return package in ("torch", "analyzer") or (package in sys.stdlib_module_names and package != "abc")


def _reachable_from(roots: list[Any]) -> set[int]:
    """The ids of all that the code of these objects can get at. Of the globals, it can get at those that it names."""
    pending, reached = list(roots), dict[int, Any]()
    while pending:
        item = pending.pop()
        if type(item) in CONSTANTS - {type} or id(item) in reached:
            continue
        reached[id(item)] = item
        if isinstance(item, FunctionType):
            pending += (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item))
            pending += () if _is_library(item) else _named_globals(item)
        elif isinstance(item, weakref.ref):
            pending.append(item())
        elif isinstance(item, type):
            pending += () if _is_library(item) else (*vars(item).values(), *item.__bases__)
        elif not isinstance(item, (ModuleType, FrameType, logging.Logger, threading.Thread)):
            pending += (
                *gc.get_referents(item),
                type(item),
                *(_attributes(item) if _how_to_watch(type(item))[1] else ()),
            )
    return set(reached)


def _named_globals(function: FunctionType) -> list[Any]:
    codes, names, homes = [function.__code__], set[str](), [function.__globals__]
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, CodeType)]
        names.update(code.co_names, (item for item in code.co_consts if isinstance(item, str)))
    found: dict[int, Any] = {}
    for home in homes:
        for value in (home[name] for name in names & home.keys()):
            if isinstance(value, ModuleType) and id(value) not in found and value.__name__ not in ("sys", "builtins"):
                homes.append(vars(value))
            found[id(value)] = value
    return list(found.values())
