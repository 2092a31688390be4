"""A library's own operators that have no handle: counted by torch's formula, or by their bodies, or else unknown."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from analyzer.graph import Kernel, Node
from analyzer.trace.devices.carriers import carried_by
from analyzer.trace.operators import Operator
from analyzer.trace.outcomes import NeedsValues
from analyzer.trace.recording import Recording
from analyzer.trace.tensors import tensors_in
from analyzer.trace.torch_internals.dispatcher import python_body
from analyzer.trace.torch_internals.fsdp import body_of_compiled_copy
from handles import Cost, Op

_ALLOCATION = re.compile(r"aten::(new_)?(empty|zeros)(_like|_strided)?")


class CustomOperators:
    """``record`` runs and records an operator, ``own_kernel`` lists it whole, and ``modes`` records Python.

    On stand-ins, one way of running an operator may fail where another works. With ``recovers``, the other is tried.
    """

    def __init__(
        self,
        recording: Recording,
        record: Callable[[Operator, tuple, dict[str, Any]], Any],
        own_kernel: Callable[[Op, Any, Any], tuple[Kernel, ...]],
        modes: Callable[[], AbstractContextManager],
        *,
        recovers: bool,
    ) -> None:
        self._recording, self._record, self._modes, self._recovers = recording, record, modes, recovers
        self._own_kernel = own_kernel
        self._opaque: set[str] = set()  # those whose bodies turned out not to be all torch operators

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        formulas = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
        formula = formulas.get(operator.func.overloadpacket)
        if formula is None:
            return self._run_body(operator, args, kwargs)
        start = len(self._recording.nodes)
        try:
            result = self._record(operator, args, kwargs)
        except (Exception, NeedsValues) as error:  # it has no meta kernel, but its body may run on stand-ins
            if not self._recovers:
                raise
            self._recording.recover_from(error)
            result = self._run_body(operator, args, kwargs)
        flops, op = int(formula(*args, **kwargs, out_val=result)), operator.describe(args, kwargs, result)
        kernels = self._own_kernel(op, (args, kwargs), result)
        self._recording.replace_since(start, op, lambda _: Cost(macs=flops // 2, flops=flops), kernels)
        return result

    def _run_body(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Count the body if it is Python that only calls torch operators.

        A compiled body is not opened: its own loops would be missed, and it would read a stand-in's null pointer.
        """
        device_type = next((carried_by(x.device).type for x in tensors_in(args) if not x.is_cpu), "cpu")
        body = None if operator.name in self._opaque else python_body(operator.func, device_type)
        if body is None and self._recovers and device_type == "cuda" and operator.name not in self._opaque:
            body = python_body(operator.func, "cpu")  # the counts are the same on every device
        body = body or body_of_compiled_copy(operator.name, kwargs)
        if body is None:
            return self._record(operator, args, kwargs)
        recording = self._recording
        start, escapes = len(recording.nodes), len(recording.escapes)
        try:
            with operator.autocast_inside(), self._modes(), torch.no_grad():
                result = body(*args, **kwargs)
        except (Exception, NeedsValues) as error:
            if not self._recovers or (isinstance(error, NeedsValues) and not error.raw_memory):
                raise
            recording.recover_from(error)
            recording.rewind(start, escapes)
            self._opaque.add(operator.name)
            return self._record(operator, args, kwargs)
        if len(recording.escapes) > escapes or only_allocates(recording.nodes[start:]):
            recording.rewind(len(recording.nodes), escapes)
            op = operator.describe(args, kwargs, result)
            recording.replace_since(start, op, kernels=self._own_kernel(op, (args, kwargs), result))
        return result


def only_allocates(body: list[Node]) -> bool:
    """Whether these operators make room for a result and never fill it, so that compiled code must have."""
    working = [node.op.name for node in body if "view" not in node.op.tags]
    return bool(working) and all(map(_ALLOCATION.fullmatch, working))
