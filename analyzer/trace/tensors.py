"""Find the tensors in a value, describe them, and tell the memory behind them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Container, Iterable, Mapping
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedTensorMixin

from analyzer.errors import NeedsRealWeights
from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.objects import nested_shapes, sparse_parts
from handles import TensorSpec

ATOMS = frozenset({int, float, bool, complex, str, type(None)})
CPU, META = torch.device("cpu"), torch.device("meta")


def tensors_in(value: Any, *, objects: bool = False) -> list[Any]:
    """The tensors in nested containers and dataclasses, in order; with ``objects``, in any object's attributes too."""
    if isinstance(value, Tensor):
        return [value]
    found, seen, pending = [], set(), [value]
    while pending:
        item = pending.pop()
        if type(item) in ATOMS:
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, (list, tuple)):
                pending += reversed(item)
            elif isinstance(item, (dict, Mapping)):
                pending += reversed(list(item.values()))
            elif isinstance(item, (type, nn.Module, ModuleType, FunctionType, enum.Enum)):
                continue
            elif dataclasses.is_dataclass(item):
                pending += (getattr(item, field.name, None) for field in reversed(dataclasses.fields(item)))
            elif objects:
                pending += reversed(getattr(item, "__dict__", {}).values())
    return found


def swap(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """``value`` with ``change`` applied to each instance of ``kind``, through lists, tuples and dicts."""
    cls = type(value)
    if cls is list or cls is tuple:
        return cls([item if type(item) in ATOMS else swap(item, kind, change) for item in value])
    if cls is dict:
        return {key: swap(item, kind, change) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


@lru_cache(maxsize=128)
def torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def spec_of(tensor: Tensor) -> TensorSpec:
    layout = getattr(tensor, "standin_layout", None)
    if layout is not None:
        return layout.spec
    with no_function_modes():
        dtype = torch_name(tensor.dtype)
        if isinstance(tensor, UninitializedTensorMixin):
            return TensorSpec((0,), dtype)
        if tensor.is_nested:
            parts = nested_shapes(tensor)
            padded = (len(parts), *map(max, zip(*parts)))
            return TensorSpec(padded, dtype, stored=sum(TensorSpec(part).numel for part in parts), parts=parts)
        if tensor.layout is torch.strided or tensor.is_mkldnn:
            return TensorSpec(tuple(tensor.shape), dtype)
        return TensorSpec(tuple(tensor.shape), dtype, stored=sparse_parts(tensor)[0].numel())


def specs_of(value: Any) -> tuple[TensorSpec, ...]:
    layout = getattr(value, "standin_layout", None) if isinstance(value, Tensor) else None
    return tuple(map(spec_of, tensors_in(value))) if layout is None else (layout.spec,)


def show_specs(specs: Iterable[TensorSpec]) -> str:
    return ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in specs)


def is_dense(tensor: Tensor) -> bool:
    """Whether shape, strides and one storage say all there is to say about the tensor."""
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def parameters_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Plain tensors are ruled out first, since torch's test for a parameter is slow."""
    return [tensor for tensor in tensors if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class runs operators itself, as a stand-in or a quantized weight does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def view_of(storage: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def own_copy(tensor: Any) -> Tensor:
    """A copy of a lazy, sparse, nested, quantized or wrapper tensor."""
    if isinstance(tensor, UninitializedTensorMixin):
        return type(tensor)(requires_grad=tensor.requires_grad, device=tensor.device, dtype=tensor.dtype)
    if tensor.is_meta or (tensor.layout == torch.jagged and tensor.offsets().is_meta):
        raise NeedsRealWeights(
            "a sparse or nested tensor on the meta device does not say what it stores; pass a real one"
        )
    twin = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(twin, tensor.requires_grad)
    return twin.requires_grad_() if tensor.requires_grad else twin


def storages_of(tensor: Any) -> list[Any]:
    """The memory behind a tensor of any kind. Torch keeps one Python object for each storage, which identifies it."""
    if is_wrapper(tensor):
        if hasattr(tensor, "standin_storage"):
            return [tensor.standin_storage]
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
        return [storage for part in tensors_in([getattr(tensor, n) for n in names]) for storage in storages_of(part)]
    if isinstance(tensor, UninitializedTensorMixin) or tensor.is_mkldnn:
        return []
    return [part.untyped_storage() for part in ([tensor] if tensor.layout is torch.strided else sparse_parts(tensor))]


def footprint(tensors: Iterable[Any], whole: Container[Any] = ()) -> int:
    """Bytes behind the tensors, each storage once. A slice costs its elements, unless its storage is in ``whole``."""
    return sum(footprints(tensors, whole))


def footprints(tensors: Iterable[Any], whole: Container[Any] = ()) -> list[int]:
    """The same, for each storage."""
    spans: dict[Any, int] = {}
    for tensor in tensors:
        if (layout := getattr(tensor, "standin_layout", None)) is not None:
            storage = tensor.standin_storage
            spans[storage] = spans.get(storage, 0) + layout.own_bytes
            continue
        for storage in storages_of(tensor):
            sliceable = is_dense(tensor) and not is_wrapper(tensor)
            spans[storage] = spans.get(storage, 0) + (tensor.nbytes if sliceable else storage.nbytes())
    return [storage.nbytes() if storage in whole else min(span, storage.nbytes()) for storage, span in spans.items()]
