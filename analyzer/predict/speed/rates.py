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

# Power and the peak limit a large product together, as the clock falls gradually.
_POWER_OVERLAP = 3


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
    """The efficiencies of a card that nobody has measured. Its power limit caps the FLOPs that it can pay for."""
    has_wide_lanes = float32_lanes(chip.capability) == 128  # their second half shares its issue slots with integers
    shares = {
        "tensor": shared["tensor"],
        "float32": shared["float32, 128 lanes" if has_wide_lanes else "float32, 64 lanes"],
        "memory": shared["memory"],
    }
    if gpu.watts:
        joules = 1e-12 * (_process_nm(chip.capability) / 5) ** shared["growth of energy with the process"]
        # The A100 and its successors have larger tensor cores, at a lower clock, than the chips made for graphics.
        is_for_computing = chip.capability == (8, 0) or chip.capability[0] in (9, 10)
        tensor = shared["pJ per tensor FLOP, chips for computing" if is_for_computing else "pJ per tensor FLOP"]
        for name, dtype, energy in (("tensor", "float16", tensor), ("float32", "float32", shared["pJ per FLOP"])):
            at_peak = chip.peaks.get(dtype, 0) * energy * joules / gpu.watts
            shares[name] = 1 / overlapped((1 / shares[name], at_peak), _POWER_OVERLAP)
    return shares


def rates_of(gpu: Gpu, chip: Chip, shared: Mapping[str, float]) -> dict[str, Rates]:
    """For each unit of ``chip.peaks``."""
    shares = {**expected_efficiency(gpu, chip, shared), **gpu.efficiency}
    bandwidth = chip.bandwidth * shares["memory"]
    return {
        dtype: Rates(peak * shares[efficiency_of(dtype)], bandwidth, chip.cycles) for dtype, peak in chip.peaks.items()
    }


def _process_nm(capability: tuple[int, int]) -> int:
    """The process that NVIDIA made this generation in."""
    starts = (((8, 9), 5), ((8, 6), 8), ((8, 0), 7), ((7, 0), 12))
    return next((nm for start, nm in starts if capability >= start), 16)
