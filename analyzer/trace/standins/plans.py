"""A plan is what one call of an operator does to layouts and storages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analyzer.graph import Kernel
from analyzer.trace.devices import device_named
from analyzer.trace.devices.carriers import carried_by
from analyzer.trace.kernels import Pieces, Work, copied_by_view
from analyzer.trace.operators import Operator
from analyzer.trace.placements import Listing, runs_nothing
from analyzer.trace.standins.layout import Layout, Storage, layout_of
from analyzer.trace.standins.meta import NoPlan
from analyzer.trace.standins.tensor import StandIn, become, stand_in
from analyzer.trace.tensors import CPU, is_dense, storages_of, swap, tensors_in

_LAYOUT_DONORS = frozenset(f"aten::{name}" for name in ("to", "type_as", "expand_as", "view_as", "reshape_as"))
_RESIZES = ("aten::set_", "aten::resize_", "aten::resize_as_")


class Trial(NamedTuple):
    """A run that a plan is read from. ``operands`` took the place of the call's tensors, in their order."""

    operands: list[Any]
    result: Any  # a shape rule gives a Layout in place of each new tensor
    scratch: int = 0
    copied: int = 0
    pieces: Pieces | None = None


class Output(NamedTuple):
    """A returned tensor: new if ``source`` is negative, else a view of input ``source``, or that input itself."""

    layout: Layout
    source: int = -1
    itself: bool = False


class Plan:
    """Inputs are numbered in the order of the call's tensors."""

    def __init__(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[StandIn], trial: Trial, autocast: Any
    ) -> None:
        self.operator, self.autocast, self.scratch = operator, autocast, trial.scratch
        self.result, outputs = _read_result(operator, args, kwargs, given, trial)  # with an Output for each tensor
        self.fresh = [(position, output.layout) for position, output in enumerate(outputs) if output.source < 0]
        self.is_on_host = all(layout.device_type == "cpu" for _, layout in self.fresh)
        self.written = _inputs_written(operator, args, kwargs, given)
        self.reads = _inputs_read(operator, given, trial, self.written) if self.fresh or self.written else None
        self._constants: Any = None
        op, copied = operator.describe(args, kwargs, [output.layout.spec for output in outputs]), trial.copied
        if self.fresh and self.reads is not None:
            first = outputs[0].layout
            device = device_named(first.device_type)
            if not trial.pieces:  # or its pieces have had theirs
                self.scratch += device.workspace(op, operator.bind(args, kwargs), first.strides[-1:] == (1,))
            copied = copied_by_view(op) if operator.is_view else copied
        self.work, self.pieces = Work(op, copied), trial.pieces
        self.listing: Listing | None = None  # the planner fills it in when a pass first wants detail
        self._outputs = outputs

    def as_own_kernel(self, given: list[StandIn]) -> Listing:
        inputs = tuple(tensor.standin_layout.placed_in(slot) for slot, tensor in enumerate(given))
        outputs = tuple(
            layout.placed_in(slot if source < 0 else source)
            for slot, (layout, source, _) in enumerate(self._outputs, len(given))
        )
        op = self.work.op
        return Listing() if runs_nothing(op, inputs, outputs) else Listing((Kernel(op, inputs, outputs),))

    def constants(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """The arguments with an ellipsis for each tensor. Calls that share a plan differ only in their generators."""
        constants = self._constants or swap((args, kwargs), Tensor, lambda _: ...)
        if not self.operator.is_random:
            self._constants = constants
        return constants

    def apply(self, inputs: list[StandIn], allocate: Callable[[int], Storage]) -> Any:
        """The call's result."""
        result = self.result
        if type(result) is not Output:
            return swap(result, Output, lambda output: _tensor_for(output, inputs, allocate))
        if result[1] < 0:  # the commonest case, kept short
            return stand_in(result[0], allocate(result[0].nbytes))
        return _tensor_for(result, inputs, allocate)


def _tensor_for(output: Output, inputs: list[StandIn], allocate: Callable[[int], Storage]) -> StandIn:
    layout, source, itself = output
    if source < 0:
        return stand_in(layout, allocate(layout.nbytes))
    tensor = inputs[source]
    if itself:
        if layout is not tensor.standin_layout:
            grown = layout.nbytes > tensor.standin_layout.nbytes
            become(tensor, layout, allocate(layout.nbytes) if grown else tensor.standin_storage)
        return tensor
    if torch.is_inference_mode_enabled() and not tensor.is_inference():
        with torch.inference_mode(False):  # a view must be as normal a tensor as its base
            return stand_in(layout, tensor.standin_storage)
    return stand_in(layout, tensor.standin_storage)


def _read_result(
    operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[StandIn], trial: Trial
) -> tuple[Any, list[Output]]:
    if type(trial.result) is Layout:
        return (output := Output(trial.result)), [output]
    if given and trial.result is given[0]:  # from a shape rule, for an operator that works in place or not at all
        return (output := Output(given[0].standin_layout, 0, True)), [output]
    outputs: list[Output] = []
    devices, moves = result_devices(operator, args, kwargs, given), bool(_devices_asked(operator, args, kwargs, given))

    def read(made: Tensor | Layout) -> Output:
        outputs.append(_output_for(made, trial.operands, given, next(devices), moves))
        return outputs[-1]

    return swap(trial.result, (Layout, Tensor), read), outputs


def _is_lazy_view(tensor: Tensor) -> bool:
    """A stand-in cannot be marked as conjugated or negated, so such a view is taken for a new tensor."""
    return tensor.is_conj() or tensor.is_neg()


def _output_for(made: Any, operands: list[Any], given: list[StandIn], device: torch.device, moves: bool) -> Output:
    if type(made) is Layout:
        return Output(made)
    if not is_dense(made):
        raise NoPlan
    ids = list(map(id, operands))
    itself = id(made) in ids
    sources: Any
    sources, wanted = (ids, id(made)) if itself else (list(map(storages_of, operands)), storages_of(made))
    if wanted not in sources or _is_lazy_view(made):
        return Output(layout_of(made, None if type(made) is StandIn else device))
    source = sources.index(wanted)
    home = given[source].standin_layout.device
    if moves and home != device:
        return Output(layout_of(torch.empty_like(layout_of(made).on_meta()), device))
    return Output(layout_of(made, home), source, itself)


def _inputs_read(operator: Operator, given: list[StandIn], trial: Trial, written: list[int]) -> int | None:
    """How many of the leading inputs the result's values depend on; None if those cannot be computed."""
    name = operator.name
    if name == "aten::set_" or (written and any(trial.operands[i].shape != given[i].shape for i in written)):
        return None
    if name.endswith("_like") or name.startswith("aten::new_"):
        return 0
    return 1 if name in _LAYOUT_DONORS else len(given)


def _inputs_written(operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[StandIn]) -> list[int]:
    targets = operator.writes(args, kwargs)
    if not targets or ("inplace_view" in operator.tags and operator.name not in _RESIZES):
        return []
    # By position, since one tensor may be passed twice in this call and not in the next that has the same plan.
    named = operator.bind(args, kwargs).items()
    owners = [name for name, value in named for _ in tensors_in(value)]
    return [index for index, name in enumerate(owners) if name in targets]


def _devices_asked(operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[StandIn]) -> list[torch.device]:
    asked = [value for value in (*args, *kwargs.values()) if type(value) is torch.device]
    is_like_another = operator.name in ("aten::to", "aten::type_as") and len(given) == 2
    return [*asked, given[1].standin_layout.device] if is_like_another else asked


def result_devices(
    operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[StandIn]
) -> Iterator[torch.device]:
    """Where each result of a call is."""
    if asked := _devices_asked(operator, args, kwargs, given):
        device = CPU if asked[0].type == "meta" else carried_by(asked[0])
        device = device if device == CPU or device.index is not None else torch.empty(0, device=device).device
    else:
        device = next((device for tensor in given if (device := tensor.standin_layout.device) != CPU), CPU)
    # The second result of each is a list of lengths.
    packs = operator.name in ("aten::_pack_padded_sequence", "aten::_pad_packed_sequence")
    return iter((device, CPU)) if packs else itertools.repeat(device)
