"""Answer a model's ``import flash_attn`` with the stand-in.

The stand-in is never in ``sys.modules`` or on ``sys.meta_path``. Libraries look there to learn whether the package is
installed, and would then call on parts of it that the stand-in lacks. So the import statement itself is answered.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from analyzer.cli.models.flash import attention, padding
from analyzer.cli.models.flash.uses import Use, collecting
from analyzer.trace.torch_internals.modes import hide_from_dynamo

PACKAGE = "flash_attn"
_VERSION = "2.8.3"  # the release whose signatures the stand-in has
# These have attention of their own to fall back on, and some probe by trying the import.
_LIBRARIES = frozenset(
    "flash_attn accelerate deepspeed diffusers kernels peft timm torch torchao transformers xformers".split()
)


class _Module(ModuleType):
    def __init__(self, name: str, functions: Iterable[Callable[..., Any]]) -> None:
        super().__init__(name)
        vars(self).update({function.__name__: function for function in functions})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_lacks(f"{self.__name__}.{name}"))


@contextmanager
def flash_attn_provided(uses: set[Use]) -> Iterator[None]:
    """The real package is left to answer if it can be imported. What the stand-in is used for is added to ``uses``."""
    original = builtins.__import__

    @functools.cache
    def is_installed() -> bool:
        try:
            original(PACKAGE)
        except (ImportError, OSError):  # absent, or built for a CUDA that is not here
            return False
        return True

    def answer(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        if level == 0 and name.partition(".")[0] == PACKAGE:
            importer = str((globals or {}).get("__name__")).partition(".")[0]
            if importer not in _LIBRARIES and not is_installed():
                return _imported(name, fromlist or ())
        return original(name, globals, locals, fromlist, level)

    hide_from_dynamo(answer)  # or an export in the factory would try to trace its own imports
    builtins.__import__ = answer
    try:
        with collecting(uses):
            yield
    finally:
        builtins.__import__ = original


def _imported(name: str, wanted: Iterable[str]) -> ModuleType:
    """What ``__import__`` gives. A missing name is an ImportError, so that a model's own fallback for it works."""
    modules = _modules()
    if name not in modules:
        raise ModuleNotFoundError(_lacks(name), name=name)
    for member in wanted:
        if member != "*" and member not in vars(modules[name]):
            raise ImportError(_lacks(f"{name}.{member}"), name=name)
    return modules[name if wanted else PACKAGE]


@functools.cache
def _modules() -> dict[str, ModuleType]:
    package = _Module(PACKAGE, attention.FUNCTIONS)
    parts = {"flash_attn_interface": attention.FUNCTIONS, "bert_padding": padding.FUNCTIONS}
    children = {part: _Module(f"{PACKAGE}.{part}", functions) for part, functions in parts.items()}
    vars(package).update(children, __version__=_VERSION)
    return {module.__name__: module for module in (package, *children.values())}


def _lacks(name: str) -> str:
    return (
        f"flash_attn is not installed, and its stand-in has no {name}. It has the flash_attn_*_func functions, "
        "flash_attn_with_kvcache and bert_padding; use torch's own layers for the rest"
    )
