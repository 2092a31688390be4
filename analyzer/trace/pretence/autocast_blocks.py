"""Notice ``torch.autocast("cuda")``, also where torch has turned it off for want of a GPU.

Torch decides that when the block's object is made, and keeps no record of what was asked. An object from before the
analysis, around it or as a decorator, is therefore judged by the source code that made it.
"""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import linecache
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from types import FrameType, MethodType
from typing import Any, NamedTuple

import torch

from analyzer.trace.isolation.patches import Patch, PatchSet
from analyzer.trace.torch_internals.clues import decorated_by_autocast, is_library_code, stack
from analyzer.trace.torch_internals.gpu_state import is_enabled, open_autocast_blocks

_ASKED = "asked_to_be_enabled"  # an attribute of the blocks that were made under our watch, which copies keep
_SIGNATURE = inspect.signature(torch.autocast.__init__)
_NO_BLOCK = "no block"
_has_gpu = torch.cuda.is_available  # the function itself, which a pretence replaces


class _Watcher(NamedTuple):
    on_request: Callable[[], None]
    on_doubt: Callable[[], None]


def watching_autocast(
    on_request: Callable[[], None] = lambda: None, on_doubt: Callable[[], None] = lambda: None
) -> AbstractContextManager[None]:
    """CUDA's autocast works in this block.

    ``on_request`` is called when the code is about to turn it on, and ``on_doubt`` when that may have been meant.
    """
    return _PATCHES.applied(_Watcher(on_request, on_doubt))


def _make(watcher: _Watcher, original: Any, *args: Any, **kwargs: Any) -> None:
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.arguments["device_type"] == "cuda" and not _has_gpu():
        setattr(args[0], _ASKED, bool(bound.arguments["enabled"]))
        bound.arguments["enabled"] = False  # as torch would have it, but with no warning
    original(*bound.args, **bound.kwargs)


def _enter(watcher: _Watcher, original: Any, block: Any) -> Any:
    is_on = block.device == "cuda" and _is_meant_to_be_on(block)
    if is_on is None:
        watcher.on_doubt()
    if not is_on:
        return original(block)
    watcher.on_request()
    entered = original(block)
    torch.set_autocast_enabled("cuda", True)
    return entered


def _is_meant_to_be_on(block: Any) -> bool | None:
    if is_enabled(block) or hasattr(block, _ASKED) or _has_gpu():
        return is_enabled(block) or getattr(block, _ASKED, False)
    if (function := decorated_by_autocast()) is not None:
        with suppress(OSError, TypeError, SyntaxError, AttributeError):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
            switch = _switch_in(definition.decorator_list, inspect.unwrap(function).__globals__)
            return switch if isinstance(switch, bool) else None
    return None


def dropped_autocast() -> bool | None:
    """Whether the caller asked for CUDA's autocast around the analysis, in vain. None if that cannot be told."""
    if not open_autocast_blocks() or torch.is_autocast_enabled("cuda") or _has_gpu():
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
    blocks = _with_statements("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    around = (node for node in blocks if node.lineno <= frame.f_lineno <= (node.end_lineno or 0))
    return [item.context_expr for node in around for item in node.items]


@functools.lru_cache(maxsize=64)
def _with_statements(source: str) -> list[ast.With]:
    """Remembered, since parsing every file on the stack takes longer than a small analysis."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:
        return []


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
