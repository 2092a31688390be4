"""Find the heads of an attention module. Only the usual names tell that a width is made of heads."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from types import FunctionType
from typing import NamedTuple

from torch import nn

from analyzer.trace.plain_objects import cached_by_class

# Attributes
_HEADS = re.compile(r"(n|num)?_?(local_|attention_|attn_|query_|q_)?heads?")
_KEY_HEADS = re.compile(r"(n|num)?_?(local_)?(kv|key_value)_?heads?|(n|num)_(heads?_kv|query_groups)")
_HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size|width)|d_head|dim_head|d_k")
# Layers
_KEYS = re.compile(r"(w_?|to_)?(k|key|kv|v|value)(_proj|_lin|_linear)?", re.IGNORECASE)
_QUERIES = re.compile(r"(w_?|to_)?(q|query|qkv|query_key_value)(_b)?(_proj|_lin|_linear)?|c_attn", re.IGNORECASE)
_PACKED_BY_HEAD = "query_key_value"


class Heads(NamedTuple):
    number: int
    what: str
    attribute: str | None = None  # by which the module's code shapes its tensors


def heads_of(module: nn.Module, divided: Mapping[str, int], whole: Sequence[str]) -> Iterator[Heads]:
    """``divided`` has the widths of the layers whose outputs stay divided, and ``whole`` names those left as they are.

    A block may hold its attention's layers beside others, and a plan may divide only the others.
    """
    named = {name: width for name, width in divided.items() if _QUERIES.fullmatch(name) or _KEYS.fullmatch(name)}
    if not (layers := named or ({} if whole else divided)):
        return
    numbers = {name: value for name, value in vars(module).items() if type(value) is int and value > 0}
    for name, number in numbers.items():
        is_of_keys = _KEY_HEADS.fullmatch(name) and not any(map(_KEYS.fullmatch, whole))
        if is_of_keys or (_HEADS.fullmatch(name) and any(width % number == 0 for width in layers.values())):
            attribute = name if name in _attributes_used_as_sizes(type(module)) else None
            yield Heads(number, "key-value heads" if is_of_keys else "heads", attribute)
    if head_width := next((value for name, value in numbers.items() if _HEAD_WIDTH.fullmatch(name)), None):
        for name, width in layers.items():
            number, rest = divmod(width, 3 * head_width if name == _PACKED_BY_HEAD else head_width)
            if not rest:
                yield Heads(number, "key-value heads" if _KEYS.fullmatch(name) else "heads")


@cached_by_class
def _attributes_used_as_sizes(cls: type) -> frozenset[str]:
    """Those that its methods read. One that they only divide by gives a head's width, which all ranks keep."""
    members = (item for base in cls.__mro__ for name, item in vars(base).items() if name != "__init__")
    methods = (inspect.unwrap(item) for item in members if isinstance(item, FunctionType))
    pending, found = [method.__code__ for method in methods if isinstance(method, FunctionType)], set()
    while pending:
        code = pending.pop()
        pending += filter(inspect.iscode, code.co_consts)
        if any(_HEADS.fullmatch(name) or _KEY_HEADS.fullmatch(name) for name in code.co_names):
            for step, following in pairwise(dis.get_instructions(code)):
                divides = following.opname == "BINARY_FLOOR_DIVIDE" or following.argrepr == "//"
                if step.opname == "LOAD_ATTR" and not divides:
                    found.add(step.argval)
    return frozenset(found)
