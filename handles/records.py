"""The plain records that pass between a tracer and a handle."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

CATEGORIES = ("conv", "matmul", "attention", "recurrent", "norm", "activation", "pooling", "resample", "other")
CONVENTIONS = ("macs", "flops", "fvcore", "thop")


@lru_cache(maxsize=128)
def _itemsize(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits.group()) // 8) if bits else 1


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """What a handle may know of a tensor: no values, only its shape and dtype.

    >>> TensorSpec((2, 3), "float16").numel
    6

    ``dtype`` is torch's name without the prefix. ``stored`` is the number of elements that a sparse or nested tensor
    really holds. A nested tensor has the ``shape`` of its padded form, and the shape of each of its items in ``parts``.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    stored: int | None = field(default=None, kw_only=True)
    parts: tuple[tuple[int, ...], ...] | None = field(default=None, kw_only=True)

    @property
    def numel(self) -> int:
        """The number of elements; for a sparse or nested tensor, the stored ones."""
        return math.prod(self.shape) if self.stored is None else self.stored

    @property
    def nbytes(self) -> int:
        return self.numel * _itemsize(self.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """One call of an operator.

    >>> a, b = TensorSpec((5, 7)), TensorSpec((7, 3))
    >>> Op("aten::mm", (a, b), (TensorSpec((5, 3)),), {"self": a, "mat2": b}).args["mat2"].shape
    (7, 3)

    ``name`` has its namespace and no overload. ``inputs`` and ``outputs`` are the tensors, in order, with lists
    flattened. ``args`` holds every argument under its schema name, in schema order, with defaults filled in: a tensor
    as a TensorSpec, a list as a tuple, a dtype, layout or device as text. ``tags`` are torch's tags for the operator
    (``pointwise``, ``reduction``), plus ``view`` where the schema says that the result may alias an input that is not
    written, and ``mutates`` where it says that an input is written.
    """

    name: str
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    tags: frozenset[str] = field(default=frozenset(), kw_only=True)


@dataclass(frozen=True, slots=True, init=False)
class Cost:
    """What one operator costs. ``flops`` defaults to twice ``macs``; ``fvcore`` and ``thop`` default to ``macs``.

    >>> Cost(macs=105, category="matmul").flops
    210
    """

    macs: int
    flops: int
    fvcore: int
    thop: int
    activations: int
    category: str

    def __init__(
        self,
        *,
        macs: int = 0,
        flops: int | None = None,
        activations: int = 0,
        category: str = "other",
        fvcore: int | None = None,
        thop: int | None = None,
    ) -> None:
        if category not in CATEGORIES:
            raise ValueError(f"category must be one of {', '.join(CATEGORIES)}, not {category!r}")
        macs = _count("macs", macs)
        put = object.__setattr__
        put(self, "macs", macs)
        put(self, "flops", 2 * macs if flops is None else _count("flops", flops))
        put(self, "fvcore", macs if fvcore is None else _count("fvcore", fvcore))
        put(self, "thop", macs if thop is None else _count("thop", thop))
        put(self, "activations", _count("activations", activations))
        put(self, "category", category)


def _count(name: str, value: Any) -> int:
    if type(value) is not int:
        try:
            value = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value
