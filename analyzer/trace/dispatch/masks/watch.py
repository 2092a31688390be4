"""Find each attention's masks, and write the share of pairs that they rule out into its operators.

Fused attention is given its mask. Attention that is written out is followed from the product that makes the scores,
through the masks and the softmax, to the product that weighs the values. A backward operator has the share of the
forward operator whose autograd node runs it.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analyzer.notes import NoteKind
from analyzer.trace.dispatch.masks.flex import dropped_by_flex
from analyzer.trace.dispatch.masks.shares import Effect, Mask, Shares, mask_of, rules_out
from analyzer.trace.dispatch.masks.terms import NO_VALUES, Unknowable
from analyzer.trace.dispatch.weight_uses import WeightUses, storage_of
from analyzer.trace.operators import Operator
from analyzer.trace.recording import Recording
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.tensors import is_dense, spec_of, tensors_in
from analyzer.trace.torch_internals.dispatcher import next_node_number, node_number, running_node
from analyzer.trace.torch_internals.modes import no_function_modes
from handles import Op
from handles.pairs import MASKED, Band


def _names(text: str) -> frozenset[str]:
    return frozenset(f"aten::{name}{suffix}" for name in text.split() for suffix in ("", "_"))


_PRODUCTS = _names("matmul bmm baddbmm mm einsum")
_SOFTMAXES = _names("softmax _softmax _safe_softmax special_softmax")
_DIFFERENCES, _SCALINGS = _names("sub"), _names("mul")
_SUMS, _FILLS, _SCATTERS = _names("add") | _DIFFERENCES, _names("masked_fill"), _names("scatter")
_ASSIGNMENTS = _names("index_put index_fill fill")  # scores[where] = value
_CASTS = _names("to _to_copy type_as")
# What else may be done to scores or to a mask on the way, and leaves each pair in its place.
_PASS_ON = _names("""
    rsub mul div tanh clamp clamp_min max maximum nan_to_num clone contiguous reshape repeat cat dropout native_dropout
""")
_FOLLOWED = _SOFTMAXES | _SUMS | _FILLS | _SCATTERS | _ASSIGNMENTS | _CASTS | _PASS_ON | {"aten::where"}
_FAST_PATHS = _names("_native_multi_head_attention _transformer_encoder_layer_fwd")
_MASK_ARGUMENTS = ("attn_mask", "attn_bias", "bias")
_MOST_PRODUCTS = 3  # whose sum is the scores

_declared: ContextVar[Band | None] = ContextVar("band", default=None)


@contextmanager
def declared_band(band: Band) -> Iterator[None]:
    """Count the attention in this block as having this mask, and no other, although no tensor holds it."""
    token = _declared.set(band)
    try:
        yield
    finally:
        _declared.reset(token)


class _Place(NamedTuple):
    node: int
    op: Op
    autograd_node: int | None


class _Trail(NamedTuple):
    """What has gone into a tensor that may be attention's scores, or a bias for them."""

    products: tuple[_Place, ...] = ()
    masks: tuple[Mask, ...] = ()
    unknown: str = ""  # why one more mask cannot be counted
    is_normalised: bool = False


_NO_TRAIL, _UNKNOWN = _Trail(), _Trail(unknown=NO_VALUES)
_IN_PARTS = "is applied to a part of the scores"


class MaskWatch:
    def __init__(self, recording: Recording, weights: WeightUses, twin_of: Callable[[Tensor], Tensor]) -> None:
        self._recording, self._weights, self._twin_of = recording, weights, twin_of
        self._shares = Shares()
        self._trails: dict[int, tuple[weakref.ref, int, _Trail]] = {}  # by a storage's id, with its tensor's elements
        self._for_backward: dict[int, Fraction] = {}  # by the number of an autograd node

    def observer_for(self, operator: Operator) -> Callable[[Operator, tuple, dict[str, Any], Any], Any] | None:
        """What to call once this operator has been recorded."""
        if operator.name in _PRODUCTS:
            return self._see_product
        if operator.name in _FOLLOWED:
            return self._see_step
        if operator.name in _FAST_PATHS:
            return self._see_fast_path
        if "attention" in operator.name and {"query", "key", "value"} <= operator.defaults.keys():
            return self._see_backward if "backward" in operator.name else self._see_fused
        return None

    def see_flex(self, args: Sequence[Any]) -> Fraction:
        """For flex attention, which has just been recorded. Gives the share, for its backward pass."""
        shape = (*spec_of(args[0]).shape[:-1], spec_of(args[1]).shape[-2])
        try:
            share = self._shares.of_term(lambda: dropped_by_flex(args, shape, self._weights.note_read), shape)
        except Unknowable as reason:
            share = self._give_up(reason)
        self.mark_last(share)
        return share

    def mark_last(self, share: Fraction) -> None:
        self._mark(self._last_place(()), share)

    def _see_fused(self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        named, band = operator.bind(args, kwargs), _declared.get()
        mask = next((named[name] for name in _MASK_ARGUMENTS if named.get(name) is not None), None)
        if mask is None and band is None:
            return
        query, key = spec_of(named["query"]).shape, spec_of(named["key"]).shape
        if band is not None:
            share = band.masked([(query[-2], key[-2])])
        else:
            shape = (*(1,) * (2 - mask.dim()), *spec_of(mask).shape)  # type: ignore[union-attr, arg-type]
            is_causal = bool(named.get("is_causal"))
            trail = self._as_mask(mask, (*shape[:-2], query[-2], key[-2]) if is_causal else shape)
            if not (trail.masks or trail.unknown):
                return
            share = self._share(trail, is_causal=is_causal)
        self._mark(self._last_place(args), share)

    def _see_fast_path(self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """Only TorchScript gets here."""
        if operator.bind(args, kwargs).get("mask") is not None:
            self._give_up(Unknowable("goes to an operator that is a whole layer"))

    def _see_backward(self, *_: Any) -> bool:
        node = running_node() if self._for_backward and self._recording.scopes.phase != "recompute" else None
        share = None if node is None else self._for_backward.get(node_number(node))
        if share is not None:
            self.mark_last(share)
        return share is not None

    def _see_product(self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Tensor) -> None:
        if self._see_backward() or self._recording.scopes.phase == "backward":
            return
        operands = tensors_in(args)
        for operand in operands:
            trail = self._trail(operand)
            if trail.is_normalised:
                self._settle(trail, operand, self._last_place(operands))
                return
        if not any(len(spec_of(x).shape) < 3 and self._weights.is_weight(x) for x in operands):  # as in a linear layer
            has_bias = operator.name.startswith("aten::baddbmm") and kwargs.get("beta", 1) != 0
            bias = self._as_mask(args[0], spec_of(result).shape) if has_bias else _NO_TRAIL
            self._leave(result, bias._replace(products=(self._last_place(operands),)))

    def _see_step(self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """Most calls are arithmetic on activations, which is to be let through quickly."""
        name, trails, trail = operator.name, self._trails, _NO_TRAIL
        for operand in (args[0] if type(args[0]) is list else args) if trails else ():
            cls = type(operand)
            may_have = id(operand.standin_storage) in trails if cls is StandIn else issubclass(cls, Tensor)
            if may_have and (found := self._trail(operand)) is not _NO_TRAIL:
                trail = found if trail is _NO_TRAIL else _joined(trail, found)
        if trail is _NO_TRAIL:
            # A tensor with a value needs no trail as a mask, since that value says it all.
            if type(result) is not StandIn or result.standin_storage.value is not None:
                return
            if name in _PASS_ON:
                if name not in _SCALINGS or type(args[1]) is StandIn:
                    return
            elif not self._may_start(name, args):
                return
        if not isinstance(result, Tensor):
            result = result[0]
        if name in _SOFTMAXES:
            trail = trail._replace(is_normalised=True) if trail.products else _NO_TRAIL
            if trail.products and self._recording.scopes.phase == "recompute":  # it may stop before the next product
                self._settle(trail, result)
        elif not trail.is_normalised and (added := self._added_by(name, args, kwargs, result)) is not _NO_TRAIL:
            trail = _joined(trail, added)
        if trail is not _NO_TRAIL:
            self._leave(result, trail)

    def _may_start(self, name: str, args: tuple) -> bool:
        """Whether a call that is given no trail may apply a mask."""
        if name in _SUMS or name in _CASTS:
            made = self._recording.storages
            for arg in args[:2]:
                if type(arg) is StandIn:
                    if arg.standin_storage.value is not None or arg.standin_storage not in made:
                        return True
                elif isinstance(arg, Tensor):
                    return True
            return False
        return name not in _ASSIGNMENTS

    def _added_by(self, name: str, args: tuple, kwargs: dict[str, Any], result: Tensor) -> _Trail:
        """The mask that this call applies, if any."""
        if name in _PASS_ON:  # as in (1 - padding) * -10000
            is_scaled = name in _SCALINGS and type(args[1]) in (int, float) and rules_out(-abs(args[1]))
            return _UNKNOWN if is_scaled else _NO_TRAIL
        if name in _CASTS:
            return _UNKNOWN if self._is_meta_input(args[0]) else _NO_TRAIL
        if name in _SCATTERS:  # chosen places of a tensor that is full of -inf
            return _UNKNOWN if len(args) > 3 and type(args[3]) in (int, float) and args[3] == 0 else _NO_TRAIL
        shape = spec_of(result).shape
        if name in _SUMS:
            trail = _NO_TRAIL
            effects: tuple[Effect, Effect] = ("adds", "subtracts" if name in _DIFFERENCES else "adds")
            for term, effect in zip(args, effects) if kwargs.get("alpha", 1) == 1 else ():
                is_new = isinstance(term, Tensor) and self._trail(term) is _NO_TRAIL
                if is_new and (found := self._as_mask(term, shape, effect)) is not _NO_TRAIL:
                    trail = _joined(trail, found)
            return trail
        if name.startswith("aten::index_fill"):  # which a newer torch makes of an assignment to listed rows
            return _Trail(unknown=_IN_PARTS) if len(args) > 3 and rules_out(args[3]) else _NO_TRAIL
        if name in _ASSIGNMENTS:
            return self._assigned(args, shape)
        if name in _FILLS:
            return self._as_mask(args[1], shape, "drops") if rules_out(args[2]) else _NO_TRAIL
        if len(args) == 3 and rules_out(args[2]):
            return self._as_mask(args[0], shape, "keeps")
        return self._as_mask(args[0], shape, "drops") if len(args) == 3 and rules_out(args[1]) else _NO_TRAIL

    def _assigned(self, args: tuple, shape: Sequence[int]) -> _Trail:
        """For ``scores[where] = value``. It is counted if ``where`` is a boolean tensor over the last dimensions."""
        indices, value = (args[1], args[2]) if len(args) > 2 else ([None], args[1])
        if not rules_out(value):
            return _NO_TRAIL
        *skipped, last = indices
        is_mask = last is not None and last.dtype is torch.bool and len(skipped) + last.dim() == len(shape)
        if is_mask and all(index is None for index in skipped):
            return self._as_mask(last, shape, "drops")
        return _Trail(unknown=_IN_PARTS)

    def _as_mask(self, tensor: Any, scores: Sequence[int], effect: Effect | None = None) -> _Trail:
        """Nothing for a bias that is all learned. ``effect`` is by default what fused attention does with it."""
        if type(tensor) is not StandIn:
            with no_function_modes():
                if not is_dense(tensor := self._twin_of(tensor)):
                    return _NO_TRAIL
        effect = effect or ("keeps" if tensor.dtype is torch.bool else "adds")
        is_term = effect in ("adds", "subtracts")
        if is_term and not tensor.dtype.is_floating_point:
            return _NO_TRAIL
        if type(tensor) is not StandIn or tensor.standin_storage.value is not None:
            return _Trail(masks=(mask_of(tensor, effect, scores),))
        if not is_term or self._is_meta_input(tensor):
            return _UNKNOWN
        return self._trail(tensor)

    def _is_meta_input(self, tensor: Any) -> bool:
        """Or a buffer on the meta device. One that requires a gradient is learned, like a weight, and is no mask."""
        if type(tensor) is not StandIn or tensor.standin_storage.value is not None:
            return False
        if tensor.standin_storage in self._recording.storages or self._weights.is_weight(tensor):
            return False
        with no_function_modes():
            return not tensor.requires_grad

    def _trail(self, tensor: Tensor) -> _Trail:
        storage = storage_of(tensor)
        found = self._trails.get(id(storage))
        if found is None or found[0]() is not storage:
            self._trails.pop(id(storage), None)
            return _NO_TRAIL
        _, elements, trail = found
        if trail.masks and not trail.is_normalised and spec_of(tensor).numel < elements:
            return trail._replace(unknown=_IN_PARTS)  # its masks are for the whole, and this is a slice
        return trail

    def _leave(self, result: Tensor, trail: _Trail) -> None:
        if (storage := storage_of(result)) is None:
            return
        elements, earlier = spec_of(result).numel, self._trails.get(id(storage))
        # A slice of the scores may have been written in place.
        if earlier and earlier[0]() is storage and elements < earlier[1] and not trail.is_normalised:
            elements, trail = earlier[1], trail._replace(unknown=_IN_PARTS) if trail.masks else trail
        self._trails[id(storage)] = weakref.ref(storage), elements, trail

    def _settle(self, trail: _Trail, weights: Tensor, *later: _Place) -> None:
        """The softmax of the trail's products gave ``weights``, which have a column more where there is a sink."""
        shape, band = spec_of(weights).shape, _declared.get()
        sizes = (math.prod(shape), math.prod(shape[:-1]) * (shape[-1] - 1))
        products = [place for place in trail.products if place.op.outputs[0].numel in sizes]
        if products and (band or trail.masks or trail.unknown):
            share = band.masked([(shape[-2], shape[-1])]) if band else self._share(trail)
            for place in (*products, *later) if share else ():
                self._mark(place, share)

    def _share(self, trail: _Trail, *, is_causal: bool = False) -> Fraction:
        try:
            if trail.unknown:
                raise Unknowable(trail.unknown)
            return self._shares.of(trail.masks, is_causal=is_causal)
        except Unknowable as reason:
            return self._give_up(reason)

    def _give_up(self, reason: Unknowable) -> Fraction:
        self._recording.note(NoteKind.UNKNOWN_PAIRS, str(reason))
        return Fraction(0)

    def _last_place(self, operands: Sequence[Any]) -> _Place:
        """Autograd makes an operator's node just before the operator runs."""
        nodes, number = self._recording.nodes, None
        if self._recording.autograd and torch.is_grad_enabled():
            with no_function_modes():
                if any(isinstance(operand, Tensor) and operand.requires_grad for operand in operands):
                    number = next_node_number() - 1
        return _Place(len(nodes) - 1, nodes[-1].op, number)

    def _mark(self, place: _Place, share: Fraction) -> None:
        nodes = self._recording.nodes
        if place.node < len(nodes) and nodes[place.node].op is place.op:  # unless a handle has replaced it
            nodes[place.node] = nodes[place.node]._replace(op=with_share(place.op, share))
        if place.autograd_node is not None:
            self._for_backward[place.autograd_node] = share


@lru_cache(maxsize=1024)
def with_share(op: Op, share: Fraction) -> Op:
    """A copy, since calls with other masks have the same Op. Equal copies are one, so that it is priced once."""
    return replace(op, args={**op.args, MASKED: share})


def _joined(a: _Trail, b: _Trail) -> _Trail:
    products = (*a.products, *(place for place in b.products if place not in a.products))[-_MOST_PRODUCTS:]
    masks = a.masks if a.masks is b.masks else a.masks + b.masks
    return _Trail(products, masks, a.unknown or b.unknown, a.is_normalised or b.is_normalised)
