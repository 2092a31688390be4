"""Bytes behind tensors, each storage counted once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.describe import tensors_in, unpack
from analyzer.trace.sandbox import is_dense, is_wrapper, storages_of
from analyzer.trace.standin import StandIn


def footprint(tensors: Iterable[Tensor]) -> int:
    """A slice of something larger costs its own elements, and an expanded tensor its storage."""
    spans: dict[Any, int] = {}
    sizes: dict[Any, int] = {}
    for tensor in tensors:
        if type(tensor) is StandIn:
            key: Any = tensor._standin_storage
            sizes[key] = key.nbytes
            spans[key] = spans.get(key, 0) + tensor._standin_layout.own_bytes
        elif isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            continue
        elif is_dense(tensor) and not is_wrapper(tensor):
            storage = tensor.untyped_storage()
            key = storage._cdata
            # Zero strides mark a lazy layer's parameter in a simulation, which holds one element in place of them all.
            sizes[key] = storage.nbytes() if any(tensor.stride()) else tensor.nbytes
            spans[key] = spans.get(key, 0) + tensor.nbytes
        else:
            for storage in storages_of(tensor):
                sizes[storage._cdata] = spans[storage._cdata] = storage.nbytes()
    return sum(min(span, sizes[key]) for key, span in spans.items())


def packed_bytes(modules: list[torch.nn.Module]) -> int:
    """Bytes of the weights that quantized layers keep packed, outside their parameters."""
    classes = {cls for cls in set(map(type, modules)) if "quantized" in cls.__module__}
    packed = [
        value
        for module in (modules if classes else ())
        if type(module) in classes
        for value in vars(module).values()
        if isinstance(value, torch.ScriptObject)
    ]
    return footprint(tensors_in([unpack(value) for value in packed]))
