"""What a function's code names, and whose code it is."""

from __future__ import annotations

import dis
import functools
import site
import sys
import sysconfig
from collections import defaultdict
from types import CodeType
from typing import Any, NamedTuple

_LOADS, _STORES = ("LOAD_GLOBAL", "LOAD_NAME"), ("STORE_GLOBAL", "DELETE_GLOBAL")
_CONSTANT_LOADS, _ATTRIBUTE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT"), ("LOAD_ATTR", "LOAD_METHOD")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_OURS = ("analyzer", "handles")


class Names(NamedTuple):
    """Those of a function and of the functions that are defined inside it."""

    variables: tuple[str, ...]  # the globals and closure variables that it reads, in the order of the code
    stored: frozenset[str]  # the globals that it assigns to
    words: frozenset[str]  # all that may name an attribute or a key
    picks: dict[str, set[int | str]]  # what it takes from the names that it uses only as ``models[1]`` or ``pipe.vae``


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    codes = [code]
    for each in codes:
        codes += [item for item in each.co_consts if isinstance(item, CodeType)]
    steps = [step for each in codes for step in dis.get_instructions(each)]
    read = (
        step.argval
        for step in steps
        if step.opname in _LOADS or (step.opcode in dis.hasfree and step.argval in code.co_freevars)
    )
    stored = (step.argval for step in steps if step.opname in _STORES)
    words = (word for each in codes for word in (*each.co_names, *each.co_consts) if isinstance(word, str))
    return Names(tuple(dict.fromkeys((*read, *code.co_freevars))), frozenset(stored), frozenset(words), _picks(steps))


def _picks(steps: list[dis.Instruction]) -> dict[str, set[int | str]]:
    found: dict[str, set[Any]] = defaultdict(set)
    for load, second, third in zip(steps, steps[1:], (*steps[2:], steps[-1])):
        if load.opname in (*_LOADS, "LOAD_DEREF", *_ATTRIBUTE_LOADS):
            is_number = second.opname in _CONSTANT_LOADS and type(second.argval) is int
            is_index = is_number and (third.opname == "BINARY_SUBSCR" or third.argrepr == "[]")
            found[load.argval].add(second.argval if is_index or second.opname in _ATTRIBUTE_LOADS else None)
    return {name: picks for name, picks in found.items() if None not in picks}


def home_of(item: Any) -> str:
    """The name of the Python module that a function's code or a class is from. A decorator does not disguise it."""
    namespace = getattr(item, "__globals__", None)
    return str(item.__module__ if namespace is None else namespace.get("__name__"))


def is_library(module_name: str) -> bool:
    """Whether that Python module is installed, or is Python's or ours. All other code is the user's."""
    package = module_name.partition(".")[0]
    if package == "__main__":
        return False
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if package in _OURS or package == "torch":
        return True
    return str(file).startswith(_LIBRARY_FOLDERS) if file else package in sys.stdlib_module_names
