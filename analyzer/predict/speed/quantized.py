"""Products with a quantized weight: in a narrow dtype, unpacking as they go, or after the whole is unpacked."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, ceil_div
from analyzer.predict.speed.operands import traffic
from analyzer.predict.speed.products import GROUPED, PLAIN, Sizes, grouped_sizes, operands_of, product, sizes_of, tiled
from handles import TensorSpec
from handles.packing import PackedSpec
from handles.table import qualify
from handles.traffic import bytes_moved

WEIGHT_ONLY = "weight-only product"
_PLAIN, _GROUPED = frozenset(qualify(PLAIN)), frozenset(qualify(GROUPED))
_ROWS_PER_UNPACKING = 128  # of the activations; each tile of so many unpacks the weight anew


class Way(Enum):
    FUSED = auto()  # the product unpacks the weight on its way to the multipliers
    UNPACKED_FIRST = auto()
    NARROW = auto()  # the activations are quantized too, and the product runs in that dtype


class QuantizedProduct(NamedTuple):
    x: TensorSpec
    weight: PackedSpec
    sizes: Sizes  # with the weight as (batch, k, n)
    nbytes: float

    def way(self, chip: Chip) -> Way:
        packing = self.weight.packing
        if packing.narrows_activations and packing.compute in chip.peaks:
            return Way.NARROW
        return Way.UNPACKED_FIRST if packing.unpacks_first(self.weight, self.sizes.m) else Way.FUSED

    def demands(self, chip: Chip) -> list[Demand]:
        x, weight, sizes, nbytes = self
        way, compute = self.way(chip), weight.packing.compute
        if way is Way.NARROW:
            narrowed = x.numel // (2 if compute == "float4" else 1)
            narrowing = Demand("cast", x.nbytes + narrowed, x.numel)
            return [narrowing, product(*sizes, compute, nbytes - x.nbytes + narrowed, chip)]
        dtype = x.dtype if weight.packing.narrows_activations else compute or x.dtype
        if way is Way.FUSED:  # its rows are the numbers that it unpacks
            unpacked = sizes.batch * sizes.n * sizes.k * ceil_div(sizes.m, _ROWS_PER_UNPACKING)
            return [tiled(WEIGHT_ONLY, *sizes, chip.unit(dtype), nbytes, chip)._replace(rows=unpacked)]
        plain = TensorSpec(weight.shape, dtype).nbytes
        unpacking = Demand("cast", weight.nbytes + plain, weight.numel)
        return [unpacking, product(*sizes, chip.unit(dtype), nbytes - weight.nbytes + plain, chip)]


def quantized_product(kernel: Kernel) -> QuantizedProduct | None:
    """None for any other kernel. Quantized experts have kernels of their own, which take all groups in one launch."""
    is_grouped = kernel.op.name in _GROUPED
    if not is_grouped and kernel.op.name not in _PLAIN:
        return None
    a, b = (place.spec for place in operands_of(kernel))
    if isinstance(b, PackedSpec):
        if is_grouped:
            return QuantizedProduct(a, b, grouped_sizes(kernel), bytes_moved(kernel.op))
        return QuantizedProduct(a, b, sizes_of(kernel), traffic(kernel))
    if isinstance(a, PackedSpec) and not is_grouped:
        batch, n, m, k = sizes_of(kernel)
        return QuantizedProduct(b, a, Sizes(batch, m, n, k), traffic(kernel))
    return None
