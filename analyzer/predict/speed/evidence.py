"""How far a predicted time can be trusted: whether measurements stand behind it, and how wide its range is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import Gpu
from analyzer.predict.speed import fitted
from analyzer.predict.speed.attention import share_of_the_best
from analyzer.predict.speed.kernels import ROUGH, ROUGH_PRODUCT, UNKNOWN
from analyzer.predict.speed.links import Group, Links
from analyzer.predict.speed.quantized import WEIGHT_ONLY
from analyzer.predict.speed.rates import efficiency_of

HOST_SPREAD = (0.5, 2.0)  # hosts differ more than GPUs do, by their processor and their Python
# These two are for a share of the time: in kernels that are modelled but not measured, and in those without a model.
_UNMEASURED_SPREAD, _ROUGH_SPREAD = (0.7, 1.5), (0.5, 2.5)
_MUCH, _CONVOLUTIONAL = 0.25, 0.1  # of the time
# The factors on the time of a collective. Those within a node are from single collectives on GPUs left out of the fit.
# That of the network is a judgement: one cluster's whole steps were as predicted, and another's far slower.
_NVLINK_SPREAD, _PCIE_SPREAD, _NETWORK_SPREAD = (0.7, 1.5), (0.25, 9.0), (0.7, 4.0)
_MUCH_WAITING = _MUCH_SAVED = 0.1  # of the time
# Whole steps on several GPUs, beside those of ``fitted.MODELS_MEASURED`` on one.
_MEASURED_TOGETHER = {"eager training of a dense model on tensor cores": ("a100-80gb", "h100")}
_MOST_GPUS_MEASURED = 512


class Factors(NamedTuple):
    """On the time of each part."""

    gpu: float
    host: float
    links: float


class Workload(NamedTuple):
    trains: bool
    compiled: bool
    dtype: str  # of most of its products
    host_share: float  # of its time
    family_shares: Mapping[str, float]  # of the GPU's time
    samples: int | None = None
    tokens: int | None = None
    has_unknown_operators: bool = False
    compiles_decoding: bool = False  # it generates, and its steps of decoding are CUDA graphs
    gpus: int = 1  # that wait for each other

    @property
    def kind(self) -> str:
        """A key of ``fitted.SPREADS``."""
        return "training" if self.trains else "compiled" if self.compiled or self.compiles_decoding else "inference"

    @property
    def description(self) -> str:
        """A key of ``fitted.MODELS_MEASURED``. A measured run stands for those that have the same."""
        convolutions = sum(share for family, share in self.family_shares.items() if "convolution" in family)
        mode = "compiled" if self.compiled else "eager"
        loop = "training" if self.trains else "inference"
        design = "a convolutional model" if convolutions > _CONVOLUTIONAL else "a dense model"
        return f"{mode} {loop} of {design} on {efficiency_of(self.dtype)} cores"


def gpu_spread(gpu: Gpu, workload: Workload) -> tuple[float, float]:
    """The factors on the GPU's time between which a real run is expected."""
    low, high = fitted.SPREADS[workload.kind]["measured GPU" if _is_measured(gpu, workload) else "other GPU"]
    lower = higher = 1.0
    for family, share in _unmeasured(workload).items():
        least, most = _ROUGH_SPREAD if family in (UNKNOWN, ROUGH, ROUGH_PRODUCT) else _UNMEASURED_SPREAD
        lower, higher = lower + share * (least - 1), higher + share * (most - 1)
    return low * lower * (1 - _saved_by_other_attention(gpu, workload)), high * higher


def factors(gpu: Gpu, workload: Workload, links: Links, groups: Collection[Group]) -> list[Factors]:
    """For each end of the range."""
    spreads = [_NVLINK_SPREAD]
    spreads += [_PCIE_SPREAD] * links.is_pcie + [_NETWORK_SPREAD] * any(group.nodes > 1 for group in groups)
    least, most = zip(*spreads)
    return list(map(Factors, gpu_spread(gpu, workload), HOST_SPREAD, (min(least), max(most))))


def why_links(gpu: Gpu, workload: Workload, links: Links, groups: Collection[Group], waiting: float) -> Iterator[str]:
    """Likewise for the collectives among these groups, which are waited for in that share of the time."""
    if not (groups := [group for group in groups if group.size > 1]):
        return
    if any(group.size > group.nodes for group in groups):
        if links.is_assumed:
            yield f"{gpu.name} has no link_bandwidth, so PCIe at {links.rate / 1e9:g} GB/s is assumed"
        elif links.is_pcie:
            yield "collectives over PCIe differ severalfold from one host to another"
    if waiting > _MUCH_WAITING and any(group.nodes > 1 for group in groups):
        yield "much of the time is communication between nodes, where real networks were often far slower"
    if workload.gpus > _MOST_GPUS_MEASURED:
        yield f"no run on more than {_MOST_GPUS_MEASURED} GPUs was measured"
    if workload.compiles_decoding:
        yield "gpt-fast's tensor-parallel decoding took up to a third less time than is predicted for it"
    elif not workload.trains:
        yield "inference on several GPUs was measured only as compiled decoding"


def why_extrapolated(gpu: Gpu, workload: Workload) -> Iterator[str]:
    """A clause for each way in which this run is unlike those that the model was checked on."""
    if workload.compiles_decoding:
        yield "of compiled decoding, only five runs of Llama 2 at batch 1 on a100-80gb were measured"
    yield from _why_gpu(gpu, workload)
    if workload.dtype not in ("float32", "float16", "bfloat16"):
        yield f"no whole model was measured in {workload.dtype}"
    if workload.host_share > _MUCH:
        yield "much of the time is the host's launches, which depend on its processor and were not measured"
    if not workload.trains and not workload.compiles_decoding:
        if workload.tokens and workload.tokens == workload.samples:
            yield "decoding was not measured without CUDA graphs"
        elif workload.samples == 1:
            yield "latency at batch 1 was not measured"
    if _saved_by_other_attention(gpu, workload) > _MUCH_SAVED:
        yield f"torch's flash attention is assumed, and cuDNN's or a newer FlashAttention is faster on {gpu.name}"
    # Quantized weights have a clause of their own.
    unmeasured = {name: share for name, share in _unmeasured(workload).items() if name != WEIGHT_ONLY}
    if workload.has_unknown_operators:
        yield "there are unknown operators"
    elif sum(unmeasured.values()) > _MUCH:
        largest = max(unmeasured, key=unmeasured.__getitem__)
        yield f"much of the time is in kinds of kernel that were not measured ({largest})"


def _why_gpu(gpu: Gpu, workload: Workload) -> Iterator[str]:
    if workload.dtype not in gpu.peak_flops and workload.dtype != "float64":
        capability = ".".join(map(str, gpu.capability))
        yield f"the {workload.dtype} peak of {gpu.name} is inferred from its others and compute capability {capability}"
    cores = efficiency_of(workload.dtype)
    with_models = [name for names in fitted.MODELS_MEASURED.values() for name in names]
    if not workload.compiles_decoding and not _is_measured(gpu, workload):
        if _is_among(with_models, gpu):
            yield f"{workload.description} was not measured on {gpu.name}"
        elif cores in gpu.efficiency or _is_among(fitted.KERNELS_MEASURED[cores], gpu):
            yield f"only single kernels were measured on {gpu.name}, and no whole model like this"
        else:
            yield f"no run like this was measured on {gpu.name}"


def _is_measured(gpu: Gpu, workload: Workload) -> bool:
    together = _MEASURED_TOGETHER.get(workload.description, ()) if workload.gpus > 1 else ()
    return _is_among((*fitted.MODELS_MEASURED.get(workload.description, ()), *together), gpu)


def _saved_by_other_attention(gpu: Gpu, workload: Workload) -> float:
    """The share of the GPU's time that a kernel written for it could save. Decoding is bound by memory with any."""
    if workload.tokens and workload.tokens == workload.samples:
        return 0.0
    attention = sum(share for family, share in workload.family_shares.items() if "attention" in family)
    return attention * (1 - share_of_the_best(gpu.capability))


def _unmeasured(workload: Workload) -> dict[str, float]:
    return {name: share for name, share in workload.family_shares.items() if name in fitted.UNMEASURED}


def _is_among(names: Iterable[str], gpu: Gpu) -> bool:
    """Whether one of these built-in GPUs has its figures, whatever it is called."""
    return _speeds(gpu) in (_speeds(GPUS[name]) for name in names)


def _speeds(gpu: Gpu) -> tuple:
    return gpu.capability, gpu.peak_flops, gpu.bandwidth, gpu.sms, gpu.watts, gpu.efficiency
