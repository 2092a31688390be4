"""Weights that torch keeps outside a module's parameters: packed by torch.ao, or frozen into a TorchScript graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.trace.torch_internals import torchscript
from analyzer.trace.torch_internals.objects import packed_tensors
from analyzer.trace.torch_internals.script_graphs import constants_of, is_frozen


def _may_hide_weights(cls: type) -> bool:
    homes = (base.__module__ for base in cls.__mro__)
    return torchscript.is_script_class(cls) or any("quantized" in home or "graph_module" in home for home in homes)


def looks_like_a_weight(constant: Any) -> bool:
    return (
        isinstance(constant, Tensor) and constant.dim() > 0 and (constant.is_floating_point() or constant.is_quantized)
    )


def hidden_weights(modules: Sequence[nn.Module]) -> Iterator[tuple[int, str, Tensor]]:
    """Each with the index of its module and a name. The biases count too."""
    classes = set(filter(_may_hide_weights, set(map(type, modules))))
    for index, module in enumerate(modules if classes else ()):
        if type(module) in classes:
            yield from ((index, name, tensor) for name, tensor in _hidden_in(module))


def _hidden_in(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    values: dict[str, Any] = torchscript.attributes_of(module) if torchscript.is_scripted(module) else vars(module)
    packed = [(name, value) for name, value in values.items() if isinstance(value, torch.ScriptObject)]
    for index, value in enumerate(constants_of(module) if is_frozen(module) else ()):
        if isinstance(value, torch.ScriptObject):
            packed.append((f"constant{index}", value))
        elif looks_like_a_weight(value):
            yield f"constant{index}", value
    if isinstance(weight := values.get("weight"), Tensor) and weight.is_quantized:  # PReLU's is not packed
        yield "weight", weight
    for name, value in packed:
        for part, tensor in packed_tensors(value):
            yield part if len(packed) == 1 else f"{name}_{part}", tensor
