"""Quantized weights. Such a weight keeps its shape and dtype, so that its counts are the plain model's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from handles.records import TensorSpec


class Packing(NamedTuple):
    """How one weight is stored, and which kind of kernel multiplies it."""

    nbytes: int  # of the whole weight, with its scales and zero points
    numel: int
    compute: str = ""  # the dtype that the activations are brought to for the product; empty if they stay as they are
    fused_rows: int = 1024  # for more rows of activations, the weight is unpacked into a temporary first

    def unpacks_first(self, weight: TensorSpec, rows: int) -> bool:
        """Stacked experts have kernels that unpack as they go, and an 8-bit or 4-bit product unpacks nothing."""
        return rows > self.fused_rows and len(weight.shape) == 2 and not self.narrows_activations

    @property
    def narrows_activations(self) -> bool:
        return self.compute in ("int8", "float8", "float4")


@dataclass(frozen=True, slots=True)
class PackedSpec(TensorSpec):
    """A quantized weight, or a view of one, which has its share of the stored bytes."""

    packing: Packing = field(kw_only=True)

    @property
    def nbytes(self) -> int:
        return self.bytes_of(self.numel)

    def bytes_of(self, elements: int) -> int:
        return elements * self.packing.nbytes // self.packing.numel
