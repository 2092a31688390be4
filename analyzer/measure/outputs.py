"""A module's output as plain tensors in plain containers, and a summary of each tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.tensors import torch_name

_SCALARS = (bool, int, float, str)
_CHUNK = 1 << 18  # elements that are widened to 64 bits at a time

Path = tuple[Any, ...]


def snapshot(value: Any, found: Callable[[Path, Tensor], None], path: Path = ()) -> Any:
    """A copy that ``torch.load(weights_only=True)`` accepts. An object of any other kind becomes None."""
    if isinstance(value, Tensor) and not value.is_nested:
        found(path, tensor := _plain_copy(value))
        return tensor
    if isinstance(value, (Tensor, list, tuple)):
        items = value.unbind() if isinstance(value, Tensor) else value
        copies = [snapshot(item, found, (*path, index)) for index, item in enumerate(items)]
        return tuple(copies) if isinstance(value, tuple) else copies
    if not isinstance(value, (Mapping, type)) and dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        pairs = ((key if type(key) in (str, int) else str(key), item) for key, item in value.items())
        return {key: snapshot(item, found, (*path, key)) for key, item in pairs}
    return value if type(value) in _SCALARS else None


def _plain_copy(tensor: Tensor) -> Tensor:
    """On the CPU, and with a storage of its own size: torch.save writes all of the storage behind a view."""
    tensor = tensor.detach()
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        return tensor.to("cpu", copy=True)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    copy.copy_(tensor)
    return copy


def summarise(tensor: Tensor) -> dict[str, Any]:
    """``min``, ``max`` and ``mean`` are of the finite elements, as JSON has no others; None if there are none."""
    lows, highs, total, finite, nans, infinities = [], [], 0.0, 0, 0, 0
    scale = 2.0 ** tensor.numel().bit_length()  # keeps the sum finite, and rounds nothing
    for chunk in _chunks(tensor):
        good = chunk.isfinite()
        if not good.all():
            bad = int(chunk.isnan().sum())
            nans, infinities = nans + bad, infinities + int((~good).sum()) - bad
            chunk = chunk[good]
        if len(chunk):
            lows.append(chunk.min().item())
            highs.append(chunk.max().item())
            total += (chunk.double() / scale).sum().item()
            finite += len(chunk)
    if zeros := tensor.numel() - finite - nans - infinities:  # those that a sparse tensor leaves out
        lows, highs, finite = [*lows, 0], [*highs, 0], finite + zeros
    low, high = min(lows, default=0), max(highs, default=0)
    mean = min(max(total / max(finite, 1) * scale, low), high)
    figures = {"min": low, "max": high, "mean": float(mean)}
    return {
        "shape": list(tensor.shape),
        "dtype": torch_name(tensor.dtype),
        **(figures if finite else dict.fromkeys(figures)),
        "nan_count": nans,
        "inf_count": infinities,
    }


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The stored elements as int64 or float64; complex ones as their magnitudes."""
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    for chunk in tensor.reshape(-1).split(_CHUNK):
        if chunk.is_complex():
            yield chunk.to(torch.complex128).abs()
        else:
            yield chunk.double() if chunk.is_floating_point() or chunk.dtype is torch.uint64 else chunk.long()
