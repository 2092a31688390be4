"""A shallow record of the user's modules and inputs, to put back whatever a run changes in them.

Forward runs on a copy, but a class-level list of instances or a global can lead it to the originals.
"""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import is_, itemgetter, methodcaller
from types import CellType
from typing import Any, NamedTuple

from torch import Tensor, nn

from analyzer.trace.isolation.routes import modules_kept_by_classes, reachable_from
from analyzer.trace.plain_objects import CONSTANTS, cached_by_class, is_plain_object, slots_of
from analyzer.trace.torch_internals.objects import HOOK_TABLES, MEMBER_TABLES

_tables_of = itemgetter(*MEMBER_TABLES, *HOOK_TABLES)
_flatten, _values = itertools.chain.from_iterable, methodcaller("values")
_UNSET = object()


class _Aspect(NamedTuple):
    """One way in which an object can change. ``read`` lists the objects that make up its present state."""

    read: Callable[[Any], list]
    write: Callable[[Any, list], object]


class Snapshot:
    """``others`` are all else that the modules and the inputs hold. A callable may write to the tensors among them."""

    def __init__(
        self, modules: list[nn.Module], tensors: list[Tensor], others: list[Any], *, backs_up_others: bool = False
    ) -> None:
        self._threads = threading.active_count()
        self._seen = {*map(id, modules), *map(id, tensors)}
        self._saved: list[tuple[Any, _Aspect, list]] = []
        # Nearly all of a model is its modules' tables, most of them empty. They are recorded in bulk, for speed.
        self._objects = [*modules, *tensors]
        self._classes = list(map(type, self._objects))  # a lazy layer, for one, changes its class when it first runs
        attributes = list(map(vars, modules))
        tables = [*attributes, *_flatten(map(_tables_of, attributes)), *map(vars, tensors)]
        self._empty, self._tables = list(itertools.filterfalse(None, tables)), list(filter(None, tables))
        self._saved_tables = list(map(dict, self._tables))
        beside = self._watch(others)
        # A list of instances has those of other models too. Their tensors have no twins, and so need a backup.
        found = self._watch(modules_kept_by_classes(set(self._classes[: len(modules)])))
        found += beside if backs_up_others else []
        self.bystanders = [tensor for tensor in found if not isinstance(tensor, nn.Parameter)]

    def _watch(self, pending: list[Any]) -> list[Tensor]:
        """Record all that these objects lead to, and give the tensors among it."""
        tensors: list[Tensor] = []
        while pending:
            item = pending.pop()
            aspects, inside = _how_to_watch(type(item))
            if (aspects or inside) and id(item) not in self._seen:
                self._seen.add(id(item))
                self._saved += [(item, aspect, aspect.read(item)) for aspect in aspects]
                pending += [part for part in inside(item) if type(part) not in CONSTANTS] if inside else ()
                tensors += [item] if isinstance(item, Tensor) else ()
        return tensors

    def changes(self) -> list[tuple[Any, _Aspect, list]]:
        """Each object that is not as it was, with the way in which it differs and its state before."""
        suspects = [*self._saved, *((table, _ENTRIES, []) for table in filter(None, self._empty))]
        tables, saved = self._tables, self._saved_tables
        now, before = _flatten(map(_values, tables)), _flatten(map(_values, saved))
        if list(map(len, tables)) != list(map(len, saved)) or not all(map(is_, now, before)):
            suspects += [(table, _ENTRIES, _ENTRIES.read(old)) for table, old in zip(tables, saved)]
        if list(map(type, self._objects)) != self._classes:
            suspects += [(item, _CLASS, [cls]) for item, cls in zip(self._objects, self._classes)]
        return [(item, aspect, old) for item, aspect, old in suspects if _differ(aspect.read(item), old)]

    def restore(self, copies: list[Any]) -> None:
        changed = self.changes()
        # What the copies have no way to reach is another thread's doing. That thread may have ended meanwhile.
        if changed and max(self._threads, threading.active_count()) > 1:
            reachable = reachable_from(copies)
            changed = [entry for entry in changed if id(entry[0]) in reachable]
        for item, aspect, old in changed:
            aspect.write(item, old)


def _differ(now: list, before: list) -> bool:
    """By identity, but for an array's bytes, which are a new object at each reading."""
    if len(now) == len(before) == 1 and type(now[0]) is type(before[0]) is bytes:
        return now != before
    return len(now) != len(before) or not all(map(is_, now, before))


def _write_entries(table: Any, saved: list) -> None:
    """By the base class's methods, since a subclass may forbid changes."""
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


def _read_slots(item: Any) -> list:
    return [getattr(item, slot.__name__, _UNSET) for slot in slots_of(type(item))]


def _write_slots(item: Any, saved: list) -> None:
    for slot, value in zip(slots_of(type(item)), saved):
        with suppress(AttributeError):
            slot.__delete__(item) if value is _UNSET else slot.__set__(item, value)


def _read_cell(cell: CellType) -> list:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable has no value
        return []


def _write_cell(cell: CellType, saved: list) -> None:
    if saved:
        cell.cell_contents = saved[0]
    else:
        del cell.cell_contents


def _write_array(array: Any, saved: list) -> None:
    array[...] = sys.modules["numpy"].frombuffer(saved[0], array.dtype).reshape(array.shape)


_ENTRIES = _Aspect(lambda table: [*table, *table.values()], _write_entries)
_ITEMS = _Aspect(list, _write_items)
_SLOTS = _Aspect(_read_slots, _write_slots)
_CELL = _Aspect(_read_cell, _write_cell)
_CLASS = _Aspect(lambda item: [type(item)], lambda item, saved: object.__setattr__(item, "__class__", saved[0]))
_ARRAY = _Aspect(lambda array: [] if array.dtype.hasobject else [array.tobytes()], _write_array)


def _attributes(item: Any) -> list:
    return [item.__dict__] if hasattr(item, "__dict__") else []


@cached_by_class
def _how_to_watch(cls: type) -> tuple[tuple[_Aspect, ...], Callable[[Any], Iterable] | None]:
    """How an instance can change, and a function that gives what it leads to."""
    if issubclass(cls, (Tensor, nn.Module, threading.local)):
        return (_CLASS,), _attributes
    if issubclass(cls, (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)):
        own = _attributes if issubclass(cls, dict) and cls not in (dict, OrderedDict) else lambda _: ()
        return (_ENTRIES,), lambda table: (*table.values(), *own(table))
    if issubclass(cls, (list, set, deque, weakref.WeakSet)):
        return (_ITEMS,), list
    if cls is CellType:
        return (_CELL,), None
    if issubclass(cls, tuple):
        return (), list
    if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        return (_ARRAY,), None
    if is_plain_object(cls):
        return (_SLOTS,) if slots_of(cls) else (), lambda item: (*_attributes(item), *_read_slots(item))
    return (), None
