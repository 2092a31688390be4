"""What a GPU sustains, and the seconds that a demand takes at those rates.

The formulas are plain arithmetic, so the script that fits the constants runs them on tensors.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from analyzer.predict.gpu import Gpu
from analyzer.predict.speed import fitted
from analyzer.predict.speed.chip import Chip, float32_lanes
from analyzer.predict.speed.demand import Demand

# How sharply the power limit takes over from the peak. Tensor cores draw in bursts, which lower the clock early.
_POWER_OVERLAP = {"tensor": 3, "float32": 8}
# A FLOP's energy goes with a power of the size of the chip's process. No old tensor cores were measured to fit theirs.
_GROWTH_OF_TENSOR_ENERGY = 0.7
_WITH_GDDR6 = ((7, 5), (8, 6), (8, 9))


class Family(NamedTuple):
    """How well a family of kernels uses any GPU."""

    arithmetic: float = 1.0  # its share of the rate that the GPU sustains in a large product
    memory: float = 1.0  # its share of the bandwidth that the GPU sustains
    per_element: float = 0.0  # cycles of one multiprocessor
    per_row: float = 0.0


class Rates(NamedTuple):
    flops: float  # for the demand's dtype
    bandwidth: float
    cycles: float


FAMILIES = {name: Family(**values) for name, values in fitted.FAMILIES.items()}


def limits(demand: Demand, family: Family, rates: Rates) -> tuple[float, float, float]:
    """The seconds that the demand's products, its bytes and its other instructions would each take alone."""
    cycles = demand.elements * family.per_element + demand.rows * family.per_row
    return (
        demand.padded_flops / (rates.flops * family.arithmetic),
        demand.bytes / (rates.bandwidth * family.memory * demand.busy),
        cycles / (rates.cycles * demand.busy),
    )


def overlapped(parts: tuple[float, ...], power: float) -> float:
    """Between the sum of the parts, for a ``power`` of 1, and the largest: no overlap is perfect."""
    return sum(part**power for part in parts) ** (1 / power)


def efficiency_of(dtype: str) -> str:
    """Which of a GPU's efficiencies applies to products in this unit."""
    return "float32" if dtype in ("float32", "float64") else "tensor"


def expected_efficiency(gpu: Gpu, chip: Chip, shared: Mapping[str, float] = fitted.SHARED) -> dict[str, float]:
    """The efficiencies that follow from a card's datasheet. Its power limit caps the FLOPs that it can pay for."""
    shares = {"memory": shared["memory, GDDR6" if chip.capability in _WITH_GDDR6 else "memory"]}
    lanes = f"{float32_lanes(chip.capability)} lanes"  # of 128, half share their issue slots with integers
    for name, dtype, kind in (("tensor", "float16", _tensor_cores(chip)), ("float32", "float32", lanes)):
        exponent = _GROWTH_OF_TENSOR_ENERGY if name == "tensor" else shared["growth of float32's energy"]
        growth = (_process_nm(chip.capability) / 5) ** exponent
        watts_at_peak = chip.peaks.get(dtype, 0) * 1e-12 * shared[f"pJ per {name} FLOP, {kind}"] * growth
        over_the_limit = watts_at_peak / gpu.watts if gpu.watts else 0
        shares[name] = 1 / overlapped((1 / shared[f"{name}, {kind}"], over_the_limit), _POWER_OVERLAP[name])
    return shares


def rates_of(gpu: Gpu, chip: Chip, shared: Mapping[str, float]) -> dict[str, Rates]:
    """For each unit of ``chip.peaks``."""
    shares = {**expected_efficiency(gpu, chip, shared), **gpu.efficiency}
    bandwidth = chip.bandwidth * shares["memory"]
    return {
        dtype: Rates(peak * shares[efficiency_of(dtype)], bandwidth, chip.cycles) for dtype, peak in chip.peaks.items()
    }


def _tensor_cores(chip: Chip) -> str:
    """The A100 and its successors have larger ones, at a lower clock, than the chips that are made for graphics."""
    return "A100" if chip.capability == (8, 0) else {9: "H100", 10: "B200"}.get(chip.capability[0], "other chips")


def _process_nm(capability: tuple[int, int]) -> int:
    """The process that NVIDIA made this generation in."""
    starts = (((8, 9), 5), ((8, 6), 8), ((8, 0), 7), ((7, 0), 12))
    return next((nm for start, nm in starts if capability >= start), 16)
