"""A structural copy of a model and its inputs: new modules, containers and objects, around tensors of our choosing.

The model's Python runs on the copy, so whatever it caches, registers or rebinds is thrown away with it.
"""

from __future__ import annotations

import copy
import enum
import functools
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
from analyzer.trace import scripted

_ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, type(None), type, range, slice, frozenset, types.BuiltinFunctionType}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
_LINKS = (types.FunctionType, types.MethodType, functools.partial, weakref.ref, *weakref.ProxyTypes)
# The standard library's objects are handles to something, but for these, which classes made at run time claim.
_PLAIN_HOLDERS = ("types", "argparse", "collections", "abc", "dataclasses", "builtins", "__main__")
_SHARED_PACKAGES = ("torch.fx", "torch._", "torch.distributed.", "torch.export", "torch.utils._", "sympy")
_HEAP_TYPE = 1 << 9
_LINK_DEPTH = 4
_SEQUENCE_ITERATORS = frozenset({type(iter([0])), type(iter((0,))), type(iter(range(0)))})
# The hooks for state_dict are shared with the original: no forward pass registers one.
_HOOKS = tuple(name for name in vars(nn.Module()) if "ward" in name and "hooks" in name)
_STANDARD = frozenset(vars(nn.Module()))
_hooks_of = operator.itemgetter(*_HOOKS)
_empty_tables: Iterator[OrderedDict] = itertools.starmap(OrderedDict, itertools.repeat(()))


class Copier:
    """Copies values so that whatever was one object stays one object. Call ``finish`` before using the copies."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self.replace = replace
        self.whole = False  # refuse what a run would use up, rather than share it
        self.memo: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.functions: list[types.FunctionType] = []
        self._originals: list[Any] = []  # keeps the ids in the memo taken
        self._empty: list[tuple[nn.Module, nn.Module]] = []  # work lists, so that depth costs no stack
        self._unfilled: list[tuple[Any, Any]] = []
        self._links: list[tuple[Any, Any]] = []
        self._rules: dict[type, Callable[[Copier, Any], Any]] = {}

    def __call__(self, value: Any) -> Any:
        cls = type(value)
        if cls in _ATOMS:
            return value
        twin = self.memo.get(id(value))
        if twin is None:
            twin = self.memo[id(value)] = (self._rules.get(cls) or self._rule(cls))(self, value)
            self._originals.append(value)
        return twin

    def finish(self) -> None:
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
            if cls in _ATOMS:
                continue
            if isinstance(value, _LINKS):
                self._links.append((holder, key))
            else:
                holder[key] = self(value)

    def _rule(self, cls: type) -> Callable[[Copier, Any], Any]:
        self._rules[cls] = _choose_rule(cls)
        return self._rules[cls]

    def _module(self, module: nn.Module) -> nn.Module:
        twin = object.__new__(type(module))
        self._empty.append((module, twin))
        self.modules.append(twin)
        return twin

    def _fill_module(self, module: nn.Module, twin: nn.Module) -> None:
        """The hot path: most of a module is its three tables, and empty tables of hooks."""
        state = module.__dict__.copy()
        object.__setattr__(twin, "__dict__", state)
        memo = self.memo
        for name in ("_parameters", "_buffers", "_modules"):
            table = state[name] = state[name].copy()
            if table:
                for key, value in table.items():
                    if value is not None:
                        found = memo.get(id(value))
                        table[key] = self(value) if found is None else found
        if any(_hooks_of(state)):
            state.update(zip(_HOOKS, map(self, _hooks_of(state))))
        else:
            state.update(zip(_HOOKS, _empty_tables))
        state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"].copy()
        if not _STANDARD.issuperset(state):
            state.pop("_compiled_call_impl", None)  # what module.compile() left
            for key in state.keys() - _STANDARD:
                cls = type(value := state[key])
                if cls not in _ATOMS and (cls is not tuple or not _ATOMS.issuperset(map(type, value))):
                    self._unfilled.append((state, [(key, value)]))

    def _scripted(self, module: nn.Module) -> nn.Module:
        self.modules.append(twin := scripted.copy_of(module, self))
        return twin

    def _lazy(self, tensor: Any) -> Tensor:
        return type(tensor)(requires_grad=tensor.requires_grad, device=tensor.device, dtype=tensor.dtype)

    def _tensor(self, tensor: Tensor) -> Tensor:
        twin = self.replace(tensor)
        self.tensors.append(twin)
        if tensor.__dict__ and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            twin.__dict__.update(tensor.__dict__)
            self._unfilled.append((twin.__dict__, list(tensor.__dict__.items())))
        return twin

    def _dict(self, value: dict) -> dict:
        twin = value.copy()
        if twin:
            self._unfilled.append((twin, list(twin.items())))
        if type(value) is not OrderedDict and any(isinstance(key, (nn.Module, Tensor)) for key in twin):
            twin.update({self(key): item for key, item in value.items()})  # found under the original and its copy
        return twin

    def _list(self, value: Any) -> Any:
        twin = value.copy()
        self._unfilled.append((twin, list(enumerate(twin))))
        return twin

    def _set(self, value: set) -> set:
        return {self(item) if isinstance(item, (nn.Module, Tensor)) else item for item in value}

    def _tuple(self, value: tuple) -> tuple:
        if _ATOMS.issuperset(map(type, value)):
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
        base: Any = next(base for base in cls.__mro__ if base in (OrderedDict, dict, list, object))
        try:
            twin = base.__new__(_without_finalizer(cls) if hasattr(cls, "__del__") else cls)
        except TypeError:  # an extension type, with state that Python cannot see
            return value
        if base is list:
            list.extend(twin, map(self, list.__iter__(value)))
        elif base is not object:
            for key, item in base.items(value):
                base.__setitem__(twin, key, self(item))
        if hasattr(value, "__dict__") and value.__dict__ is not value:
            twin.__dict__.update(value.__dict__)
            self._unfilled.append((twin.__dict__, list(twin.__dict__.items())))
        elif hasattr(value, "__dict__"):  # a dict that serves as its own attributes
            twin.__dict__ = twin
        for slot in _slots(cls):
            try:
                slot.__set__(twin, self(slot.__get__(value)))
            except AttributeError:
                continue
        return twin

    def _generator(self, value: torch.Generator) -> torch.Generator:
        return torch.Generator(value.device).set_state(value.get_state())

    def _iterator(self, value: Any) -> Any:
        if type(value) in _SEQUENCE_ITERATORS:
            return copy.copy(value)
        if self.whole:
            raise AnalysisError(f"an input is a {type(value).__name__}, which the analysis would use up; pass a list")
        return value

    def _deep(self, value: Any) -> Any:
        return copy.deepcopy(value)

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
            if id(cell) not in self.memo and any(self._leads_to_copy(item, _LINK_DEPTH) for item in _parts(cell)):
                self.memo[id(cell)] = types.CellType()
                unfilled.append(cell)
            cells.append(self.memo.get(id(cell), cell))
        twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(cells))
        self.memo[id(function)] = twin  # before its cells, one of which may hold the function itself
        for cell in unfilled:
            self.memo[id(cell)].cell_contents = self(cell.cell_contents)
        twin.__defaults__ = tuple(map(self._linked, function.__defaults__ or ())) or None
        twin.__kwdefaults__ = {key: self._linked(item) for key, item in (function.__kwdefaults__ or {}).items()}
        return twin

    def _linked(self, value: Any) -> Any:
        return self(value) if self._leads_to_copy(value, _LINK_DEPTH) else value

    def _leads_to_copy(self, value: Any, depth: int) -> bool:
        cls = type(value)
        if cls in _ATOMS:
            return False
        if issubclass(cls, nn.Module) or self.memo.get(id(value), value) is not value:
            return True
        return depth > 0 and any(self._leads_to_copy(part, depth - 1) for part in _parts(value))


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
    return list(getattr(value, "__dict__", {}).values()) if _choose_rule(type(value)) is Copier._object else []


def _is_constant(value: Any) -> bool:
    """Whether this is a named constant, such as a sentinel, that code may compare with ``is``."""
    cls = type(value)
    if isinstance(value, (dict, list)) or not _ATOMS.issuperset(map(type, getattr(value, "__dict__", {}).values())):
        return False
    homes = (vars(cls), getattr(sys.modules.get(cls.__module__), "__dict__", {}))
    return any(item is value and name.isupper() for home in homes for name, item in list(home.items()))


@functools.lru_cache(maxsize=256)
def _without_finalizer(cls: type) -> type:
    """Or the end of the copy would close what the original still uses."""
    return type(cls)(cls.__name__, (cls,), {"__del__": lambda self: None, "__slots__": ()})


def _slots(cls: type) -> list[Any]:
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [item for base in owners for item in vars(base).values() if isinstance(item, types.MemberDescriptorType)]


_BUILT_IN_RULES: dict[type, Callable[[Copier, Any], Any]] = {
    dict: Copier._dict,
    OrderedDict: Copier._dict,
    list: Copier._list,
    deque: Copier._list,
    set: Copier._set,
    tuple: Copier._tuple,
    torch.Generator: Copier._generator,
    random.Random: Copier._deep,
    bytearray: Copier._deep,
}


def _choose_rule(cls: type) -> Callable[[Copier, Any], Any]:
    if cls in _BUILT_IN_RULES:
        return _BUILT_IN_RULES[cls]
    module = str(cls.__module__)
    package = module.partition(".")[0]
    if issubclass(cls, nn.Module):
        return Copier._scripted if scripted.is_script_class(cls) else Copier._module
    if issubclass(cls, Tensor):
        return Copier._lazy if issubclass(cls, nn.parameter.UninitializedTensorMixin) else Copier._tensor
    if issubclass(cls, _LINKS):
        return Copier._link
    if issubclass(cls, (type, enum.Enum, types.ModuleType)) or module.startswith(_SHARED_PACKAGES):
        return Copier._share
    if issubclass(cls, tuple):
        return Copier._tuple
    if hasattr(cls, "default_factory") and issubclass(cls, dict):
        return Copier._dict
    if package == "numpy":
        return Copier._deep if cls.__name__ in ("ndarray", "Generator", "RandomState") else Copier._share
    if cls is types.SimpleNamespace:
        return lambda copier, value: cls(**{key: copier(item) for key, item in vars(value).items()})
    standard = package in sys.stdlib_module_names and package not in _PLAIN_HOLDERS
    if issubclass(cls, Iterator) and package in ("builtins", "itertools"):
        return Copier._iterator
    if standard or not cls.__flags__ & _HEAP_TYPE:
        return Copier._share  # a lock, logger, file or the like: a second one would not be the same thing
    return Copier._object
