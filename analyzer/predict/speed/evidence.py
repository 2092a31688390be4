"""How far a predicted time can be trusted: whether measurements stand behind it, and how wide its range is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import Gpu
from analyzer.predict.speed import fitted
from analyzer.predict.speed.kernels import ROUGH, ROUGH_PRODUCT, UNKNOWN
from analyzer.predict.speed.rates import efficiency_of

HOST_SPREAD = (0.5, 2.0)  # hosts differ more than GPUs do, by their processor and their Python
# These two are for a share of the time: in kernels that are modelled but not measured, and in those without a model.
_UNMEASURED_SPREAD, _ROUGH_SPREAD = (0.7, 1.5), (0.5, 2.5)
_MUCH = 0.25  # of the time


class Workload(NamedTuple):
    trains: bool
    compiled: bool
    dtype: str  # of most of its products
    host_share: float  # of its time
    family_shares: Mapping[str, float]  # of the GPU's time

    @property
    def kind(self) -> str:
        """A key of ``fitted.SPREADS``."""
        return "compiled" if self.compiled else "training" if self.trains else "inference"


def gpu_spread(gpu: Gpu, workload: Workload) -> tuple[float, float]:
    """The factors on the GPU's time between which a real run is expected."""
    is_measured = _is_among(fitted.MODELS_MEASURED, gpu, workload.dtype)
    low, high = fitted.SPREADS[workload.kind]["measured GPU" if is_measured else "other GPU"]
    lower = higher = 1.0
    for family, share in _unmeasured(workload).items():
        least, most = _ROUGH_SPREAD if family in (UNKNOWN, ROUGH, ROUGH_PRODUCT) else _UNMEASURED_SPREAD
        lower, higher = lower + share * (least - 1), higher + share * (most - 1)
    return low * lower, high * higher


def why_extrapolated(gpu: Gpu, workload: Workload) -> Iterator[str]:
    """A clause for each way in which this run is unlike those that the model was checked on."""
    if workload.dtype not in gpu.peak_flops and workload.dtype != "float64":
        yield f"the {workload.dtype} peak of {gpu.name} is inferred from its other figures"
    if not _is_among(fitted.MODELS_MEASURED, gpu, workload.dtype):
        if efficiency_of(workload.dtype) in gpu.efficiency or _is_among(fitted.KERNELS_MEASURED, gpu, workload.dtype):
            yield f"only single kernels were measured on {gpu.name}, and no whole model like this"
        else:
            yield f"no {workload.dtype} run was measured on {gpu.name}"
    elif workload.dtype not in ("float32", "float16", "bfloat16"):
        yield f"no whole model was measured in {workload.dtype}"
    if workload.compiled and workload.trains:
        yield "compiled training was not measured"
    if workload.host_share > _MUCH:
        yield "much of the time is the host's launches, which depend on its processor and were not measured"
    unmeasured = _unmeasured(workload)
    if sum(unmeasured.values()) > _MUCH:
        largest = max(unmeasured, key=unmeasured.__getitem__)
        what = "unknown operators" if largest == UNKNOWN else f"kinds of kernel that were not measured ({largest})"
        yield f"much of the time is in {what}"


def _unmeasured(workload: Workload) -> dict[str, float]:
    return {name: share for name, share in workload.family_shares.items() if name in fitted.UNMEASURED}


def _is_among(measured: Mapping[str, tuple[str, ...]], gpu: Gpu, dtype: str) -> bool:
    """Whether a GPU with these figures was measured, and on the same kind of cores."""
    return _speeds(gpu) in (_speeds(GPUS[name]) for name in measured[efficiency_of(dtype)])


def _speeds(gpu: Gpu) -> tuple:
    return gpu.capability, gpu.peak_flops, gpu.bandwidth, gpu.sms, gpu.watts, gpu.efficiency
