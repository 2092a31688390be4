"""Run an operator on meta tensors that are laid out like its stand-ins."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices import device_named
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.tensors import META, swap, tensors_in
from analyzer.trace.torch_internals.clues import READS_MEMORY, WANTS_VALUES
from analyzer.trace.torch_internals.dispatcher import COMPOSITE, STRUCTURED, call_kernel, python_body
from analyzer.trace.torch_internals.modes import dispatch_mode

# Arguments whose memory a kernel reads on the host without asking whether there is any.
_READ_ON_HOST = frozenset({"batch_sizes", "lengths", "tensor_indices_or_sections", "input_lengths", "target_lengths"})


class NoPlan(Exception):
    """The result cannot be told from layouts alone."""


def needs_values(error: Exception) -> bool:
    """Whether an operator may have failed only because its tensors have no values."""
    said = str(error)
    return isinstance(error, (NoPlan, NotImplementedError)) or any(p.search(said) for p in (WANTS_VALUES, READS_MEMORY))


def check_host_arguments(operator: Operator, args: tuple, kwargs: dict[str, Any], known: dict[int, Tensor]) -> None:
    if not _READ_ON_HOST.isdisjoint(operator.parameters):
        named = operator.bind(args, kwargs)
        if any(type(named.get(name)) is StandIn and id(named[name]) not in known for name in _READ_ON_HOST):
            raise NoPlan


def run_on_meta(
    operator: Operator, args: tuple, kwargs: dict[str, Any], known: dict[int, Tensor]
) -> tuple[list[Tensor], Any]:
    """The tensors that the operator got, and its result. ``known`` has real ones to use, by a stand-in's ``id``."""
    check_host_arguments(operator, args, kwargs, known)
    if operator.name.startswith("aten::quantize_per"):
        raise NoPlan  # the meta kernel gives a float tensor
    if not (operator.is_builtin or operator.has_kernel("Meta") or _is_python_composite(operator)):
        raise NoPlan  # a catch-all kernel of an extension may read memory
    operands: list[Tensor] = []
    device = next((device_named(t.standin_layout.device_type) for t in tensors_in(args)), None)

    def convert(value: Any) -> Any:
        if type(value) is StandIn:
            operands.append(known[id(value)] if id(value) in known else value.standin_layout.on_meta())
            return operands[-1]
        return META if type(value) is torch.device else None

    kinds = (StandIn, torch.device, torch.Generator)
    args, kwargs = swap(args, kinds, convert), swap(kwargs, kinds, convert) if kwargs else {}
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if not operands and "device" in operator.parameters:
        kwargs["device"] = META
    if operator.is_structured and not known:
        with dispatch_mode(_OutputsOnly(operator)):
            return operands, call_kernel(operator.func, STRUCTURED, args, kwargs)
    result = operator.func(*args, **kwargs)
    if device:
        result = device.correct_meta_result(operator.name, operator.bind(args, kwargs), result)
    return operands, result


def _is_python_composite(operator: Operator) -> bool:
    return operator.has_kernel(COMPOSITE) and python_body(operator.func, "cpu") is not None


class _OutputsOnly:
    """Most of torch's meta kernels are slow Python. A structured operator also has C++ that checks its arguments and
    makes its outputs, and then calls its own out= form to fill them. This mode skips that call."""

    def __init__(self, operator: Operator) -> None:
        self._name = operator.name.removesuffix("_")

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        piece = operator_of(func)
        if piece.name != self._name or not piece.written:
            return func(*args, **kwargs or {})
        outputs = tuple(kwargs[name] for name in piece.written)
        return outputs if len(outputs) > 1 else outputs[0]
