"""CUDA's fused kernels for DTensors. They run on the local parts, where each rank's rows need no other's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from analyzer.trace.tensors import tensors_in
from analyzer.trace.torch_internals.dtensor import dtensor_class

Arguments = dict[str, Any]


def on_local_parts(name: str, kernel: Callable[[Any, Arguments], Any], func: Any, named: Arguments) -> Any:
    """What ``kernel`` gives, which is None where torch is to take the operator apart."""
    cls = dtensor_class()
    if name == "dropout" or not any(isinstance(tensor, cls) for tensor in tensors_in(named)):
        return kernel(func, named)
    first = next(iter(named.values()))
    if not isinstance(first, cls) or (local := _local_arguments(name, named, first)) is None:
        return None
    if (result := kernel(func, local)) is None:
        return None
    return cls.from_local(result, first.device_mesh, first.placements, **_whole_layout(first, result))


def _local_arguments(name: str, named: Arguments, first: Any) -> Arguments | None:
    """None if a rank needs more than its own part."""
    cls, placements = dtensor_class(), first.placements
    if name == "rms_norm":
        rows, alike = first.dim() - len(named["normalized_shape"]), ["input"]
    elif name == "scaled_dot_product_attention":
        rows, alike = first.dim() - 2, ["query", "key", "value"]
    else:
        return None
    if not all(place.is_replicate() or (place.is_shard() and place.dim < rows) for place in placements):
        return None
    # Each rank finds its own share of the gradient of what all ranks hold whole.
    partial = sys.modules["torch.distributed.tensor.placement_types"].Partial()
    shares = [partial if place.is_shard() else place for place in placements]
    local = dict(named)
    for key, value in named.items():
        if key in alike and getattr(value, "placements", None) != placements:
            return None
        if isinstance(value, cls):
            if value.placements != placements and not all(place.is_replicate() for place in value.placements):
                return None
            local[key] = value.to_local(grad_placements=None if value.placements == placements else shares)
    return local


def _whole_layout(first: Any, result: Any) -> dict[str, Any]:
    """The parts may be uneven, so the whole's shape is told. It lies in memory as the local result does."""
    shape = torch.Size((*first.shape[:-1], result.shape[-1]))
    strides, stride = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (result.stride(dim), -dim)):
        strides[dim], stride = stride, stride * shape[dim]
    return {"shape": shape, "stride": tuple(strides)}
