"""Matrix products: cuBLAS cuts the result into tiles, and the multiprocessors take them in waves."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from analyzer.graph import Kernel, Placement
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, Models, ceil_div, round_up
from analyzer.predict.speed.operands import itemsize, placed, traffic
from handles.traffic import bytes_moved

MODELS = Models()
PLAIN = "mm bmm addmm baddbmm addbmm _addmm_activation mv addmv dot vdot _int_mm _scaled_mm _scaled_mm_v2"
GROUPED = "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"

_TILES = ((256, 128), (128, 128), (256, 64), (128, 64), (64, 64), (128, 32), (64, 32), (128, 16), (64, 8))
_OPERAND_BYTES = {"float64": 8, "float32": 4, "tf32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "int8": 1}
_STEP_BYTES = 64  # of the contracted dimension, that a tile takes at a time
_STEPS_TO_FILL = 2  # before the first step's operands have arrived, and after the last while the result is stored
_STEPS_TO_SPLIT = 8  # the fewest for which a multiprocessor takes its own part of the contracted dimension
_LOADED_PER_CYCLE = 64  # bytes, from L2 into a multiprocessor; it only chooses the tile
_ALIGNMENT = 16  # bytes, that rows need for the fast kernels
_FAMILIES = {"float32": "float32 product", "float64": "float32 product", "float8": "8-bit product"}
_FAMILIES |= {"int8": "8-bit product", "float4": "4-bit product"}


class Sizes(NamedTuple):
    """Of (batch, m, k) @ (batch, k, n)."""

    batch: int
    m: int
    n: int
    k: int


def tiled(family: str, batch: int, m: int, n: int, k: int, unit: str, nbytes: float, chip: Chip) -> Demand:
    """(batch, m, k) @ (batch, k, n) with the tile that is fastest. Its ``elements`` are the bytes that tiles load.

    Large tiles load least, and small ones waste least at the edges and in the last wave.
    """
    size = _OPERAND_BYTES.get(unit, 0.5)
    step = int(_STEP_BYTES / size)
    flops_per_cycle = chip.peaks[unit] / chip.cycles
    choices = []
    for long_side, short_side in _TILES:
        tiles = batch * min(ceil_div(a, long_side) * ceil_div(b, short_side) for a, b in ((m, n), (n, m)))
        parts = max(1, min(chip.sms // max(tiles, 1), k // (_STEPS_TO_SPLIT * step)))
        depth = round_up(ceil_div(k, parts), step) + _STEPS_TO_FILL * step
        work = round_up(tiles * parts, chip.sms) * depth
        padded, loaded = 2 * work * long_side * short_side, work * (long_side + short_side) * size
        choices.append((padded / flops_per_cycle + loaded / _LOADED_PER_CYCLE, padded, loaded))
    _, padded, loaded = min(choices)
    return Demand(family, nbytes, loaded, flops=2 * batch * m * n * k, padded_flops=padded, dtype=unit)


def product(batch: int, m: int, n: int, k: int, unit: str, nbytes: float, chip: Chip, aligned: bool = True) -> Demand:
    family = _FAMILIES.get(unit, "product" if aligned else "unaligned product")
    return tiled(family, batch, m, n, k, unit, nbytes, chip)


def _is_aligned(matrix: Placement) -> bool:
    sizes, strides = matrix.spec.shape[-2:], (matrix.strides or ())[-2:]
    return 1 in sizes or not max(strides, default=0) * itemsize(matrix.spec) % _ALIGNMENT


def _packed(matrix: Placement) -> int:
    return 2 if matrix.spec.dtype.endswith("_x2") else 1  # two 4-bit numbers to an element


def operands_of(kernel: Kernel) -> tuple[Placement, ...]:
    """The two that are multiplied, which come after the addend if there is one."""
    first = int("add" in kernel.op.name)
    return kernel.inputs[first : first + 2]


def sizes_of(kernel: Kernel) -> Sizes:
    # (..., m, k) @ (..., k, n); a vector has no m or n
    a, b = operands_of(kernel)
    *batch, m, k = (1, *a.spec.shape)
    real_products = 4 if a.spec.dtype.startswith("complex") else 1
    return Sizes(prod(batch), m, b.spec.shape[-1] if len(b.spec.shape) > 1 else 1, k * _packed(a) * real_products)


def grouped_sizes(kernel: Kernel) -> Sizes:
    """The groups are taken to be of equal size."""
    # (g, m, k) @ (g, k, n). An operand without g is cut into the groups along m, k or n.
    a, b = operands_of(kernel)
    (m, k), n = a.spec.shape[-2:], b.spec.shape[-1]
    ranks = len(a.spec.shape), len(b.spec.shape)
    groups = a.spec.shape[0] if ranks == (3, 3) else placed(kernel, "offs").spec.numel
    sizes = [m, n, k * _packed(a)]
    if (cut := {(2, 3): 0, (3, 2): 1, (2, 2): 2}.get(ranks)) is not None:
        groups = max(1, min(groups, sizes[cut]))
        sizes[cut] = ceil_div(sizes[cut], groups)
    return Sizes(groups, *sizes)


@MODELS.add(PLAIN)
def matmul(kernel: Kernel, chip: Chip) -> list[Demand]:
    a, b = operands_of(kernel)
    aligned = all(map(_is_aligned, (a, b, *kernel.outputs)))
    return [product(*sizes_of(kernel), chip.unit(a.spec.dtype), traffic(kernel), chip, aligned)]


@MODELS.add(GROUPED)
def grouped(kernel: Kernel, chip: Chip) -> list[Demand]:
    """Before Hopper, torch launches a product for each group."""
    (groups, m, n, k), dtype, nbytes = grouped_sizes(kernel), kernel.inputs[0].spec.dtype, bytes_moved(kernel.op)
    if chip.capability[0] in (9, 10) and dtype not in ("float32", "float16"):
        return [product(groups, m, n, k, chip.unit(dtype), nbytes, chip)]
    return [product(1, m, n, k, chip.unit(dtype), nbytes / groups, chip)] * groups
