"""Notice ``torch.autocast("cuda")``, also where torch has turned it off for want of a GPU.

Torch decides that when the block's object is made, and keeps no record of what was asked. An object from before the
analysis, around it or as a decorator, is therefore judged by the source code that made it.
"""

from __future__ import annotations

import ast
import gc
import inspect
import linecache
import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from types import FrameType, MethodType
from typing import Any

import torch

from analyzer.trace.pretence.patches import Patch, PatchSet
from analyzer.trace.torch_internals.clues import decorated_by_autocast, is_library_code, stack
from analyzer.trace.torch_internals.gpu_state import is_enabled, open_autocast_blocks

_asked_to_be_on: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # of those made under our watch
_SIGNATURE = inspect.signature(torch.autocast.__init__)


def watching_autocast(on_request: Callable[[], None]) -> AbstractContextManager[None]:
    """CUDA's autocast works in this block. ``on_request`` is called whenever the code is about to turn it on."""
    return _PATCHES.applied(on_request)


def _make(on_request: Any, original: Any, *args: Any, **kwargs: Any) -> None:
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.arguments["device_type"] == "cuda":
        _asked_to_be_on[args[0]] = bool(bound.arguments["enabled"])
        bound.arguments["enabled"] = False  # or torch would look for a GPU. It is turned on as it is entered.
    original(*bound.args, **bound.kwargs)


def _enter(on_request: Callable[[], None], original: Any, block: Any) -> Any:
    if block.device != "cuda" or not _is_meant_to_be_on(block):
        return original(block)
    on_request()
    entered = original(block)
    torch.set_autocast_enabled("cuda", True)
    return entered


def _is_meant_to_be_on(block: Any) -> bool:
    if is_enabled(block) or block in _asked_to_be_on:
        return is_enabled(block) or _asked_to_be_on[block]
    function = decorated_by_autocast()
    if function is None or torch.cuda.is_initialized():
        return False
    with suppress(OSError, TypeError, SyntaxError):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        return _switch_in(definition.decorator_list, {}) is True
    return False


def dropped_autocast() -> bool | None:
    """Whether the caller asked for CUDA's autocast around the analysis, in vain. None if that cannot be told."""
    if not open_autocast_blocks() or torch.is_autocast_enabled("cuda") or torch.cuda.is_available():
        return False
    for frame in stack():
        if not is_library_code(frame) and (items := _enclosing_with_items(frame)):
            switch = _switch_in(items, {**frame.f_globals, **frame.f_locals})
            if switch != _NO_BLOCK:
                return switch  # type: ignore[return-value]
    # There is no source, as at a prompt, or the block was entered in some other way.
    exits = (item for item in gc.get_referrers(torch.autocast.__exit__) if isinstance(item, MethodType))
    return None if any(getattr(item.__self__, "device", "") == "cuda" for item in exits) else False


def _enclosing_with_items(frame: FrameType) -> list[ast.expr]:
    """What the ``with`` statements around a frame's line enter, from the outermost in."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return []
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.With))
    around = (node for node in blocks if node.lineno <= frame.f_lineno <= (node.end_lineno or 0))
    return [item.context_expr for node in around for item in node.items]


_NO_BLOCK = "no block"


def _switch_in(expressions: Iterable[ast.expr], names: dict[str, Any]) -> bool | str | None:
    """The ``enabled`` of the last call of CUDA's autocast here. None if it takes more than a name or a constant."""
    for call in reversed([item for item in expressions if isinstance(item, ast.Call)]):
        if not (called := ast.unparse(call.func)).endswith("autocast"):
            continue
        is_old_form = "cuda.amp" in called or names.get(called) is torch.cuda.amp.autocast
        order = ("enabled",) if is_old_form else ("device_type", "dtype", "enabled")
        given = {**dict(zip(order, call.args)), **{str(keyword.arg): keyword.value for keyword in call.keywords}}
        device = "cuda" if is_old_form else _value_of(given.get("device_type"), names)
        if device == "cuda":
            switch = _value_of(given["enabled"], names) if "enabled" in given else True
            return None if switch is None else bool(switch)
    return _NO_BLOCK


def _value_of(node: ast.expr | None, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, names), node.attr, None)
    return node.value if isinstance(node, ast.Constant) else names.get(node.id) if isinstance(node, ast.Name) else None


def _patches() -> Iterator[Patch]:
    yield torch.autocast, "__init__", _make
    yield torch.autocast, "__enter__", _enter


_PATCHES = PatchSet(_patches)
