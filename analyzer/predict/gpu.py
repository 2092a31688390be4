"""A GPU as the figures that an estimate needs."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeVar

from analyzer.analysis.quantities import parse_rate, parse_size
from analyzer.errors import AnalysisError, unknown_name

# The number formats that a datasheet gives a peak for. "float32" is without tensor cores, and "tf32" is with them.
PEAK_DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8", "int8", "float4")
EFFICIENCIES = ("tensor", "float32", "memory")
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8", "fp4": "float4"}
# No GPU comes near these. A figure below them is one whose unit was left out, as in memory=24 or bandwidth=900.
_LEAST_MEMORY, _LEAST_CACHE, _LEAST_RATE = 2**20, 2**10, 10**6
_MOST_BYTES = 2**64
_LEAST_SHARE, _LEAST_LAUNCH_US = 0.001, 0.01
_LEAST_WATTS, _MOST_WATTS = 1, 20_000  # outside these, the figure is in kilowatts or, as NVML gives it, in milliwatts

T = TypeVar("T")


@dataclass(frozen=True, init=False, repr=False)
class Gpu:
    """A GPU to estimate for. It is immutable plain data; ``flop-analyzer gpus`` lists those that are built in.

    >>> gpu = Gpu("my card", memory="24GiB", capability=8.6, peak_flops={"bfloat16": "71T"})
    >>> gpu.memory, gpu.capability, gpu.peak_flops["bfloat16"]
    (25769803776, (8, 6), 71000000000000.0)

    Sizes and rates are numbers, or strings with a unit. The figures from ``peak_flops`` on decide the time, which
    needs at least that and ``bandwidth``.

    Args:
        name: what an estimate calls it.
        memory: all that torch sees, ``torch.cuda.get_device_properties(0).total_memory``. That is a little less than
            the size on the box.
        capability: the compute capability, as ``8.6``, ``"8.6"`` or ``(8, 6)``. It decides which attention kernels run.
        context: what the CUDA context and libraries take of ``memory``, outside torch's allocator.
        peak_flops: dense FLOP/s for any of ``"float32"``, ``"tf32"``, ``"float16"``, ``"bfloat16"``, ``"float8"``,
            ``"int8"`` and ``"float4"``.
        bandwidth: bytes/s of its memory.
        sms: the number of streaming multiprocessors.
        l2_cache: the size of its L2 cache.
        link_bandwidth: bytes/s to another GPU of the same node, one way.
        watts: its power limit, which holds a small or dense card below its peak.
        efficiency: the share of a datasheet's figure that one large kernel sustains, where that was measured:
            ``"tensor"`` for a half-precision product, ``"float32"`` for a product without tensor cores, and
            ``"memory"`` for a copy. ``flop-analyzer calibrate`` measures them; otherwise they are predicted.
        launch_us: the microseconds that the host takes for a plain operator in eager mode, with its launch.
    """

    name: str
    memory: int
    capability: tuple[int, int]
    context: int
    peak_flops: Mapping[str, float]
    bandwidth: float | None
    sms: int | None
    l2_cache: int | None
    link_bandwidth: float | None
    watts: float | None
    efficiency: Mapping[str, float]
    launch_us: float | None

    def __init__(
        self,
        name: str,
        memory: int | str,
        *,
        capability: float | str | tuple[int, int] = (8, 0),
        context: int | str = "0.51GiB",
        peak_flops: Mapping[str, float | str] | None = None,
        bandwidth: float | str | None = None,
        sms: int | None = None,
        l2_cache: int | str | None = None,
        link_bandwidth: float | str | None = None,
        watts: float | str | None = None,
        efficiency: Mapping[str, float | str] | None = None,
        launch_us: float | str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise AnalysisError(f"a GPU's name must be a string that is not empty, not {name!r}")
        vars(self).update(
            name=name.strip(),
            memory=_read("memory", memory, partial(_size, least=_LEAST_MEMORY)),
            capability=_read("capability", capability, _capability),
            context=_read("context", context, partial(_size, least=_LEAST_MEMORY, or_zero=True)),
            peak_flops=_read("peak_flops", {} if peak_flops is None else peak_flops, _peaks),
            bandwidth=_optional("bandwidth", bandwidth, _rate),
            sms=_optional("sms", sms, _count),
            l2_cache=_optional("l2_cache", l2_cache, partial(_size, least=_LEAST_CACHE)),
            link_bandwidth=_optional("link_bandwidth", link_bandwidth, _rate),
            watts=_optional("watts", watts, _watts),
            efficiency=_read("efficiency", {} if efficiency is None else efficiency, _shares),
            launch_us=_optional("launch_us", launch_us, _microseconds),
        )

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in arguments_of(self).items())
        return f"Gpu({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling goes through __init__, so that a field added in a later release gets its default.
        return partial(type(self), **arguments_of(self)), ()


def arguments_of(gpu: Gpu) -> dict[str, Any]:
    """The keywords that make this GPU again, as plain values. Figures that it lacks are left out."""
    values = {field.name: getattr(gpu, field.name) for field in fields(gpu)}
    values["peak_flops"] = dict(gpu.peak_flops) or None
    values["efficiency"] = dict(gpu.efficiency) or None
    return {name: value for name, value in values.items() if value is not None}


class _Figures(Mapping[str, float]):
    """A dict that cannot change, so that a Gpu has a hash and the built-in ones can be shared."""

    def __init__(self, figures: Mapping[str, float], order: tuple[str, ...]) -> None:
        self._figures = {name: figures[name] for name in order if name in figures}

    def __getitem__(self, name: str) -> float:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __hash__(self) -> int:
        return hash(tuple(self._figures.items()))

    def __repr__(self) -> str:
        return repr(self._figures)


def _read(field: str, value: object, convert: Callable[[Any], T]) -> T:
    try:
        return convert(value)
    except AnalysisError as error:
        raise AnalysisError(f"the GPU's {field}: {error}") from None


def _optional(field: str, value: object, convert: Callable[[Any], T]) -> T | None:
    return None if value is None else _read(field, value, convert)


def _size(value: object, *, least: int, or_zero: bool = False) -> int:
    size = parse_size(value)
    if size < least and not (or_zero and size == 0):
        raise AnalysisError(f"{value!r} is only {size:,} bytes; give its unit, as in 24GiB or 512MiB")
    if size >= _MOST_BYTES:
        raise AnalysisError(f"{value!r} is more than 64 bits can address")
    return size


def _rate(value: object, kind: str = "bandwidth") -> float:
    rate = parse_rate(value, kind)
    if rate < _LEAST_RATE:
        example = "900GB/s" if kind == "bandwidth" else "312TFLOP/s"
        raise AnalysisError(f"{value!r} is only {rate:g} a second; give its unit, as in {example}")
    return rate


def _count(value: object) -> int:
    found = re.fullmatch(r"([1-9][0-9]{0,8})(?:\.0)?", str(value).strip())
    if found is None:
        raise AnalysisError(f"{value!r} is not a whole number, 1 or more")
    return int(found[1])


def _capability(value: object) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)
    # The major version stays below 20, so that 86, as in sm_86, is not read as 86.0.
    found = re.fullmatch(r"([1-9]|1[0-9])(?:\.([0-9]))?", text.strip())
    if found is None:
        raise AnalysisError(f"{value!r} is not a compute capability; write it like 8.6")
    return int(found[1]), int(found[2] or 0)


def _peaks(value: object) -> _Figures:
    if not isinstance(value, Mapping):
        raise AnalysisError(f'{value!r} names no dtype; write it like {{"bfloat16": "312TFLOP/s"}}')
    rates: dict[str, float] = {}
    for key, rate in value.items():
        dtype = str(key).lower().removeprefix("torch.")
        dtype = _SHORT_DTYPES.get(dtype, dtype)
        if dtype not in PEAK_DTYPES:
            raise unknown_name("dtype", key, PEAK_DTYPES)
        if dtype in rates:
            raise AnalysisError(f"{dtype} is given twice")
        rates[dtype] = _rate(rate, "peak_flops")
    return _Figures(rates, PEAK_DTYPES)


def _amount(value: object, *, unit: str, example: str) -> float:
    """``unit`` is a pattern for the ways to write it. It may be left out."""
    with contextlib.suppress(ValueError):
        if 0 < (amount := float(re.sub(f"({unit})$", "", str(value).strip().lower()))) < math.inf:
            return amount
    raise AnalysisError(f"{value!r} is not a number above 0; write it like {example}")


def _watts(value: object) -> float:
    watts = _amount(value, unit="w|watts?", example="350 or 350W")
    if not _LEAST_WATTS <= watts <= _MOST_WATTS:
        raise AnalysisError(f"{value!r} is not from {_LEAST_WATTS} to {_MOST_WATTS:,} watts")
    return watts


def _microseconds(value: object) -> float:
    microseconds = _amount(value, unit="[u\u00b5\u03bc]s", example="6 or 6us")  # the micro sign, or a Greek mu
    if microseconds < _LEAST_LAUNCH_US:
        raise AnalysisError(f"{value!r} is less than any host takes; give it in microseconds, as in 6 or 6us")
    return microseconds


def _shares(value: object) -> _Figures:
    if not isinstance(value, Mapping):
        raise AnalysisError(f'{value!r} does not say of what; write it like {{"tensor": 0.8, "memory": 0.9}}')
    shares: dict[str, float] = {}
    for key, given in value.items():
        if (name := str(key).strip().lower()) not in EFFICIENCIES:
            raise unknown_name("efficiency", key, EFFICIENCIES)
        if name in shares:
            raise AnalysisError(f"{name} is given twice")
        shares[name] = _amount(given, unit="%", example="0.8 or 80%") / (100 if "%" in str(given) else 1)
        if not _LEAST_SHARE <= shares[name] <= 1:
            raise AnalysisError(f"{given!r} is not a share from {_LEAST_SHARE} to 1; write it like 0.8 or 80%")
    return _Figures(shares, EFFICIENCIES)
