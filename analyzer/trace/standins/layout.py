"""All of a dense tensor but its values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from analyzer.graph import Placement
from analyzer.trace.devices.carriers import carried_by, carrier_of
from analyzer.trace.tensors import CPU, META, torch_name, view_of
from handles import TensorSpec

_LAYOUTS_KEPT = 1 << 15
_type_of = functools.cache(operator.attrgetter("type"))  # torch builds that text anew each time


class Layout:
    """Layouts are interned, so that they hash and compare by identity."""

    __slots__ = (
        "carrier",
        "device",
        "device_type",
        "dtype",
        "nbytes",
        "offset",
        "own_bytes",
        "shape",
        "size",
        "spec",
        "strides",
        "wrapper",
    )

    def __init__(self, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape: tuple[int, ...] = tuple(shape)
        self.size = torch.Size(shape)
        self.strides: tuple[int, ...] = strides
        self.offset, self.dtype, self.device = offset, dtype, device
        self.device_type = _type_of(device)
        self.spec = TensorSpec(self.shape, torch_name(dtype))
        self.carrier = carrier = carrier_of(device) if self.device_type == "cuda" else device
        self.wrapper = (self.shape, strides, offset, None, dtype, torch.strided, carrier, False)  # torch's arguments
        self.own_bytes = math.prod(shape) * dtype.itemsize
        last = offset + sum(map(operator.mul, shape, strides)) - sum(strides)
        self.nbytes = (last + 1) * dtype.itemsize if self.own_bytes else 0  # of storage, up to the last element

    @property
    def memory_order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        dims = list(range(len(self.shape)))
        dense = dense_layout(self.shape, self.dtype, self.device).strides
        if all(size == 1 or stride == usual for size, stride, usual in zip(self.shape, self.strides, dense)):
            return dims
        return sorted(dims, key=lambda dim: (-self.strides[dim], -self.shape[dim]))

    def placed_in(self, storage: int) -> Placement:
        return Placement(self.spec, self.strides, self.offset, str(self.device), storage)

    def view(self, storage: torch.UntypedStorage) -> Tensor:
        return view_of(storage, self.shape, self.strides, self.offset, self.dtype)

    def on_meta(self) -> Tensor:
        if not self.offset:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)
        whole = torch.empty(max(self.nbytes // self.dtype.itemsize, self.offset), dtype=self.dtype, device=META)
        return whole.as_strided(self.shape, self.strides, self.offset)


class Storage:
    """The memory that a stand-in and its views would share. ``value`` says how to compute it, where that is known."""

    __slots__ = ("__weakref__", "size", "value")

    def __init__(self, size: int, value: Any = None) -> None:
        self.size, self.value = size, value

    def nbytes(self) -> int:
        return self.size


layouts: dict[tuple, Layout] = {}


def _intern(key: tuple) -> Layout:
    if len(layouts) >= _LAYOUTS_KEPT:
        layouts.clear()
    # Meta tensors pass for CPU ones, so that fused kernels are chosen as in a real run.
    usual = (*key[:4], CPU if key[4] == META else key[4] if key[4] == CPU else carried_by(key[4]))
    layouts[key] = layout = Layout(*key) if usual == key else layouts.get(usual) or _intern(usual)
    return layout


def layout_of(tensor: Tensor, device: torch.device | None = None) -> Layout:
    key = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, device or tensor.device)
    return layouts.get(key) or _intern(key)


def dense_layout(shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] = ()) -> Layout:
    """``order`` lists the dimensions from the outermost in memory to the innermost. By default it is the shape's."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        stride *= shape[dim] or 1
    key = (tuple(shape), tuple(strides), 0, dtype, device)
    return layouts.get(key) or _intern(key)


def miniature(layout: Layout, device: torch.device) -> Tensor:
    """Real ones, at most two a side, laid out alike."""
    shape = [min(size, 2) for size in layout.shape]
    dense = dense_layout(shape, layout.dtype, device, layout.memory_order).strides
    strides = [new if old else 0 for old, new in zip(layout.strides, dense)]
    return torch.ones(max(math.prod(shape), 1), dtype=layout.dtype, device=device).as_strided(shape, strides)
