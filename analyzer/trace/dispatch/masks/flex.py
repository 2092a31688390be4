"""The pairs that flex attention rules out: by its block mask, its ``mask_mod``, and its ``score_mod``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.dispatch.masks.recipes import SMALL, real_value
from analyzer.trace.dispatch.masks.shares import RULED_OUT
from analyzer.trace.dispatch.masks.terms import (
    CASTS,
    NO_VALUES,
    Blocks,
    Pointwise,
    Table,
    Term,
    Unknowable,
    applied,
    at_most,
    either,
    indices,
    is_pointwise,
    negated,
)
from analyzer.trace.operators import operator_of
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.tensors import CPU, swap, tensors_in
from analyzer.trace.torch_internals.modes import below_autograd, dispatch_mode

_NOT_POINTWISE = "has a mask_mod that does not work index by index"


def dropped_by_flex(args: Sequence[Any], shape: Sequence[int], on_read: Callable[[Tensor], None]) -> Term:
    """From the arguments of torch's operator. ``on_read`` is told of each tensor that the two functions use."""
    score_mod, block_mask = args[3:5]
    score_buffers, mask_buffers = (*args[7:9], (), ())[:2]
    by_score = []
    with suppress(Exception):  # most only shift the scores, often by weights
        scores = _Tracer(shape, on_read).trace(lambda *at: score_mod(torch.zeros(1, device=CPU), *at, *score_buffers))
        by_score = [at_most(scores, RULED_OUT)]
    kept = _Tracer(shape, on_read).trace(lambda *at: block_mask[-1](*at, *mask_buffers))
    # After the two lengths come the counts and the indices of the partial blocks, and then those of the full ones.
    lists, size = block_mask[2:6], tuple(block_mask[-3:-1])
    try:
        partial, full = (_blocks(lists[at], lists[at + 1], size, shape) for at in (0, 2))
    except Unknowable:
        if not any(kept.varies):
            raise
        return either(negated(kept), *by_score)  # the blocks were made from the function, and leave out nothing more
    kept = negated(either(negated(kept), negated(partial)))
    return either(negated(either(kept, full)), *by_score)


def _blocks(counts: Tensor | None, listed: Any, size: Any, shape: Sequence[int]) -> Term:
    if counts is None:
        return Table(torch.zeros([1] * len(shape), dtype=torch.bool, device=CPU))
    counts, listed = _real(counts, 8 * SMALL), _real(listed, 32 * SMALL).long()
    is_listed = torch.arange(listed.shape[-1], device=CPU) < counts[..., None]
    width = max(listed.shape[-1], -(-shape[-1] // size[1]))
    flags = torch.zeros(*counts.shape, width + 1, dtype=torch.bool, device=CPU)  # the last is for unused places
    flags = flags.scatter_(-1, torch.where(is_listed, listed, width), True)[..., :width]
    flags = flags[(None,) * (len(shape) - flags.dim())]
    return Blocks(flags[: shape[0], : shape[1]], size, shape)


def _real(tensor: Tensor, *most_bytes: int) -> Tensor:
    if type(tensor) is StandIn:
        tensor = real_value(tensor.standin_layout, tensor.standin_storage.value, *most_bytes)
    elif tensor.is_meta:
        raise Unknowable(NO_VALUES)
    return tensor.cpu()


class _Tracer:
    """Runs a function of (batch, head, query, key) on the first indices, and notes each result's term."""

    def __init__(self, shape: Sequence[int], on_read: Callable[[Tensor], None]) -> None:
        self._shape, self._on_read = shape, on_read
        self._terms: dict[int, tuple[Tensor, Term]] = {}  # by the id of a tensor, which is held so that it keeps that
        self._failure: Unknowable | None = None

    def trace(self, function: Callable[..., Tensor]) -> Term:
        # An index without dimensions would be read as a number when it indexes a tensor.
        first = [torch.zeros(1, dtype=torch.int64, device=CPU) for _ in self._shape]
        self._terms = {id(index): (index, indices(self._shape, dim)) for dim, index in enumerate(first)}
        with below_autograd(), dispatch_mode(self):
            result = function(*first)
        if self._failure:
            raise self._failure
        return self._term(result)

    def _term(self, tensor: Tensor) -> Term:
        if id(tensor) in self._terms:
            return self._terms[id(tensor)][1]
        return Table(_real(tensor).reshape([1] * len(self._shape)))

    def _operand(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._terms:
            return tensor
        self._on_read(tensor)
        try:
            return _real(tensor)
        except Unknowable as failure:  # go on, to see all that the function reads
            self._failure = failure
            return torch.zeros((), dtype=tensor.dtype, device=CPU).expand(tensor.shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        if operator.written and id(args[0]) not in self._terms:  # it may be one of the model's
            raise Unknowable(_NOT_POINTWISE)
        args, kwargs = swap(swap((args, kwargs or {}), Tensor, self._operand), torch.device, lambda _: CPU)
        result, given = func(*args, **kwargs), tensors_in((args, kwargs))
        only_layout = operator.name.startswith("aten::new_") or operator.name.endswith("_like")
        if only_layout or not any(
            id(tensor) in self._terms for tensor in given[: 1 if operator.name in CASTS else None]
        ):
            return result
        if not isinstance(result, Tensor) or result.shape != (1,):
            raise Unknowable(_NOT_POINTWISE)
        if operator.name == "aten::index" and id(args[0]) not in self._terms:
            places = [self._term(index) for index in args[1]]
            term: Term = Pointwise("index", func, places, ((args[0], [...] * len(places)), {}))
        elif is_pointwise(operator):
            operands = [self._term(tensor) for tensor in given[: 1 if operator.name in CASTS else None]]
            term = applied(operator, operands, swap((args, kwargs), Tensor, lambda _: ...), result.dtype)
        else:
            raise Unknowable(_NOT_POINTWISE)
        if not all(term.varies[-2:]):
            term = Table(term.in_rows(slice(None)))
        self._terms[id(result)] = result, term
        return result
