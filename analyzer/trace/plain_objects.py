"""Tell the objects that are no more than their attributes from those that stand for something, such as a file."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections import OrderedDict, deque
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.trace.torch_internals.objects import UNCOPIED_PACKAGES

CONSTANTS = frozenset(
    {int, float, bool, complex, str, bytes, type(None), type, range, slice, frozenset, types.BuiltinFunctionType}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
CACHED_FUNCTION = type(functools.cache(len))
cached_by_class: Any = functools.lru_cache(maxsize=1024)
# Most of the standard library's objects stand for something. These packages hold plain data, or are named as the home
# of classes that are made at run time.
_PLAIN_PACKAGES = ("types", "argparse", "collections", "abc", "dataclasses", "builtins", "__main__")
_NEVER_PLAIN = (nn.Module, Tensor, type, enum.Enum, types.ModuleType, tuple, functools.partial)
_HEAP_TYPE = 1 << 9


def is_irreplaceable(cls: type) -> bool:
    """Whether instances are known by their identity, or belong to a package that keeps state outside them."""
    packages = (*UNCOPIED_PACKAGES, "sympy", "accelerate.utils.offload")
    return issubclass(cls, (type, enum.Enum, types.ModuleType)) or str(cls.__module__).startswith(packages)


@cached_by_class
def is_plain_object(cls: type) -> bool:
    """Whether an instance is no more than its attributes. Python's own containers are not counted among these."""
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, _NEVER_PLAIN) or cls in (OrderedDict, deque) or is_irreplaceable(cls) or package == "numpy":
        return False
    if is_default_dict(cls) or (package in sys.stdlib_module_names and package not in _PLAIN_PACKAGES):
        return False
    return bool(cls.__flags__ & _HEAP_TYPE) or cls is types.SimpleNamespace


def is_default_dict(cls: type) -> bool:
    return hasattr(cls, "default_factory") and issubclass(cls, dict)


@cached_by_class
def slots_of(cls: type) -> list[Any]:
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [item for base in owners for item in vars(base).values() if isinstance(item, types.MemberDescriptorType)]
