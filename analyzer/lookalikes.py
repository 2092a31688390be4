"""Errors for calls that were written for thop or ptflops, whose functions have the same names as two of ours."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Lookalike(NamedTuple):
    """Another library's function. Each sign of a call meant for it is one that ours would fail on in any case."""

    library: str
    keywords: frozenset[str]  # those that our function lacks
    has_their_positionals: Callable[[tuple], bool]


def _has_thop_positionals(args: tuple) -> bool:
    """thop's third argument has classes for keys, where ours has names. Ours has no fourth."""
    third = args[2] if len(args) > 2 and isinstance(args[2], Mapping) else {}
    return len(args) > 3 or any(isinstance(key, type) for key in third)


def _has_ptflops_positionals(args: tuple) -> bool:
    """ptflops has a flag after the shape, where ours has ``inputs``, which cannot be given together with a shape."""
    return len(args) > 5 or (len(args) > 2 and args[1] is not None and isinstance(args[2], bool))


THOP = Lookalike(
    "thop",
    frozenset("custom_ops verbose ret_layer_info report_missing stride min_cells".split()),
    _has_thop_positionals,
)
PTFLOPS = Lookalike(
    "ptflops",
    frozenset(
        """input_res print_per_layer_stat as_strings input_constructor ost verbose ignore_modules custom_modules_hooks
        backend flops_units param_units output_precision backend_specific_config""".split()
    ),
    _has_ptflops_positionals,
)


def mistaken_for(lookalike: Lookalike) -> Callable[[Function], Function]:
    """Have a call that was written for the other library raise a TypeError with the import that it needs."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if mistake := _mistake(lookalike, args, kwargs) or _unpacking(inspect.currentframe()):
                name, library = function.__name__, lookalike.library
                raise TypeError(
                    f"analyzer.{name}() {mistake}. For {library}'s function of that name, write: "
                    f"from analyzer.{library} import {name}"
                )
            return function(*args, **kwargs)

        return cast(Function, checked)

    return decorate


def _mistake(lookalike: Lookalike, args: tuple, kwargs: Mapping[str, Any]) -> str | None:
    if theirs := [name for name in kwargs if name in lookalike.keywords]:
        return f"does not take {', '.join(theirs)}"
    return "does not take these positional arguments" if lookalike.has_their_positionals(args) else None


def _unpacking(frame: FrameType | None) -> str | None:
    """The arguments of ``macs, params = profile(model, inputs=(x,))`` suit both functions, so only the caller's next
    instruction tells them apart. Left alone, that line would end in "too many values to unpack".
    """
    caller = frame and frame.f_back
    if caller is None:
        return None
    following = next((step for step in dis.get_instructions(caller.f_code) if step.offset > caller.f_lasti), None)
    if following is not None and following.opname == "UNPACK_SEQUENCE" and following.arg in (2, 3):
        return f"returns a dict, which does not unpack into {following.arg} values"
    return None
