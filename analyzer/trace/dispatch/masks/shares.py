"""The share of attention's pairs that some masks rule out together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from analyzer.trace.dispatch.masks.counting import Counter
from analyzer.trace.dispatch.masks.recipes import SMALL, real_value, term_of
from analyzer.trace.dispatch.masks.terms import (
    Pointwise,
    Table,
    Term,
    Unknowable,
    at_most,
    cast,
    either,
    indices,
    negated,
)
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.torch_internals.modes import unrecorded

RULED_OUT = -9984.0  # a score this low takes its pair out: the -10,000 of older models, as bfloat16 rounds it

Effect = Literal["keeps", "drops", "adds", "subtracts"]


class Mask(NamedTuple):
    """A tensor that ``keeps`` or ``drops`` the scores where it is true, or ``adds`` to or ``subtracts`` from them.

    It does not hold a tensor of the pass, whose memory would then not be freed.
    """

    effect: Effect
    scores: tuple[int, ...]  # the shape that it was broadcast to
    layout: Any  # a stand-in's, with its lazy value; or None, with a real tensor for a value
    value: Any


def mask_of(tensor: Tensor, effect: Effect, scores: Sequence[int]) -> Mask:
    if type(tensor) is StandIn:
        return Mask(effect, tuple(scores), tensor.standin_layout, tensor.standin_storage.value)
    with unrecorded():
        distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        dropped = _dropped(Table(distinct[(None,) * (max(len(scores), 2) - tensor.dim())]), effect)
        return Mask("drops", tuple(scores), None, dropped.in_rows(slice(None)).to("cpu", copy=True))


def rules_out(fill: Any) -> bool:
    """Whether scores that are replaced with this number, or with this tensor, are out."""
    if not isinstance(fill, Tensor):
        return isinstance(fill, (int, float)) and fill <= RULED_OUT
    with unrecorded():
        if type(fill) is StandIn:
            value = fill.standin_storage.value
            if value and value[0].plan and isinstance(number := value[0].plan.work.op.args.get("fill_value"), float):
                return number <= RULED_OUT
            try:
                fill = real_value(fill.standin_layout, value if fill.numel() == 1 else None, SMALL)
            except Unknowable:
                return False
        return fill.is_floating_point() and fill.numel() > 0 and bool((fill <= RULED_OUT).all())


def _dropped(term: Term, effect: Effect) -> Term:
    if effect == "adds":
        return at_most(term, RULED_OUT)
    if effect == "subtracts":
        return at_most(Pointwise("neg", torch.neg, [term]), RULED_OUT)
    return negated(term) if effect == "keeps" else cast(term, torch.bool)


class Shares:
    """Those of one pass. A method raises Unknowable if the share cannot be had."""

    def __init__(self) -> None:
        self._counter = Counter()
        self._known: dict[Mask, Fraction | str] = {}  # all layers are often given the same mask

    def of(self, masks: Sequence[Mask], *, is_causal: bool = False) -> Fraction:
        shares = [(mask, share) for mask in masks if (share := self._of_one(mask))]
        if len(shares) < 2 and not is_causal:
            return shares[0][1] if shares else Fraction(0)
        masks = [mask for mask, _ in shares] or masks[:1]
        shape = max((mask.scores for mask in masks), key=lambda shape: (len(shape), shape))
        if not all(size in (1, whole) for mask in masks for size, whole in zip(mask.scores[::-1], shape[::-1])):
            raise Unknowable("is applied in parts that have different shapes")

        def together() -> Term:
            future = [negated(at_most(indices(shape, -1), indices(shape, -2)))] if is_causal else []
            return either(*(self._term(mask, shape) for mask in masks), *future)

        return self.of_term(together, shape)

    def of_term(self, dropped: Callable[[], Term], shape: Sequence[int]) -> Fraction:
        """``dropped`` makes the term that is true for the pairs ruled out."""
        if not all(shape):
            return Fraction(0)
        try:
            with unrecorded(), torch.no_grad():
                return self._counter.share(dropped(), shape)
        except Unknowable:
            raise
        except Exception as error:  # it must not reach the model, whose own code is not at fault
            raise Unknowable(f"could not be evaluated ({type(error).__name__})") from error

    def _of_one(self, mask: Mask) -> Fraction:
        share = self._known.get(mask) if mask.layout else None
        if share is None:
            shape = (1,) * (2 - len(mask.scores)) + mask.scores
            try:
                share = self.of_term(lambda: self._term(mask, shape), shape)
            except Unknowable as reason:
                share = str(reason)
            if mask.layout:
                self._known[mask] = share
        if isinstance(share, str):
            raise Unknowable(share)
        return share

    def _term(self, mask: Mask, shape: Sequence[int]) -> Term:
        if mask.layout is None:
            return Table(mask.value[(None,) * (len(shape) - mask.value.dim())])
        return _dropped(term_of(mask.layout, mask.value, shape), mask.effect)
