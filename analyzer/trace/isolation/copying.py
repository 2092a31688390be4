"""A structural copy of a model and its inputs: new modules, containers and objects, around tensors of our choosing.

The model's Python runs on the copy, so whatever it caches, registers or rebinds is thrown away with it.
"""

from __future__ import annotations

import array
import copy
import functools
import io
import itertools
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.errors import AnalysisError
from analyzer.trace.isolation.process import collected_warnings
from analyzer.trace.isolation.sharded import is_sharded_class, refuse_sharded_class
from analyzer.trace.plain_objects import (
    CACHED_FUNCTION,
    CONSTANTS,
    cached_by_class,
    is_default_dict,
    is_irreplaceable,
    is_plain_object,
    slots_of,
)
from analyzer.trace.tensors import is_wrapper, swap
from analyzer.trace.torch_internals import fsdp, objects, torchscript
from analyzer.trace.weights import bitsandbytes

_LINKS = (types.FunctionType, types.MethodType, functools.partial, weakref.ref, *weakref.ProxyTypes)
_BASES = (OrderedDict, dict, list, deque, set, types.SimpleNamespace, object)
_LINK_DEPTH = 4
_hooks_of = operator.itemgetter(*objects.CALL_HOOK_TABLES)
_empty_tables: Iterator[OrderedDict] = itertools.starmap(OrderedDict, itertools.repeat(()))


class Copier:
    """Copies values so that whatever was one object stays one object. ``twin`` gives each tensor's replacement."""

    def __init__(self, twin: Callable[[Tensor, bool], Tensor]) -> None:
        self._twin = twin
        self._in_inputs = False
        self.takes_sharded = False  # only a pass that sends nothing may
        self.fsdp_states: list[Any] = []
        self._memo: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.functions: list[types.FunctionType] = []
        self._original_modules: list[nn.Module] = []  # these three also keep the ids in the memo taken
        self._original_tensors: list[Tensor] = []
        self._original_others: list[Any] = []
        self._empty: list[tuple[nn.Module, nn.Module]] = []  # work lists, so that depth costs no stack
        self._unfilled: list[tuple[Any, Any]] = []
        self._links: list[tuple[Any, Any]] = []

    def copy_model(self, modules: list[nn.Module]) -> list[nn.Module]:
        twins = list(map(self, modules))
        self._finish()
        return twins

    def copy_inputs(self, inputs: Any) -> Any:
        self._in_inputs = True
        twin = self(inputs)
        self._finish()
        return twin

    def loose_tensors(self) -> list[Tensor]:
        """After ``copy_model``, the copies of the tensors that a callable leads to and that no module holds."""
        return []

    def originals(self) -> tuple[list[nn.Module], list[Tensor], list[Any]]:
        """All that the copy was made from."""
        return self._original_modules, self._original_tensors, self._original_others

    def __call__(self, value: Any) -> Any:
        cls = type(value)
        if cls in CONSTANTS:
            return value
        twin = self._memo.get(id(value))
        if twin is None:
            rule = _choose_rule(cls)
            twin = self._memo[id(value)] = rule(self, value)
            if rule is not Copier._tensor and rule is not Copier._module and rule is not Copier._sharded:
                self._original_others.append(value)
        return twin

    def _finish(self) -> None:
        while self._empty or self._unfilled or self._links:
            if self._empty:
                batch, self._empty = self._empty, []
                for module, twin in batch:
                    self._fill_module(module, twin)
            elif self._unfilled:
                self._fill(*self._unfilled.pop())
            else:  # last, since whether a closure is copied depends on what else was
                holder, key = self._links.pop()
                twin = self(holder[key])
                if twin is not holder[key]:
                    (OrderedDict if isinstance(holder, OrderedDict) else type(holder)).__setitem__(holder, key, twin)

    def _fill(self, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        """Replace the values in ``holder``, a shallow copy, with their own copies."""
        for key, value in items:
            cls = type(value)
            if cls in CONSTANTS:
                continue
            if isinstance(value, _LINKS):
                self._links.append((holder, key))
            else:
                holder[key] = self(value)

    def _fill_later(self, original: Any, holder: Any) -> None:
        """``holder`` is a shallow copy of the items or the attributes of ``original``."""
        self._unfilled.append((holder, entries_of(holder)))

    def _module(self, module: nn.Module) -> nn.Module:
        twin = object.__new__(type(module))
        self._empty.append((module, twin))
        self.modules.append(twin)
        self._original_modules.append(module)
        return twin

    def _fill_module(self, module: nn.Module, twin: nn.Module) -> None:
        """The hot path: most of a module is its three tables, and empty tables of hooks."""
        state = module.__dict__.copy()
        object.__setattr__(twin, "__dict__", state)
        memo = self._memo
        for name in objects.MEMBER_TABLES:
            table = state[name] = state[name].copy()
            if table:
                for key, value in table.items():
                    if value is not None:
                        found = memo.get(id(value))
                        if found is None:
                            plain = type(value) is nn.Parameter or type(value) is Tensor
                            found = memo[id(value)] = self._tensor(value) if plain else self(value)
                        table[key] = found
        if any(_hooks_of(state)):
            state.update(zip(objects.CALL_HOOK_TABLES, map(self, _hooks_of(state))))
        else:
            state.update(zip(objects.CALL_HOOK_TABLES, _empty_tables))
        state[objects.NON_PERSISTENT] = state[objects.NON_PERSISTENT].copy()
        if not objects.STANDARD_ATTRIBUTES.issuperset(state):
            state.pop(objects.CALL_OVERRIDE, None)  # what module.compile() left
            for key in state.keys() - objects.STANDARD_ATTRIBUTES:
                cls = type(value := state[key])
                if cls not in CONSTANTS and (cls is not tuple or not CONSTANTS.issuperset(map(type, value))):
                    self._unfilled.append((state, [(key, value)]))

    def _sharded(self, value: Any) -> Any:
        refuse_sharded_class(type(value), on_stand_ins=self.takes_sharded)
        if isinstance(value, Tensor):
            return self._tensor(value)
        twin, state = self._module(value), fsdp.state_of(value)
        self._memo[id(value)] = twin
        if id(state) not in self._memo:
            self.fsdp_states.append(self(state))
            for parameter in fsdp.parameters_of_state(state):
                if fsdp.gathers_another_form(parameter):
                    raise AnalysisError("a weight with an all-gather of its own, as in float8, cannot be analysed")
                self._memo[id(fsdp.registered(parameter))] = self(fsdp.shard_of(parameter))
        return twin

    def _fsdp_state(self, value: Any) -> Any:
        twin = object.__new__(type(value))
        twin.__dict__.update(fsdp.lasting_attributes(value))
        self._fill_later(value, twin.__dict__)
        return twin

    def _scripted(self, module: nn.Module) -> nn.Module:
        def copy_value(value: Any) -> Any:  # TorchScript converts a container when it is set, so it must be whole
            return swap(value, (Tensor, nn.Module), self)

        self.modules.append(twin := torchscript.copy_of(module, copy_value))
        return twin

    def _tensor(self, tensor: Tensor) -> Tensor:
        self._original_tensors.append(tensor)
        if tensor.__dict__ and bitsandbytes.is_bitsandbytes(type(tensor)):
            tensor = bitsandbytes.as_loaded(tensor)
            self._original_tensors.append(tensor)
        twin = self._twin(tensor, self._in_inputs)
        self.tensors.append(twin)
        if tensor.__dict__ and not is_wrapper(tensor):
            twin.__dict__.update(tensor.__dict__)
            self._unfilled.append((twin.__dict__, list(tensor.__dict__.items())))
        return twin

    def _dict(self, value: dict) -> dict:
        twin = value.copy()
        if twin:
            self._fill_later(value, twin)
        if type(value) is not OrderedDict and any(isinstance(key, (nn.Module, Tensor)) for key in twin):
            twin.update({self(key): item for key, item in value.items()})  # found under the original and its copy
        return twin

    def _list(self, value: Any) -> Any:
        twin = value.copy()
        self._fill_later(value, twin)
        return twin

    def _set(self, value: set) -> set:
        return {self(item) if isinstance(item, (nn.Module, Tensor)) else item for item in value}

    def _tuple(self, value: tuple) -> tuple:
        if CONSTANTS.issuperset(map(type, value)):
            return value
        items = [self(item) for item in value]
        try:
            return tuple.__new__(type(value), items)
        except TypeError:  # a structure sequence, such as torch.return_types.max
            return type(value)(items)

    def _object(self, value: Any) -> Any:
        cls: Any = type(value)
        if _is_constant(value):
            return value
        base: Any = next(base for base in cls.__mro__ if base in _BASES)
        try:
            twin = base.__new__(_without_finalizer(cls) if hasattr(cls, "__del__") else cls)
        except TypeError:  # an extension type, with state that Python cannot see
            return value
        if base is deque:
            deque.__init__(twin, map(self, value), value.maxlen)
        elif base is list or base is set:
            base.__init__(twin, map(self, base.__iter__(value)))
        elif issubclass(base, dict):
            for key, item in base.items(value):
                base.__setitem__(twin, key, self(item))
        if hasattr(value, "__dict__") and value.__dict__ is not value:
            twin.__dict__.update(value.__dict__)
            self._fill_later(value, twin.__dict__)
        elif hasattr(value, "__dict__"):  # a dict that serves as its own attributes
            twin.__dict__ = twin
        for slot in slots_of(cls):
            try:
                slot.__set__(twin, self(slot.__get__(value)))
            except AttributeError:
                continue
        return twin

    def _generator(self, value: torch.Generator) -> torch.Generator:
        return torch.Generator(value.device).set_state(value.get_state())

    def _iterator(self, value: Any) -> Any:
        """An iterator that can say where it stands is made anew at that place."""
        try:
            with collected_warnings():  # that itertools will stop saying it
                make, args, *state = value.__reduce__()
                twin = make(*map(self, args))
                if state and state[0] is not None:
                    twin.__setstate__(self(state[0]))
                return twin
        except TypeError:
            if not self._in_inputs:
                return _refusing(type(value).__name__)
        raise AnalysisError(f"an input is a {type(value).__name__}, which the analysis would use up; pass a list")

    def _deep(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except ValueError:  # a stream that is closed, and so cannot change
            return value

    def _copy_cached(self, value: Any) -> Any:
        """A cache around one of the model's own methods would run the original, and keep the run's tensors."""
        inner = self._linked(value.__wrapped__)
        return value if inner is value.__wrapped__ else functools.lru_cache(**value.cache_parameters())(inner)

    def _share(self, value: Any) -> Any:
        return value

    def _link(self, value: Any) -> Any:
        """A function, method or weak reference is rebuilt only where it leads to something that was copied."""
        if type(value) is types.FunctionType:
            self.functions.append(value)
        if not self._leads_to_copy(value, _LINK_DEPTH):
            return value
        if type(value) in weakref.ProxyTypes:
            return weakref.proxy(self(_parts(value)[0]))
        if isinstance(value, weakref.ref):
            return type(value)(self(value()))
        if isinstance(value, types.MethodType):
            return types.MethodType(self._linked(value.__func__), self._linked(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {key: self._linked(item) for key, item in value.keywords.items()}
            twin: Any = functools.partial(self._linked(value.func), *map(self._linked, value.args), **keywords)
        else:
            twin = self._function(value)
        twin.__dict__.update(value.__dict__)
        return twin

    def _function(self, function: Any) -> Any:
        cells, unfilled = [], []
        for cell in function.__closure__ or ():
            if id(cell) not in self._memo and any(self._leads_to_copy(item, _LINK_DEPTH) for item in _parts(cell)):
                self._memo[id(cell)] = types.CellType()
                unfilled.append(cell)
            cells.append(self._memo.get(id(cell), cell))
        twin = types.FunctionType(function.__code__, self._globals_for(function), function.__name__, None, tuple(cells))
        self._memo[id(function)] = twin  # before its cells, one of which may hold the function itself
        for cell in unfilled:
            self._memo[id(cell)].cell_contents = self(cell.cell_contents)
        twin.__defaults__ = tuple(map(self._linked, function.__defaults__ or ())) or None
        twin.__kwdefaults__ = {key: self._linked(item) for key, item in (function.__kwdefaults__ or {}).items()}
        return twin

    def _globals_for(self, function: types.FunctionType) -> dict[str, Any]:
        return function.__globals__

    def _linked(self, value: Any) -> Any:
        return self(value) if self._leads_to_copy(value, _LINK_DEPTH) else value

    def _leads_to_copy(self, value: Any, depth: int) -> bool:
        cls = type(value)
        if cls in CONSTANTS:
            return False
        if issubclass(cls, nn.Module) or self._memo.get(id(value), value) is not value:
            return True
        return depth > 0 and any(self._leads_to_copy(part, depth - 1) for part in _parts(value))


def entries_of(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _parts(value: Any) -> list[Any]:
    """What ``value`` refers to directly."""
    if type(value) in weakref.ProxyTypes:
        try:
            return [value.__repr__.__self__]
        except ReferenceError:
            return []
    if isinstance(value, types.CellType):
        try:
            return [value.cell_contents]
        except ValueError:
            return []
    if isinstance(value, types.FunctionType):
        closed = [item for cell in value.__closure__ or () for item in _parts(cell)]
        return [*closed, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    return list(getattr(value, "__dict__", {}).values()) if is_plain_object(type(value)) else []


def _refusing(kind: str) -> Iterator[Any]:
    raise AnalysisError(f"the model reads from a {kind} that it holds, which the analysis would use up; hold a list")
    yield


def _is_constant(value: Any) -> bool:
    """Whether this is a named constant, such as a sentinel, that code may compare with ``is``."""
    cls = type(value)
    if isinstance(value, (dict, list)) or not CONSTANTS.issuperset(map(type, getattr(value, "__dict__", {}).values())):
        return False
    homes = (vars(cls), getattr(sys.modules.get(cls.__module__), "__dict__", {}))
    return any(item is value and name.isupper() for home in homes for name, item in list(home.items()))


@functools.lru_cache(maxsize=256)
def _without_finalizer(cls: type) -> type:
    """Or the end of the copy would close what the original still uses."""
    return type(cls)(cls.__name__, (cls,), {"__del__": lambda self: None, "__slots__": ()})


_BUILT_IN_RULES: dict[type, Callable[[Copier, Any], Any]] = {
    dict: Copier._dict,
    OrderedDict: Copier._dict,
    list: Copier._list,
    deque: Copier._list,
    set: Copier._set,
    tuple: Copier._tuple,
    torch.Generator: Copier._generator,
    CACHED_FUNCTION: lambda copier, value: copier._copy_cached(value),
    **dict.fromkeys((random.Random, bytearray, array.array, io.StringIO, io.BytesIO), Copier._deep),
}


@cached_by_class
def _choose_rule(cls: type) -> Callable[[Copier, Any], Any]:
    if cls in _BUILT_IN_RULES:
        return _BUILT_IN_RULES[cls]
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, (nn.Module, Tensor)):
        if is_sharded_class(cls):
            return Copier._sharded
        if issubclass(cls, Tensor):
            return Copier._tensor
        return Copier._scripted if torchscript.is_script_class(cls) else Copier._module
    if issubclass(cls, _LINKS):
        return Copier._link
    if is_irreplaceable(cls):
        return Copier._fsdp_state if fsdp.kind_of_state(cls) else Copier._share
    if issubclass(cls, tuple):
        return Copier._tuple
    if is_default_dict(cls):
        return Copier._dict
    if package == "numpy":
        return Copier._deep if cls.__name__ in ("ndarray", "Generator", "RandomState") else Copier._share
    if issubclass(cls, Iterator) and package in ("builtins", "itertools"):
        return Copier._iterator
    if not is_plain_object(cls):
        return Copier._share  # a lock, logger, file or the like: a second one would not be the same thing
    return Copier._object
