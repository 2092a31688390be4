"""What an operator does to layouts and storages, worked out once on meta tensors and remembered."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from analyzer.trace.describe import Operator
from analyzer.trace.sandbox import is_dense
from analyzer.trace.scratch import (
    CONVOLUTIONS,
    convolution_scratch,
    convolution_settings,
    has_kernel,
    has_pieces,
    metered,
    recurrent_scratch,
)
from analyzer.trace.shortcuts import fused_attention, shortcut
from analyzer.trace.standin import CPU, META, Layout, StandIn, layout_of
from analyzer.trace.values import flat_tensors, swap
from handles import Op

ATTENTION = "aten::scaled_dot_product_attention"
PLANS_KEPT = 1 << 14
# Arguments whose memory a kernel reads on the host without asking whether there is any.
_READ_ON_HOST = frozenset({"batch_sizes", "lengths", "tensor_indices_or_sections", "input_lengths", "target_lengths"})
_LAYOUT_DONORS = frozenset(f"aten::{name}" for name in ("to", "type_as", "expand_as", "view_as", "reshape_as"))


class Output(NamedTuple):
    """A returned tensor: new if ``source`` is negative, else a view of input ``source``, or that input itself."""

    layout: Layout
    source: int
    itself: bool


class Plan:
    """Inputs are numbered in the order of the call's tensors."""

    __slots__ = ("fresh", "outputs", "pieces", "random", "reads", "result", "scratch", "single", "written")

    pieces: tuple[tuple[Op, str | None], ...]  # the operator; for a whole function, each one with its category
    result: Any  # what is returned, with an Output in place of each tensor
    outputs: list[Output]
    single: Output | None  # the result, where that is one tensor
    fresh: list[tuple[int, Layout]]
    written: list[int]
    reads: int | None  # how many of the leading inputs the values depend on; None if they cannot be computed
    random: bool
    scratch: int  # bytes of temporaries inside the operator, above its outputs


class NoPlan(Exception):
    """The result cannot be told from layouts alone."""


plans: dict[tuple, Plan] = {}  # by operator and arguments
replays: dict[tuple, Plan] = {}  # by torch function and arguments


_settings: list[Any] = []


def drop_stale_plans() -> None:
    """Forget plans that were made under other settings of the process."""
    if _settings != [now := convolution_settings()]:
        _settings[:] = [now]
        plans.clear()
        replays.clear()


def remember(table: dict[tuple, Plan], key: tuple, plan: Plan) -> None:
    if len(table) >= PLANS_KEPT:
        table.clear()
    table[key] = plan


def attention_is_fused(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the tensors' device has a fused kernel for this call. The choice reads no values."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        try:
            return torch._fused_sdp_choice(*args, **kwargs) > 0
        except RuntimeError:
            return False


def on_meta(tensor: StandIn) -> Tensor:
    layout = tensor._standin_layout
    if not layout.offset:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=META)
    whole = torch.empty(max(layout.nbytes // layout.dtype.itemsize, layout.offset), dtype=layout.dtype, device=META)
    return whole.as_strided(layout.shape, layout.strides, layout.offset)


def make_plan(
    operator: Operator,
    args: tuple,
    kwargs: dict[str, Any],
    *,
    fused: bool = False,
    known: dict[int, Tensor] | None = None,
) -> tuple[Plan, list[Tensor]]:
    """The plan, and the kernel's own results. ``known`` has real tensors to use, by the ``id`` of their stand-ins."""
    given: list[StandIn] = []
    metas: list[Tensor] = []
    devices: list[torch.device] = []

    def convert(value: Any) -> Any:
        cls = type(value)
        if cls is StandIn:
            given.append(value)
            metas.append(known[id(value)] if known and id(value) in known else on_meta(value))
            return metas[-1]
        if cls is torch.device:
            devices.append(value)
            return META
        return None if cls is torch.Generator else value

    meta_args, meta_kwargs = swap(args, object, convert), swap(kwargs, object, convert)
    if meta_kwargs.get("pin_memory"):
        meta_kwargs["pin_memory"] = False
    if not given and "device" in operator.parameters:
        meta_kwargs["device"] = META
    storages = [meta.untyped_storage()._cdata for meta in metas]
    result, scratch = _run(operator, meta_args, meta_kwargs, fused)
    if operator.name in CONVOLUTIONS:
        scratch = convolution_scratch(operator, args, kwargs, result)

    plan = Plan()
    plan.outputs, plan.fresh, plan.scratch = [], [], scratch
    plan.random = "nondeterministic_seeded" in operator.tags
    plan.reads = _reads(operator, len(given))
    device = _result_device(operator, given, devices)
    returned = flat_tensors(result)
    for position, tensor in enumerate(returned):
        if not is_dense(tensor):
            raise NoPlan
        storage = tensor.untyped_storage()
        source = next((index for index, meta in enumerate(metas) if meta is tensor), -1)
        itself = source >= 0
        if not itself and storage._cdata in storages:
            source = storages.index(storage._cdata)
        if source >= 0 and devices and given[source]._standin_layout.device != device:  # a move between devices
            source, itself, layout = -1, False, layout_of(torch.empty_like(tensor), device)
        elif source >= 0:
            layout = layout_of(tensor, given[source]._standin_layout.device)
        else:
            layout = layout_of(tensor, device if tensor.is_meta else None)
        if tensor.is_conj() or tensor.is_neg():
            source, plan.reads = -1, None
        if source < 0:
            plan.fresh.append((position, layout))
        plan.outputs.append(Output(layout, source, itself))
    outputs = iter(plan.outputs)
    plan.result = swap(result, Tensor, lambda _: next(outputs))
    plan.single = plan.result if type(plan.result) is Output else None

    targets = set(map(id, flat_tensors(operator.writes(meta_args, meta_kwargs))))
    plan.written = [index for index, meta in enumerate(metas) if id(meta) in targets]
    if "inplace_view" in operator.tags and operator.name not in ("aten::set_", "aten::resize_", "aten::resize_as_"):
        plan.written = []
    elif operator.name == "aten::set_" or any(metas[index].shape != given[index].shape for index in plan.written):
        plan.reads = None
    plan.pieces = ((operator.describe(args, kwargs, [output.layout.spec for output in plan.outputs]), None),)
    return plan, returned


def _reads(operator: Operator, inputs: int) -> int:
    name = operator.name
    if name.endswith("_like") or name.startswith("aten::new_"):
        return 0
    return 1 if name in _LAYOUT_DONORS else inputs


def _result_device(operator: Operator, given: list[StandIn], asked: list[torch.device]) -> torch.device:
    if operator.name in ("aten::to", "aten::type_as") and len(given) == 2:
        asked.append(given[1]._standin_layout.device)
    if not asked:
        return next((tensor._standin_layout.device for tensor in given if tensor._standin_layout.device != CPU), CPU)
    if asked[0].type in ("cpu", "meta"):
        return CPU
    return asked[0] if asked[0].index is not None else torch.empty(0, device=asked[0]).device


def _run(operator: Operator, args: tuple, kwargs: dict[str, Any], fused: bool = False) -> tuple[Any, int]:
    """The meta result, and the bytes of temporaries that a composite operator needs on top of it."""
    if fused:
        named = operator.bind(args, kwargs)
        result, mask = fused_attention(named), named.get("attn_mask")
        if result is not None:  # a boolean mask is first made into one that can be added
            return result, mask.numel() * result.itemsize if mask is not None and mask.dtype == torch.bool else 0
    result = shortcut(operator, args, kwargs)
    if result is not None:
        return result, recurrent_scratch(operator, args, kwargs, result) if "params" in operator.parameters else 0
    if not _READ_ON_HOST.isdisjoint(operator.parameters):
        named = operator.bind(args, kwargs)
        if any(isinstance(named.get(name), Tensor) and named[name].is_meta for name in _READ_ON_HOST):
            raise NoPlan
    if operator.name.startswith("aten::quantize_per"):
        raise NoPlan  # the meta kernel gives a float tensor
    if not operator.name.startswith("aten::") and not has_kernel(operator.func, "Meta"):
        raise NoPlan  # a catch-all kernel of an extension may read memory
    return metered(operator, args, kwargs, _run) if has_pieces(operator) else (operator.func(*args, **kwargs), 0)
