"""Find, without running it, the modules that a callable reaches, each under the user's own name for it.

The search may miss some, as when a name is computed. ``isolation/strays.py`` catches those as they run.
"""

from __future__ import annotations

import functools
import inspect
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.trace.callables.code import home_of, is_library, names_in
from analyzer.trace.plain_objects import CACHED_FUNCTION, CONSTANTS, is_plain_object, slots_of
from analyzer.trace.torch_internals.objects import CALL_HOOK_TABLES, STANDARD_ATTRIBUTES, children_of

_NO_PARTS = CONSTANTS - {type}
_USED_UP = (torch.Generator, random.Random, Iterator)  # a run changes these in ways that cannot be undone
_ALWAYS_RUN = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__enter__", "__exit__")


class Step(NamedTuple):
    """One name in a path such as ``pipe.unet``, and the object that it stands for."""

    name: str
    value: Any


Path = tuple[Step, ...]


class _Route(NamedTuple):
    """How the search came to a value."""

    path: Path = ()
    is_input: bool = False
    is_fixed: bool = False  # by a class or a Python module, which no copy replaces, so the code gets the original


class Reach:
    """All that ``function`` leads to, when it is called with these arguments.

    Of the user's own objects, classes and Python modules, the search takes only the attributes that the code names. So
    ``lambda x: self.model(x)`` does not reach ``self.teacher``. A ``thorough`` search takes them all.
    """

    def __init__(self, function: Any, args: tuple, kwargs: Mapping[str, Any], *, thorough: bool = False) -> None:
        self.function = function
        self.paths: dict[int, Path] = {}  # of each module and each free parameter, by its id, the nearest first
        self.functions: dict[int, FunctionType] = {}  # the user's
        self.optimizers: list[torch.optim.Optimizer] = []
        self.fixed: dict[int, Any] = {}  # what is reached by a fixed route
        self.variables: list[Any] = []  # the values of the variables that the user's code names, and its closure cells
        self.skipped: dict[int, set[Any]] = defaultdict(set)  # by an object's id, its attributes or keys not taken
        self._thorough = thorough
        self._own_package = _package_of(function)
        self._seen: dict[tuple[int, bool], Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)  # by a value's id, those of what refers to it
        self._words = set(_ALWAYS_RUN)
        self._learn_keys((*args, *kwargs.values()))
        self._pending: deque[tuple[Any, _Route]] = deque([(function, _Route())])
        # What no code has named yet, to be tried again when more is read: (how to follow, holder, name, value, route).
        self._unnamed: list[tuple[Callable[..., None], Any, Any, Any, _Route]] = []
        for name, value in _named_arguments(function, args, kwargs):
            self._pending.append((value, _Route((Step(name, value),), is_input=True)))
        self._search()
        self.leading = self._leading()

    def _learn_keys(self, values: Iterable[Any]) -> None:
        """A variable or an argument may hold the key, as in ``MODELS[name]``."""
        self._words.update(value for value in values if type(value) is str)

    def _search(self) -> None:
        while self._pending:
            while self._pending:
                value, route = self._pending.popleft()
                if (key := (id(value), route.is_fixed)) not in self._seen:
                    self._seen[key] = value
                    self._visit(value, route)
            unnamed, self._unnamed = self._unnamed, []
            for follow, *arguments in unnamed:
                follow(*arguments)
        for _, holder, name, _, _ in self._unnamed:
            self.skipped[id(holder)].add(name)

    def _leading(self) -> set[int]:
        """The ids of the objects that a run needs copies of, and of all that lead to one."""
        pending = [id(value) for value in self._seen.values() if _needs_copy(value)]
        found = set(pending)
        while pending:
            new = set(self._holders.get(pending.pop(), ())) - found
            found |= new
            pending += new
        return found

    def _follow(self, holder: Any, value: Any, route: _Route, name: Any = None) -> None:
        if type(value) not in _NO_PARTS:
            self._holders[id(value)].append(id(holder))
            path = route.path if name is None else (*route.path, Step(str(name), value))
            self._pending.append((value, route._replace(path=path)))

    def _follow_if_named(self, holder: Any, name: str, value: Any, route: _Route) -> None:
        if self._thorough or name in self._words:
            if isinstance(holder, (type, ModuleType)):
                self.variables.append(value)
            self._follow(holder, value, route, name)
        elif type(value) not in _NO_PARTS:
            self._unnamed.append((self._follow_if_named, holder, name, value, route))

    def _follow_if_picked(self, holder: Any, key: Any, module: nn.Module, route: _Route) -> None:
        """Code that uses a list only as ``models[1]``, or a pipeline only as ``pipe.vae``, reaches no other part."""
        name = route.path[-1].name if route.path else ""
        codes = (names_in(function.__code__) for function in self.functions.values())
        uses = [names.picks.get(name, {None}) for names in codes if name in names.words or name in names.variables]
        picks: set[Any] = set().union(*uses)
        if isinstance(holder, list):
            picks = {pick % len(holder) if type(pick) is int else None for pick in picks}
        parts = range(len(holder)) if isinstance(holder, list) else vars(holder)  # a method may use all of them
        if self._thorough or not picks or key in picks or any(pick not in parts for pick in picks):
            self._follow(holder, module, route, key)
        else:
            self._unnamed.append((self._follow_if_picked, holder, key, module, route))

    def _visit(self, value: Any, route: _Route) -> None:
        cls = type(value)
        if route.is_fixed:
            self.fixed[id(value)] = value
        if issubclass(cls, nn.Module):
            self.paths.setdefault(id(value), route.path or (Step("model", value),))
            self._visit_module(value)
        elif issubclass(cls, nn.Parameter) and not route.is_input:
            self.paths.setdefault(id(value), route.path)
        elif issubclass(cls, torch.optim.Optimizer):
            self.optimizers.append(value)  # and not its parameters, which may be of models that the code does not name
        elif cls is FunctionType:
            self._visit_function(value, route)
        elif cls is MethodType:
            self._follow(value, value.__self__, route)
            self._follow(value, value.__func__, route)
        elif issubclass(cls, functools.partial):
            self._follow(value, value.func, route)
            for name, argument in _named_arguments(value.func, value.args, value.keywords):
                self._follow(value, argument, route._replace(path=()), name)
        elif cls in (staticmethod, classmethod, CACHED_FUNCTION):
            self._follow(value, value.__wrapped__, route)
        elif cls in (property, functools.cached_property):
            self._follow(value, value.fget if cls is property else value.func, route)
        elif issubclass(cls, (type, ModuleType)):
            self._visit_namespace(value, route._replace(is_fixed=True))
        else:
            self._visit_items(value, route)
            if is_plain_object(cls):
                self._visit_attributes(value, route)

    def _visit_module(self, model: nn.Module) -> None:
        """A model's own code and hooks may share state with the callable, or call modules from outside."""
        pending = [model]
        while pending:
            module = pending.pop()
            state = vars(module)
            hooks = [hook for table in CALL_HOOK_TABLES if state.get(table) for hook in _values_of(state[table])]
            own = [state[name] for name in state.keys() - STANDARD_ATTRIBUTES if type(state[name]) is FunctionType]
            for code in (type(module), *hooks, *own):
                if not isinstance(getattr(code, "__self__", None), nn.Module):
                    self._follow(module, code, _Route())
            for child in children_of(module).values():
                if child is not None and (id(child), False) not in self._seen:
                    self._seen[id(child), False] = child
                    pending.append(child)

    def _visit_function(self, function: FunctionType, route: _Route) -> None:
        code, names = function.__code__, names_in(function.__code__)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        found = {name: _content(cell) for name, cell in cells.items()}
        if not self._is_users(home_of(function)):  # a decorator's wrapper, whose names mean nothing to the user
            for value in found.values():
                if callable(value) and not isinstance(value, type):
                    self._follow(function, value, route)
            return
        self.functions[id(function)] = function
        self._words |= names.words
        found = {name: found[name] if name in found else function.__globals__.get(name) for name in names.variables}
        parameters = code.co_varnames[: code.co_argcount]
        found.update(zip(reversed(parameters), reversed(function.__defaults__ or ())), **function.__kwdefaults__ or {})
        self.variables += (*found.values(), *cells.values())
        self._learn_keys(found.values())
        for name, value in found.items():
            self._follow(function, value, route._replace(path=()), name)

    def _visit_namespace(self, owner: Any, route: _Route) -> None:
        is_class = isinstance(owner, type)
        for each in owner.__mro__ if is_class else (owner,):
            if self._is_users(home_of(each) if is_class else each.__name__):
                for name, value in list(vars(each).items()):
                    self._follow_if_named(owner, name, value, route)

    def _visit_items(self, value: Any, route: _Route) -> None:
        cls = type(value)
        if issubclass(cls, dict):
            items = list(dict.items(value))
            # MODELS["small"] does not reach the other models, and CONFIG["lr"] reaches none.
            is_picked_from = any(key in self._words for key, _ in items)
            for key, item in items:
                if is_picked_from and isinstance(item, nn.Module):
                    self._follow_if_named(value, key, item, route)
                else:
                    self._follow(value, item, route, key)
        elif issubclass(cls, (list, tuple, deque, set)) and not _NO_PARTS.issuperset(map(type, value)):
            for name, item in zip(getattr(cls, "_fields", range(len(value))), value):
                if cls is list and isinstance(item, nn.Module):
                    self._follow_if_picked(value, name, item, route)
                else:
                    self._follow(value, item, route, name)

    def _visit_attributes(self, value: Any, route: _Route) -> None:
        cls = type(value)
        homes = [home_of(base) for base in cls.__mro__]
        # A library's code is not read, so it may use any attribute.
        is_read = all(self._is_users(home) or home.partition(".")[0] in sys.stdlib_module_names for home in homes)
        for name, item in list(getattr(value, "__dict__", {}).items()):
            if is_read:
                self._follow_if_named(value, name, item, route)
            elif isinstance(item, nn.Module):
                self._follow_if_picked(value, name, item, route)
            else:
                self._follow(value, item, route, name)
        for slot in slots_of(cls):
            with suppress(AttributeError):
                self._follow(value, slot.__get__(value), route, slot.__name__)
        self._follow(value, cls, route)

    def _is_users(self, module_name: str) -> bool:
        return module_name.partition(".")[0] == self._own_package or not is_library(module_name)


def _package_of(function: Any) -> str | None:
    """The installed package of a plain function that is analysed, which is then read as the user's code is."""
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    package = home_of(function).partition(".")[0] if type(function) is FunctionType else None
    return None if package == "torch" or package in sys.stdlib_module_names else package


def _needs_copy(value: Any) -> bool:
    cls = type(value)
    if cls is CACHED_FUNCTION:  # or the run would leave its own modules and tensors in the cache
        return not value.cache_info().currsize and not is_library(home_of(value))
    return issubclass(cls, (nn.Module, Tensor, torch.optim.Optimizer, *_USED_UP)) or cls.__module__.startswith(
        "numpy.random"
    )


def _named_arguments(function: Any, args: tuple, kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each argument with the name of its parameter."""
    try:
        return list(inspect.signature(function).bind_partial(*args).arguments.items()) + list(kwargs.items())
    except (TypeError, ValueError):  # a built-in has no signature, and a wrong call is the run's to report
        return [("args", args), *kwargs.items()]


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _values_of(table: Any) -> Iterable[Any]:
    return table.values() if isinstance(table, dict) else ()
