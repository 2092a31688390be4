"""Operators, their kernels, and the autograd engine."""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from operator import attrgetter, or_
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from analyzer.trace.torch_internals import interception

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

READ_SCALAR, COPY_TO = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._to_copy.default
COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
STRUCTURED = _C.DispatchKey.CompositeExplicitAutogradNonFunctional  # makes the outputs, then calls the out= form
AUTOCAST_KEYS = {name[8:].lower(): key for name, key in _C.DispatchKey.__members__.items() if name[:8] == "Autocast"}
_PYTHON_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?: registered at .*?(?:\.py|<[^>]*>|/dev/null):\d+ ::", re.MULTILINE)

schema_of = attrgetter("_schema")
attention_kernel_choice = torch._fused_sdp_choice  # 0 is the unfused kernel
onednn_is_enabled = _C._get_mkldnn_enabled  # ten times as fast as the public attribute
next_node_number = _C._autograd._get_sequence_nr
running_node = _C._current_autograd_node
active_transform = _C._functorch.peek_interpreter_stack  # vmap, grad and the like


def operator_names() -> set[str]:
    return {name.partition(".")[0] for name in _C._dispatch_get_all_op_names()}


def has_kernel(func: Any, key: Any) -> bool:
    try:
        return _C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
    except RuntimeError:  # a TorchScript primitive, which the dispatcher does not have
        return False


def call_kernel(func: Any, key: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func._op_dk(key, *args, **kwargs)


def autocast_keys_except(device_types: Container[str]) -> Any:
    keys = (_C.DispatchKeySet(key) for name, key in AUTOCAST_KEYS.items() if name not in device_types)
    return functools.reduce(or_, keys, _C.DispatchKeySet(interception.KEY))  # where a pretended GPU's autocast runs


def python_body(func: Any, device_type: str) -> Any:
    """A function that runs a custom operator's own body, if that is written in Python; else None."""
    dump, device = _C._dispatch_dump(func.name()), device_type.upper()
    in_python = _PYTHON_KERNEL.findall(dump)
    composite = "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CompositeImplicitAutograd"
    for key in (device, *composite, "CUDA"):
        if key in in_python:
            backend = getattr(_C.DispatchKey, "CUDA" if key == "CUDA" else device)
            return functools.partial(func.redispatch, _C.DispatchKeySet(backend))
        if re.search(rf"^{key}\b", dump, re.MULTILINE):
            return None
    return None


def eager_form(higher_order_operator: Any) -> Any:
    return higher_order_operator.py_kernels.get(_C.DispatchKey.CompositeExplicitAutograd)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def run_backward(loss: Tensor) -> None:
    """``loss.backward()`` without the Python wrapper, which would take the function mode off for the whole pass."""
    torch.autograd.Variable._execution_engine.run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def when_backward_ends(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
