"""What it takes to put a model on another device, beyond moving its tensors."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx, nn

# From packing a sequence, ``tensor_split`` and ``numpy()``, each given a tensor on a GPU. Under a dispatch mode,
# TorchScript drops the text of an error, so any of its errors may be one of these.
WANTS_CPU_TENSOR = re.compile(
    r"1D CPU int64 tensor|to be on (cpu|CPU)|Use Tensor\.cpu\(\)|in the TorchScript interpreter"
)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_autocast_region(target: Any) -> bool:
    """Whether this is export's form of ``with torch.autocast(...)``. Its first argument is the type of device."""
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() == "wrap_with_autocast"


def set_own_graph(module: nn.Module, graph: fx.Graph) -> None:
    """Make a shallow copy of a module run another graph, and leave the original as it is."""
    if isinstance(module, fx.GraphModule):  # its code is in its class, and each call of __new__ makes a class
        shared = type(module)
        module.__class__ = type(shared.__new__(shared))
        type(module).__name__ = shared.__name__
    module.graph = graph  # type: ignore[assignment]
