"""How the state of a decoding loop changes from step to step, and the same change for many steps at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.trace.plain_objects import is_plain_object
from analyzer.trace.standins.layout import Storage
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.tensors import ATOMS

_A_PRIME = 7919


class _Seen(NamedTuple):
    """A stand-in at one moment. It does not hold the stand-in, whose memory must be able to end."""

    layout: Any
    value: Any


class _Part(NamedTuple):
    """A tensor or a plain value in the state. It is ``holder[key]``, unless it is in a tuple."""

    path: tuple
    holder: Any
    key: Any
    value: Any


class Growth:
    """Is shown the state before each step: a dict of the token ids, the cache, masks and positions."""

    def __init__(self, states_needed: int = 3) -> None:
        """Two states show a change, and a third that it repeats."""
        self._states: list[dict[tuple, Any]] = []
        self._needed = states_needed

    def observe(self, state: dict[str, Any]) -> None:
        seen = {part.path: _outline(part.value) for part in _parts_of(state)}
        self._states = [*self._states, seen][-self._needed :]

    def is_steady(self, state: dict[str, Any]) -> bool:
        """Whether the last steps changed the state alike, and in ways that ``advance`` can repeat."""
        states = self._states
        if len(states) < self._needed or any(seen.keys() != states[-1].keys() for seen in states):
            return False
        return all(_is_steady([seen[part.path] for seen in states], part) for part in _parts_of(state))

    def advance(self, state: dict[str, Any], steps: int) -> None:
        """Change the state in place to what it would be so many steps later. It must be steady."""
        before = self._states[-2]
        for part in list(_parts_of(state)):
            if isinstance(part.value, StandIn):
                _advance_tensor(part.value, before[part.path], steps, are_tokens=part.path == ("input_ids",))
            elif type(part.value) is int and part.value != before[part.path]:
                part.holder[part.key] += steps * (part.value - before[part.path])
        self._states = []
        self.observe(state)


def _parts_of(state: dict[str, Any]) -> Iterator[_Part]:
    """Each tensor once. The loop has its own copy of the dict, so a number directly in it cannot be changed."""
    pending: list[_Part] = [_Part((name,), None, name, value) for name, value in state.items()]
    found: set[int] = set()
    while pending:
        part = path, _, _, value = pending.pop()
        if type(value) in ATOMS:
            yield part
        elif id(value) not in found:
            found.add(id(value))
            if isinstance(value, Tensor):
                yield part
            elif isinstance(value, (list, tuple)):
                holder = value if isinstance(value, list) else None
                pending += (_Part((*path, index), holder, index, item) for index, item in enumerate(value))
            elif isinstance(value, dict) or (is_plain_object(type(value)) and not isinstance(value, nn.Module)):
                table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                pending += (_Part((*path, key), table, key, item) for key, item in table.items())


def _outline(value: Any) -> Any:
    if isinstance(value, StandIn):
        return _Seen(value.standin_layout, value.standin_storage.value)
    return id(value) if isinstance(value, Tensor) else value


def _is_steady(history: Sequence[Any], part: _Part) -> bool:
    if all(isinstance(seen, _Seen) for seen in history):
        return _is_steady_tensor(history)
    if all(seen == history[0] for seen in history):
        return True
    is_counter = all(type(seen) is int for seen in history) and type(part.value) is int and part.holder is not None
    return is_counter and len({later - earlier for earlier, later in pairwise(history)}) == 1


def _is_steady_tensor(history: Sequence[_Seen]) -> bool:
    """It grows along one dimension, or it keeps its shape. Values that are known and change must be integers."""
    layouts = [seen.layout for seen in history]
    if len({(len(layout.shape), layout.dtype) for layout in layouts}) > 1:
        return False
    gains = {_gain(earlier.shape, later.shape) for earlier, later in pairwise(layouts)}
    growing = [gain for gain in next(iter(gains)) if gain]
    if len(gains) > 1 or len(growing) > 1 or any(gain < 0 for gain in growing):
        return False
    return bool(growing) or not _has_new_values(history[-2], history[-1]) or _holds_integers(layouts[-1].dtype)


def _advance_tensor(tensor: StandIn, before: _Seen, steps: int, *, are_tokens: bool) -> None:
    """Integers go on as they went: positions rise, and a mask stays ones. Anything else repeats its last entry."""
    gain = _gain(before.layout.shape, tensor.shape)
    if any(gain):
        dim = next(dim for dim, size in enumerate(gain) if size)
        shape = [steps * gain[dim] if axis == dim else size for axis, size in enumerate(tensor.shape)]
        last = tensor.narrow(dim, -1, 1)
        added = last.expand(shape)
        if _holds_integers(tensor.dtype):
            counts = torch.arange(1, shape[dim] + 1, dtype=tensor.dtype, device=tensor.device)
            counts = counts.view([-1 if axis == dim else 1 for axis in range(len(shape))])
            if (
                are_tokens
            ):  # scattered, since Whisper decodes a repetitive text again, and far from the special ids at 0
                added = last - _A_PRIME * counts % (last // 2).clamp(min=1)
            else:
                added = last + (last - tensor.narrow(dim, -2, 1)) * counts
        tensor.data = torch.cat([tensor, added], dim)
    elif _has_new_values(before, _outline(tensor)):
        earlier = stand_in(before.layout, Storage(before.layout.nbytes, before.value))
        tensor.add_((tensor - earlier) * steps)


def _gain(earlier: Sequence[int], later: Sequence[int]) -> tuple[int, ...]:
    return tuple(new - old for old, new in zip(earlier, later))


def _has_new_values(earlier: _Seen, later: _Seen) -> bool:
    return earlier.value is not None and later.value is not None and earlier.value != later.value


def _holds_integers(dtype: torch.dtype) -> bool:
    return dtype in (torch.int32, torch.int64)
