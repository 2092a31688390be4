"""Find the calls of torch's Python functions that name a GPU, and send their tensors elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices.carriers import GPU, carried_by
from analyzer.trace.torch_internals.dispatcher import OpOverload
from analyzer.trace.torch_internals.gpu_state import default_device_for

MOVES = frozenset({Tensor.to, Tensor.cuda, Tensor.type, Tensor.pin_memory})
Call = tuple[Any, tuple, dict[str, Any]]  # a function and its arguments


def gpu_named(value: Any) -> torch.device | None:
    """The GPU that an argument for a device names, if it names one."""
    if type(value) is int:
        return torch.device("cuda", value)
    if type(value) is str and value.startswith("cuda"):
        value = torch.device(value)
    return carried_by(value) if type(value) is torch.device and value.type == "cuda" else None


def rerouted(func: Any, args: tuple, kwargs: dict[str, Any], place: Callable[[torch.device], Any]) -> Call | None:
    """The same call with ``place(gpu)`` for the GPU that it names. None if it names none."""
    if func is Tensor.cuda:
        named = dict(zip(("device", "non_blocking", "memory_format"), args[1:]), **kwargs)
        gpu = gpu_named(named.pop("device", None)) or GPU
        return Tensor.to, args[:1], {**named, "device": place(gpu)}
    if func is Tensor.type:
        dtype = dtype_of_cuda_type(next(iter((*args[1:], kwargs.get("dtype")))))
        return None if dtype is None else (Tensor.to, (args[0], place(GPU), dtype), {})
    if len(args) > 1 and (func is Tensor.to or isinstance(func, OpOverload)):
        takes_names = func is Tensor.to  # an operator takes only a torch.device, and its ints are sizes
        for position, value in enumerate(args[:2] if takes_names else args):
            if (takes_names or type(value) is torch.device) and (found := gpu_named(value)):
                return func, (*args[:position], place(found), *args[position + 1 :]), kwargs
    given = kwargs.get("device")
    found = gpu_named(default_device_for(func) if given is None else given)
    return None if found is None or func is torch.device else (func, args, {**kwargs, "device": place(found)})


def without_pinning(func: Any, args: tuple, kwargs: dict[str, Any]) -> Call:
    """Pinned memory takes a driver, and is like any other memory on the host."""
    if func is Tensor.pin_memory:
        return Tensor.clone, args[:1], {}
    return func, args, {**kwargs, "pin_memory": False} if kwargs.get("pin_memory") else kwargs


def dtype_of_cuda_type(kind: Any) -> torch.dtype | None:
    """For ``torch.cuda.FloatTensor`` and its like, or their names."""
    name = kind if isinstance(kind, str) else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    return getattr(torch, name.removeprefix("torch.cuda.")).dtype if name.startswith("torch.cuda.") else None
