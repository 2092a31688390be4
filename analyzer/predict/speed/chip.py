"""A GPU's datasheet in the form that kernels need, with the figures that it lacks filled in from its architecture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from analyzer.predict.gpu import Gpu

HALVES = ("float16", "bfloat16")
_USUAL_CLOCK = 1.7e9
_L2_PER_SM = 2**18  # between the small caches of Ampere's cards and the large ones of Ada's
_SINCE = {"tf32": (8, 0), "float16": (7, 0), "bfloat16": (8, 0), "int8": (7, 5), "float8": (8, 9), "float4": (10, 0)}
_BESIDE_HALF = {"tf32": 0.5, "float16": 1, "bfloat16": 1, "int8": 2, "float8": 2, "float4": 4}
# The chips for science. The A100 and the H100 multiply float64 in their tensor cores.
_FLOAT64_BESIDE_FLOAT32 = {(6, 0): 0.5, (7, 0): 0.5, (8, 0): 1, (9, 0): 1, (10, 0): 0.5}


class Chip(NamedTuple):
    capability: tuple[int, int]
    sms: int
    cycles: float  # a second, of all multiprocessors together
    peaks: Mapping[str, float]  # FLOP/s for each of PEAK_DTYPES that it has hardware for, and "float64"
    bandwidth: float
    l2_cache: int
    tf32: frozenset[str] = frozenset()  # which of "matmul", "conv" and "rnn" may use it

    def unit(self, dtype: str, use: str = "matmul") -> str:
        """The key in ``peaks`` of what multiplies tensors of this dtype. Without hardware for it, float32 does."""
        if dtype in ("float64", "complex128"):
            return "float64"
        if dtype in ("float32", "complex64"):
            return "tf32" if use in self.tf32 and "tf32" in self.peaks else "float32"
        name = dtype[:6] if dtype.startswith(("float8", "float4")) else "int8" if dtype.endswith("int8") else dtype
        fallback = "float16" if name in ("int8", "float8", "float4") and "float16" in self.peaks else "float32"
        return name if name in self.peaks else fallback


def has_rates(gpu: Gpu) -> bool:
    """Whether enough of its datasheet is given for a time."""
    return gpu.bandwidth is not None and bool(gpu.peak_flops)


def chip_of(gpu: Gpu, tf32: frozenset[str] = frozenset()) -> Chip:
    """For a GPU that ``has_rates``."""
    given, capability = gpu.peak_flops, gpu.capability
    in_half = (given[name] / _BESIDE_HALF[name] for name in (*HALVES, *_BESIDE_HALF) if name in given)
    half = next(in_half, None) or given["float32"] * _half_over_float32(capability)
    peaks = {name: half * _BESIDE_HALF[name] for name, since in _SINCE.items() if capability >= since}
    if capability >= _SINCE["float16"]:  # without tensor cores, torch multiplies halves in float32
        peaks |= given  # also a dtype that is too new for the capability, which may have been left at its default
    peaks["float32"] = given.get("float32", half / _half_over_float32(capability))
    peaks["float64"] = peaks["float32"] * _FLOAT64_BESIDE_FLOAT32.get(capability, 1 / 64)
    cycles = peaks["float32"] / (2 * float32_lanes(capability))
    sms = gpu.sms or max(1, round(cycles / _USUAL_CLOCK))
    return Chip(capability, sms, cycles, peaks, gpu.bandwidth or 0, gpu.l2_cache or sms * _L2_PER_SM, tf32)


def float32_lanes(capability: tuple[int, int]) -> int:
    """The multiply-adds that a multiprocessor does in a cycle."""
    return 64 if capability in ((6, 0), (7, 0), (7, 2), (7, 5), (8, 0)) else 128


def _half_over_float32(capability: tuple[int, int]) -> float:
    """The ratio of the two peaks on NVIDIA's professional cards. A GeForce card has half of it."""
    if capability < (7, 0):
        return 2
    return {7: 8, 8: 16 if capability == (8, 0) else 4, 9: 15, 10: 28}.get(capability[0], 4)
