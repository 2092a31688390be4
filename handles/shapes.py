"""Questions about shapes and dtypes that several families ask."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from handles.records import TensorSpec


def get_shape(value: Any) -> list[int] | None:
    """The sizes of a TorchScript value or a TensorSpec; None for anything but a tensor whose sizes are known.

    >>> get_shape(TensorSpec((2, 3)))
    [2, 3]
    """
    if isinstance(value, TensorSpec):
        return list(value.shape)
    if hasattr(value, "isCompleteTensor") and value.isCompleteTensor():
        return list(value.type().sizes())
    return None


def is_complex(value: Any) -> bool:
    """Whether an operand, a tensor or a Python number, is complex."""
    return "complex" in value.dtype if isinstance(value, TensorSpec) else isinstance(value, complex)


def width(spec: TensorSpec) -> int:
    """Real numbers per element: 0 for integers and booleans, 2 for complex, else 1 (quantized values are reals)."""
    dtype = spec.dtype
    if dtype.startswith(("int", "uint", "bool", "bits")):
        return 0
    return 2 if "complex" in dtype else 1


def reals(spec: TensorSpec) -> int:
    """The real numbers in a tensor, which is what one addition to each element costs."""
    return spec.numel * width(spec)


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that ``shapes`` broadcast to."""
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(0 if 0 in sizes else max(sizes) for sizes in columns)[::-1]


def rows(spec: TensorSpec, dim: int) -> int:
    """The number of one-dimensional slices that run along ``dim``; an empty slice is none."""
    if not spec.shape:
        return 1
    dim %= len(spec.shape)
    if spec.parts is not None and dim:
        return sum(rows(TensorSpec(part), dim - 1) for part in spec.parts)
    return spec.numel // spec.shape[dim] if spec.shape[dim] else 0
