"""From a card's figures and its measured rates to a Gpu, with what the user must know about it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from analyzer.measure.card import Card, derived_peaks
from analyzer.measure.rates import SIDE, Rate
from analyzer.predict.gpu import Gpu
from analyzer.render.units import format_bytes

_KERNELS = {"tensor": "half-precision product", "float32": "float32 product", "memory": "element-wise kernel"}
_MOST_SHARE = 1.5  # a card may boost past its datasheet's clock, but not this far
_LOW_SHARE, _LEAST_SHARE = 0.35, 0.01
# Beyond any GPU, for one whose peak is not known: FLOP/s of one multiprocessor, and bytes/s.
_MOST_PER_SM = {"tensor": 16384 * 3e9, "float32": 1024 * 3e9}
_MOST_BANDWIDTH = 3e13
_CONTEXTS = range(32 * 2**20, 2 * 2**30)
_BUSY, _UNSTEADY = 0.1, 1.25
_CACHES = 4  # a buffer must be this many times the L2 cache, or the cache serves much of it


class Measurements(NamedTuple):
    rates: dict[str, Rate | None]  # by the name of the efficiency; None where the GPU had no room
    launch_us: float
    outside: int  # bytes in use outside torch's allocator, by this process and by others


class Calibration(NamedTuple):
    gpu: Gpu
    remarks: tuple[str, ...]  # where its figures come from
    warnings: tuple[str, ...]  # what is left out, or is not to be trusted


def calibration_of(card: Card, measurements: Measurements, like: Gpu | None) -> Calibration:
    """``like`` gives the datasheet figures, where it has them."""
    findings = _Findings(card, like)
    findings.take_context(measurements.outside)
    for name in _KERNELS:
        if name in measurements.rates:
            findings.take_rate(name, measurements.rates[name])
    gpu = replace(findings.gpu, launch_us=round(measurements.launch_us, 2) or None)
    if not (gpu.peak_flops and gpu.bandwidth):
        findings.warnings.append(
            "A time needs peak_flops and bandwidth. Add them to the file, or name a GPU with --like."
        )
    return Calibration(gpu, tuple(findings.remarks), tuple(findings.warnings))


class _Findings:
    def __init__(self, card: Card, like: Gpu | None) -> None:
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self._card, base, derived = card, like or Gpu(card.name, card.memory), derived_peaks(card)
        self.gpu = replace(
            base,
            name=card.name,
            memory=card.memory,
            capability=card.capability,
            sms=card.sms,
            l2_cache=card.l2_cache or base.l2_cache,
            watts=card.watts or base.watts,
            peak_flops={**derived, **base.peak_flops},
            bandwidth=base.bandwidth or card.bandwidth,
            efficiency={},
        )
        if like is not None:
            self.remarks.append(f"The datasheet figures are those of {like.name}.")
        else:
            self.remarks.append("No built-in GPU has this name.")
        if added := [dtype for dtype in derived if dtype not in base.peak_flops]:
            self.remarks.append(
                f"The peak for {', '.join(added)} is {card.sms} multiprocessors x {(card.hertz or 0) / 1e9:g} GHz x "
                "the architecture's FLOPs a cycle."
            )
        if card.bandwidth and not base.bandwidth:
            self.remarks.append("The bandwidth follows from the memory's clock and bus.")
        if like is not None and like.capability != card.capability:
            self.warnings.append(f"{like.name} is of another architecture than this GPU, so its peaks may not apply.")
        if (card.load or 0) >= _BUSY:
            self.warnings.append(f"Another program kept the GPU {card.load:.0%} busy, so the rates may be too low.")

    def take_context(self, outside: int) -> None:
        context = outside - (self._card.held or 0)
        if context not in _CONTEXTS:
            self.warnings.append(
                f"The CUDA context seems to take {format_bytes(context)}, which no real one does; another program may "
                f"be using the GPU's memory. It is left at {format_bytes(self.gpu.context)}."
            )
            return
        self.gpu = replace(self.gpu, context=context)
        if self._card.held is None:
            self.remarks.append("The context includes any memory that other programs held.")

    def take_rate(self, name: str, rate: Rate | None) -> None:
        kernel, peak = _KERNELS[name], self._peak(name)
        if rate is None or (name == "memory" and rate.size < _CACHES * (self._card.l2_cache or 0)):
            self.warnings.append(f"The GPU had too little free memory to measure the {kernel}.")
            return
        found = f"The {kernel} sustained {_show(name, rate.per_second)}"
        most = _MOST_BANDWIDTH if name == "memory" else _MOST_PER_SM[name] * self._card.sms
        if peak and not _LEAST_SHARE <= rate.per_second / peak <= _MOST_SHARE:
            self.warnings.append(
                f"{found}, which is impossible beside a peak of {_show(name, peak)}. It is not stored."
            )
        elif rate.per_second > most:
            self.warnings.append(f"{found}, which is impossible for any GPU. It is not stored.")
        else:
            self._store(name, rate.per_second, peak, found)
            if rate.spread > _UNSTEADY:
                self.warnings.append(f"The {kernel}'s time varied by {rate.spread - 1:.0%}; is the GPU in other use?")
            if name != "memory" and rate.size < SIDE:
                self.remarks.append(f"Its matrices had a side of {rate.size:,}, for lack of memory or speed.")

    def _store(self, name: str, rate: float, peak: float | None, found: str) -> None:
        share = min(rate / peak, 1.0) if peak else 1.0
        if not peak:
            self.remarks.append(f"{found}. No peak is known, so that rate stands for it.")
        elif rate > peak:
            self.remarks.append(f"{found}, above the peak of {_show(name, peak)}, which is raised to that.")
        else:
            self.remarks.append(f"{found}, {share:.0%} of the peak.")
        if share < _LOW_SHARE:
            self.warnings.append(
                f"{found}, only {share:.0%} of its peak. The GPU may be busy, hot or held to low power."
            )
        if share == 1:
            self._raise_peak(name, rate, peak)
        self.gpu = replace(self.gpu, efficiency={**self.gpu.efficiency, name: round(share, 4)})

    def _halves(self) -> tuple[str, ...]:
        """The first is the one that was measured."""
        return ("bfloat16", "float16") if self._card.capability >= (8, 0) else ("float16",)

    def _peak(self, name: str) -> float | None:
        if name == "memory":
            return self.gpu.bandwidth
        dtypes = self._halves() if name == "tensor" else ("float32",)
        return next(filter(None, map(self.gpu.peak_flops.get, dtypes)), None)

    def _raise_peak(self, name: str, rate: float, peak: float | None) -> None:
        peaks = dict(self.gpu.peak_flops)
        if name == "memory":
            self.gpu = replace(self.gpu, bandwidth=rate)
            return
        if name == "float32":
            peaks["float32"] = rate
        else:  # the other formats run on the same cores, at the same clock
            peaks |= {dtype: old * rate / (peak or rate) for dtype, old in peaks.items() if dtype != "float32"}
            peaks |= dict.fromkeys(self._halves(), rate)
        self.gpu = replace(self.gpu, peak_flops=peaks)


def _show(name: str, rate: float) -> str:
    return f"{rate / 1e9:,.0f} GB/s" if name == "memory" else f"{rate / 1e12:,.1f} TFLOP/s"
