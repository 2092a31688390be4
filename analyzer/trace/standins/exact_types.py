"""Find code that asks ``type(x) is torch.Tensor``. A stand-in fails that test, and nothing at run time shows it."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterable
from types import CodeType, FunctionType

from torch import nn

_CLASSES = ("Tensor", "Parameter")
_COMPARISONS = ("IS_OP", "COMPARE_OP")


def exact_type_test(modules: Iterable[nn.Module], functions: Iterable[FunctionType]) -> str | None:
    """The name of a method of these modules, or of one of these functions, that makes such a test."""
    found = itertools.chain(map(_in_class, set(map(type, modules))), (_in_code(item.__code__) for item in functions))
    return next(filter(None, found), None)


@functools.lru_cache(maxsize=1024)
def _in_class(cls: type) -> str | None:
    owners = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    methods = [item for base in owners for name, item in vars(base).items() if "forward" in name or name == "__call__"]
    return next(filter(None, (_in_code(item.__code__) for item in methods if isinstance(item, FunctionType))), None)


@functools.lru_cache(maxsize=4096)
def _in_code(code: CodeType) -> str | None:
    if "type" not in code.co_names:
        return None
    steps = itertools.pairwise(dis.get_instructions(code))
    return code.co_name if any(a.argval in _CLASSES and b.opname in _COMPARISONS for a, b in steps) else None
