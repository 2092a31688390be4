"""Work out a call's plan once, and remember it.

There are three ways, tried in this order: a shape rule of ours, running a composite operator piece by piece on
stand-ins, and torch's meta kernel.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices import cuda_kernels, device_named
from analyzer.trace.devices.assumed import assumed_gpu
from analyzer.trace.devices.cuda_workspace import DEPEND_ON_SIZE_OF_GPU
from analyzer.trace.kernels import run_in_pieces
from analyzer.trace.operators import Operator
from analyzer.trace.placements import Listing
from analyzer.trace.standins.checks import check_call
from analyzer.trace.standins.cuda_pieces import cuda_body
from analyzer.trace.standins.cuda_rules import by_cuda_rule
from analyzer.trace.standins.layout import Storage
from analyzer.trace.standins.meta import NoPlan, check_host_arguments, needs_values, run_on_meta
from analyzer.trace.standins.plans import Plan, Trial
from analyzer.trace.standins.shape_rules import ATTENTION, RECURRENT, by_rule
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.tensors import CPU, META, swap
from analyzer.trace.torch_internals.modes import autocast_dtype_at_call, no_function_modes
from handles import Op

PLANS_KEPT = 1 << 14
_KEYED_AS_IS = frozenset({int, type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
# Common composite operators whose results and temporaries depend on no autocast and no setting.
_BY_ARGUMENTS_ALONE = frozenset(
    f"aten::{name}" for name in "batch_norm layer_norm group_norm dropout softmax adaptive_avg_pool2d".split()
)
_DEPEND_ON_CUDNN = frozenset({"aten::batch_norm", "aten::native_batch_norm"})

plans: dict[tuple, Plan] = {}  # for torch's own operators, shared by all analyses


class NotAllStandIns(Exception):
    """An argument is a real, sparse, nested or quantized tensor, or a packed weight."""


def key_of(values: Any, tensors: list[StandIn]) -> tuple:
    """The arguments as a key. Their stand-ins are added to ``tensors``."""
    key: list[Any] = []
    for value in values:
        cls = type(value)
        if cls is StandIn:
            tensors.append(value)
            key.append(value.standin_layout)
        elif cls in _KEYED_AS_IS:
            key.append(value)
        elif cls is float or cls is bool or cls is complex:  # 1, 1.0 and True are equal, but promote differently
            key.append((cls, value))
        elif cls is list or cls is tuple:
            key.append((cls, *value) if _KEYED_AS_IS.issuperset(map(type, value)) else (cls, key_of(value, tensors)))
        elif isinstance(value, torch.Generator):
            key.append(cls)
        else:
            raise NotAllStandIns
    return tuple(key)


class Planner:
    """Whatever decides a plan is in its key, or a report would depend on earlier analyses."""

    def __init__(self, *, detail: bool) -> None:
        self._detail = detail
        self._custom_plans: dict[tuple, Plan] = {}  # a library can give its operator another fake kernel at any time
        self._need_values: set[tuple] = set()

    def find(self, operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn]) -> Plan:
        """The call's plan. Its stand-ins are added to ``tensors``. Passes with and without detail share the plans."""
        key: tuple = (operator, torch.get_default_dtype(), key_of(args, tensors))
        if kwargs:
            key += (tuple(kwargs), key_of(kwargs.values(), tensors))
        if operator.is_composite and not (operator.is_view or operator.name in _BY_ARGUMENTS_ALONE):
            key += (_circumstances(operator, args, kwargs, tensors),)
        elif operator.ends_in_matmul:
            key += (_autocast(operator, tensors),)
        elif operator.name in DEPEND_ON_SIZE_OF_GPU:
            key += (assumed_gpu().sms,)
        elif operator.name in _DEPEND_ON_CUDNN:
            key += (torch.backends.cudnn.enabled,)
        table = plans if operator.is_builtin else self._custom_plans
        plan = table.get(key)
        if plan is None:
            plan = self._make_unless_failed(key, operator, args, kwargs, tensors)
            if len(table) >= PLANS_KEPT:
                table.clear()
            table[key] = plan
        elif self._detail and plan.listing is None:
            with no_function_modes():
                plan.listing = self._listing(plan, args, kwargs, tensors, {})
        return plan

    def _make_unless_failed(
        self, key: tuple, operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn]
    ) -> Plan:
        """Finding out that a call needs values is slow, and a loop over experts makes such calls by the thousand."""
        if key in self._need_values:
            raise NoPlan
        try:
            return self.make(operator, args, kwargs, tensors, {})[0]
        except Exception as error:
            if needs_values(error):
                self._need_values.add(key)
            raise

    def make(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], given: list[StandIn], known: dict[int, Tensor]
    ) -> tuple[Plan, Trial]:
        """A new plan, and the run that it was read from. ``known`` has real tensors to use, by a stand-in's ``id``."""
        autocast = _autocast(operator, given)
        with no_function_modes():
            ruled = by_cuda_rule(operator, args, kwargs, given)
            ruled = ruled or by_rule(operator, args, kwargs, autocast=bool(autocast))
            trial = ruled and Trial(given, *ruled)
            if trial is None and operator.has_temporaries:
                trial = self._in_pieces(operator, args, kwargs, known)
            trial = trial or Trial(*run_on_meta(operator, args, kwargs, known))
            if operator.ends_in_matmul and autocast and trial.result.dtype is torch.float32:
                trial = trial._replace(result=trial.result.to(autocast[1]))
            if not ruled or operator.written:
                check_call(operator, args, kwargs, given)
            plan = Plan(operator, args, kwargs, given, trial, autocast)
            if self._detail:
                listed = trial.pieces and not cuda_body(operator, args, kwargs) and trial.pieces.listing
                plan.listing = listed or self._listing(plan, args, kwargs, given, known)
            return plan, trial

    def _listing(self, plan: Plan, args: tuple, kwargs: dict[str, Any], given: list[StandIn], known: dict) -> Listing:
        """The call's kernels. They are found apart from the rest of the plan, which detail must not change."""
        operator = plan.operator
        listing = self.listing_on_gpu(operator, args, kwargs)
        is_whole = operator.name in cuda_kernels.WHOLE and given[0].is_cuda
        if listing is None and operator.is_composite and not is_whole:
            listing = self._listing_of_pieces(operator, args, kwargs, known)
        return listing or plan.as_own_kernel(given)

    def listing_on_gpu(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Listing | None:
        """None unless CUDA takes this call apart in a way of its own."""
        with no_function_modes():
            body = cuda_body(operator, args, kwargs)
            listing = body and self._listing_of_pieces(operator, args, kwargs, {}, body)
        return listing and listing._replace(temporaries=(-1,) * len(listing.temporaries))  # they are not a plan's

    def _listing_of_pieces(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], known: dict, body: Any = None
    ) -> Listing | None:
        with suppress(Exception):  # the CPU's pieces may refuse a call that a rule took; it is then listed whole
            if (trial := self._in_pieces(operator, args, kwargs, known, body)) and trial.pieces:
                return trial.pieces.listing
        return None

    def _in_pieces(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], known: dict, body: Any = None
    ) -> Trial | None:
        """Run a composite operator on new stand-ins. None if it reads their values."""
        operands: list[Tensor] = []

        def renew(value: Any) -> Any:
            if type(value) is not StandIn:
                return CPU if value == META else value
            twin = stand_in(value.standin_layout, Storage(value.standin_layout.nbytes), value.requires_grad)
            operands.append(known.get(id(value), twin))
            return operands[-1]

        def run_kernel(piece: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Op]:
            tensors: list[StandIn] = []
            plan = self.find(piece, args, kwargs, tensors)
            return plan.apply(tensors, Storage), plan.work.op

        try:
            check_host_arguments(operator, args, kwargs, known)
            args, kwargs = swap((args, kwargs), (StandIn, torch.device), renew)
            result, pieces = run_in_pieces(operator, args, kwargs, run_kernel, detail=self._detail, body=body)
        except Exception as error:
            if isinstance(error, NotAllStandIns) or needs_values(error):
                return None
            raise
        return Trial(operands, result, pieces.scratch, pieces.copied, pieces)


def _circumstances(operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn]) -> Any:
    """What decides a composite operator's pieces besides its arguments. Even ``requires_grad`` does, in matmul."""
    if not tensors:
        return None
    device = device_named(tensors[0].standin_layout.device_type)
    if not operator.has_temporaries:
        return device.kernel_settings()
    if operator.name == ATTENTION:
        choice: Any = device.attention_choice(args, kwargs)
    else:
        choice = (operator.name in RECURRENT or operator.name == "aten::instance_norm") and device.kernel_settings()
    return choice, _autocast(operator, tensors), *[tensor.requires_grad for tensor in tensors]


def _autocast(operator: Operator, tensors: list[StandIn]) -> tuple[str, torch.dtype] | None:
    """The device type and dtype of the autocast that reaches the operator's pieces."""
    if not (operator.has_temporaries or operator.ends_in_matmul) or not tensors:
        return None
    device_type = tensors[0].standin_layout.device_type
    if operator.has_autocast_rule(device_type):
        return None
    dtype = autocast_dtype_at_call(device_type)
    return None if dtype is None else (device_type, dtype)
