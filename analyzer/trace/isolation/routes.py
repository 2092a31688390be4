"""The ways by which a forward pass can reach objects outside its copy of the model."""

from __future__ import annotations

import dis
import gc
import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from analyzer.trace.plain_objects import CONSTANTS

# To read all their code would take seconds. The fake tensors of torch.export lead to the last three.
_KEEP_NO_MODELS = ("torch", "analyzer", "diffusers", "transformers", "sympy", "mpmath", "networkx")
_REGISTRIES = (list, set, deque, dict, weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary)


def modules_kept_by_classes(classes: set[type]) -> list[nn.Module]:
    """The modules in these classes' own collections, such as a list of all instances."""
    owners = {base for cls in classes for base in cls.__mro__ if not _is_library(base)}
    found: list[Any] = []
    for value in [value for cls in owners for value in vars(cls).values() if type(value) is not FunctionType]:
        if isinstance(value, _REGISTRIES):
            found += (*value, *value.values()) if isinstance(value, Mapping) else value
    kinds = {cls for cls in set(map(type, found)) if issubclass(cls, (nn.Module, weakref.ref))}
    found = (
        [item() if isinstance(item, weakref.ref) else item for item in found if type(item) in kinds] if kinds else []
    )
    return [item for item in found if isinstance(item, nn.Module)]


def reachable_from(roots: list[Any]) -> set[int]:
    """The ids of all that the code of these objects can get at. Of the globals, it can get at those that it names."""
    pending, reached = list(roots), dict[int, Any]()
    while pending:
        item = pending.pop()
        if (type(item) in CONSTANTS and type(item) is not type) or id(item) in reached:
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
            pending += (*gc.get_referents(item), type(item), vars(item) if isinstance(item, nn.Module) else None)
    return set(reached)


def _named_globals(function: FunctionType) -> list[Any]:
    """The globals that the function loads, and the attributes that it may take from those that are Python modules."""
    codes = [function.__code__]
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, CodeType)]
    loaded = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    attributes = {name for code in codes for name in code.co_names}
    found = [function.__globals__.get(name) for name in loaded] + [function.__globals__] * ("globals" in loaded)
    for value in found:
        if isinstance(value, ModuleType) and value.__name__ not in ("sys", "builtins"):
            known = set(map(id, found))
            found += [item for name, item in list(vars(value).items()) if name in attributes and id(item) not in known]
    return found


def _is_library(item: Any) -> bool:
    """For a class or a function. Classes that are made at run time may name abc as their home."""
    package = str(getattr(item, "__module__", "")).partition(".")[0]
    return package in _KEEP_NO_MODELS or (package in sys.stdlib_module_names and package != "abc")
