"""Errors for calls that were written for thop or ptflops, whose functions have the same names as two of ours."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Lookalike(NamedTuple):
    """Another library's function. Each sign of a call meant for it is one that ours would fail on in any case."""

    library: str
    keywords: frozenset[str]  # those that our function lacks
    has_their_positionals: Callable[[tuple], bool]

    def explain(self, name: str, mistake: str) -> str:
        return (
            f"analyzer.{name}() {mistake}. For {self.library}'s function of that name, write: "
            f"from analyzer.{self.library} import {name}"
        )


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
            name = function.__name__
            if mistake := _mistake(lookalike, args, kwargs) or _unpacking(name, inspect.currentframe()):
                raise TypeError(lookalike.explain(name, mistake))
            return function(*args, **kwargs)

        return cast(Function, checked)

    return decorate


def _mistake(lookalike: Lookalike, args: tuple, kwargs: Mapping[str, Any]) -> str | None:
    if theirs := [name for name in kwargs if name in lookalike.keywords]:
        return f"does not take {', '.join(theirs)}"
    return "does not take these positional arguments" if lookalike.has_their_positionals(args) else None


def _unpacking(name: str, frame: FrameType | None) -> str | None:
    """The arguments of ``macs, params = profile(model, inputs=(x,))`` suit both functions, so only the caller's next
    instruction tells them apart. Left alone, that line would end in "too many values to unpack".
    """
    caller = frame and frame.f_back
    if caller is None:
        return None
    steps = list(dis.get_instructions(caller.f_code))
    done = [step for step in steps if step.offset <= caller.f_lasti]
    following = steps[len(done)] if len(done) < len(steps) else None
    if following is None or following.opname != "UNPACK_SEQUENCE" or following.arg not in (2, 3):
        return None
    # A built-in has no frame, so in ``a, b = list(map(profile, models))`` the caller unpacks something else.
    return f"returns a dict, which does not unpack into {following.arg} values" if _callee(done) == name else None


def _callee(steps: list[dis.Instruction]) -> str | None:
    """The last word of the name that the last instruction calls, as ``profile`` in ``analyzer.profile(model)``.

    None if that instruction is no call, or if a branch among the arguments hides where the call starts.
    """
    pushed, start = 0, len(steps)
    while pushed < 1:  # a whole expression leaves one value on the stack
        start -= 1
        if start < 0 or steps[start].opcode in dis.hasjrel:
            return None
        pushed += dis.stack_effect(steps[start].opcode, steps[start].arg)
    first, *rest = (step for step in steps[start:] if step.opname not in ("PUSH_NULL", "EXTENDED_ARG"))
    attributes = itertools.takewhile(lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), rest)
    return [first, *attributes][-1].argval if steps[-1].opname.startswith("CALL") else None
