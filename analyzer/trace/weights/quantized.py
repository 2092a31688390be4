"""Weights that stand for quantized ones: plain tensors that are marked so, and tensor subclasses such as torchao's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from analyzer.trace.tensors import footprint, footprints, is_wrapper, storages_of
from analyzer.trace.torch_internals.dtensor import local_parts
from handles.packing import Packing

_MARK = "_flop_analyzer_packing"  # an attribute, since the copy of a model keeps those of its tensors


def mark_packed(weight: Tensor, packing: Packing) -> None:
    """Have the dispatch tracer count the weight's bytes as this packing has them. Its values stay as they are."""
    setattr(weight, _MARK, packing)


def keep_mark(weight: Tensor, twin: Tensor) -> None:
    if _MARK in weight.__dict__:
        mark_packed(twin, weight.__dict__[_MARK])


def packings_of(tensors: Sequence[Any]) -> dict[Any, Packing]:
    """By the storage of each of these tensors that is quantized, which its views share."""
    found = {}
    for tensor in local_parts(tensors):
        if packing := tensor.__dict__.get(_MARK) or _packing_of_subclass(tensor):
            found[storages_of(tensor)[0]] = packing
    return found


def _packing_of_subclass(tensor: Any) -> Packing | None:
    """A subclass that wraps fewer bytes than its elements would take, or the stand-in for one."""
    if (layout := getattr(tensor, "standin_layout", None)) is not None:
        is_smaller = tensor.standin_storage.size < layout.nbytes
    else:
        is_smaller = is_wrapper(tensor) and 0 < footprint([tensor]) < tensor.numel() * tensor.element_size()
    return Packing(footprint([tensor]), tensor.numel()) if is_smaller and isinstance(tensor, nn.Parameter) else None


def stored_sizes(weights: Sequence[Tensor]) -> list[int]:
    """The bytes of each storage behind these weights, with the marked ones at their packed size."""
    weights = local_parts(weights)
    marked = {storages_of(weight)[0]: vars(weight)[_MARK].nbytes for weight in weights if _MARK in weight.__dict__}
    if not marked:
        return footprints(weights)
    storages = dict.fromkeys(storage for weight in weights for storage in storages_of(weight))
    return [marked.get(storage, plain) for storage, plain in zip(storages, footprints(weights))]
