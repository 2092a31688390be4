"""The parameters of bitsandbytes. They are told by their attributes, so that the library need not be installed."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.tensors import spec_of, torch_name
from handles import TensorSpec


def is_bitsandbytes(cls: type) -> bool:
    return cls.__module__.startswith("bitsandbytes.")


def unpacked_spec(parameter: Tensor) -> TensorSpec:
    """A 4-bit parameter is a column of bytes, two numbers to each. Its state has the shape that it stands for."""
    state = parameter.__dict__.get("quant_state")
    shape = getattr(state, "shape", None)
    return spec_of(parameter) if shape is None else TensorSpec(tuple(shape), torch_name(state.dtype))  # type: ignore[union-attr]


def as_loaded(parameter: Any) -> Tensor:
    """The library quantizes a parameter as it moves to a device, but not to meta. This gives what it would be there."""
    functional, attributes = sys.modules["bitsandbytes"].functional, copy.copy(vars(parameter))
    if not (parameter.is_meta and parameter.is_floating_point()) or attributes.get("has_fp16_weights"):
        return parameter
    plain = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    if "blocksize" in attributes and attributes.get("quant_state") is None:
        options = {
            name: attributes[name] for name in ("blocksize", "compress_statistics", "quant_type", "quant_storage")
        }
        with _tables_restored(functional):
            stored, attributes["quant_state"] = functional.quantize_4bit(plain, **options)
        attributes["bnb_quantized"] = True
    elif "SCB" in attributes:
        stored = attributes["CB"] = plain.to(torch.int8)
        attributes["SCB"] = plain.new_empty(len(plain), dtype=torch.float32)
    else:
        return parameter
    loaded = stored.as_subclass(type(parameter))
    vars(loaded).update(attributes)
    return loaded


@contextmanager
def _tables_restored(functional: Any) -> Iterator[None]:
    """The library keeps its code table on the first device that it quantizes on. On meta, that breaks later loads."""
    tables = getattr(functional, "name2qmap", {})
    before = set(tables)
    try:
        yield
    finally:
        for name in set(tables) - before:
            del tables[name]
