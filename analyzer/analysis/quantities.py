"""Read a budget, a size or a rate, such as ``4.2G`` or ``2GiB``, exactly."""

from __future__ import annotations

import math
import numbers
import re
from decimal import Decimal
from fractions import Fraction

from analyzer.analysis.counts import Counts, knows
from analyzer.analysis.timings import FASTEST, SLOWEST
from analyzer.errors import AnalysisError

# Each thing that can have a budget, and the words that may follow its number.
BUDGETS = {
    "macs": "macs?",
    "flops": "flops?",
    "fvcore": "",
    "thop": "",
    "activations": "activations?",
    "params": "params?|parameters?",
    "trainable_params": "params?|parameters?",
    "peak_memory": "",
    "effective_macs": "macs?",
    "active_params": "params?|parameters?",
    "cache": "",
    "comm_bytes": "",
}
SIZES = ("peak_memory", "cache")  # in bytes, and of the whole model
IN_BYTES = (*SIZES, "comm_bytes")
_PREFIXES = "kmgtpe"
_NUMBER = re.compile(
    r"((?:[0-9](?:_?[0-9]){0,39}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,12})(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
    r"(e[-+]?[0-9]{1,2})?\s*([a-z %/]*)",
    re.IGNORECASE | re.ASCII,
)


def measured(counts: Counts, metric: str, module: str = "") -> int:
    """A report's figure for any of its metrics, or for one of SIZES."""
    if metric in SIZES and module:
        raise AnalysisError(f"{metric.replace('_', ' ')} belongs to the whole model, not to the module {module!r}")
    figure = counts.memory.peak if metric == "peak_memory" else counts.memory.cache
    if metric not in SIZES:
        figure = counts.total(metric, module=module) if knows(counts, metric) else None
    if figure is None:
        raise AnalysisError(f"the report was saved before {metric} was counted; analyze the model again")
    return figure


def cache_if_any(*reports: Counts) -> list[str]:
    """The name of that figure, if all these reports know it and at least one has a cache."""
    sizes = [counts.memory.cache for counts in reports]
    return ["cache"] if None not in sizes and any(sizes) else []


def parse_quantity(value: object, metric: str) -> int:
    """The largest whole number within a budget for ``metric``.

    >>> parse_quantity("4.2G", "macs"), parse_quantity("7B", "params"), parse_quantity("2 GiB", "peak_memory")
    (4200000000, 7000000000, 2147483648)
    """
    in_bytes = metric in IN_BYTES
    number, unit = _read(value)
    if number is not None and not unit and (number.denominator == 1 or not isinstance(value, str)):
        return math.floor(number)
    factor = (_byte_unit(unit) if in_bytes else _count_unit(unit, BUDGETS[metric])) if unit else None
    if number is None or factor is None:
        examples = "2GiB (2 * 2**30 bytes) or 2GB (2 * 10**9)" if in_bytes else "4.2G, 26M or 4200000000"
        raise AnalysisError(f"{value!r} is not a clear budget for {metric}; write it like {examples}")
    return math.floor(number * factor)


def parse_size(value: object) -> int:
    """Bytes, from a whole number or from a number with its unit.

    >>> parse_size("24GiB"), parse_size("24 GB"), parse_size(512)
    (25769803776, 24000000000, 512)
    """
    number, unit = _read(value)
    factor = _byte_unit(unit) if unit else 1
    if number is None or factor is None or (not unit and number.denominator != 1):
        raise AnalysisError(f"{value!r} is not a clear size; write it like 24GiB (24 * 2**30 bytes) or 24564MiB")
    return math.floor(number * factor)


def parse_rate(value: object, name: str) -> float:
    """FLOP/s for ``"peak_flops"``, or bytes/s for ``"bandwidth"``. Rates are quoted in powers of 1000, so G is clear.

    >>> parse_rate("19.5 TFLOP/s", "peak_flops"), parse_rate("900G", "bandwidth"), parse_rate("1KiB/s", "bandwidth")
    (19500000000000.0, 900000000000.0, 1024.0)
    """
    number, unit = _read(value)
    unit = re.sub("/s$", "", unit, flags=re.IGNORECASE)
    if name == "bandwidth":
        factor, example = _byte_unit(unit) or _count_unit(unit, ""), "900GB/s"
    else:
        factor, example = _count_unit(unit, BUDGETS["flops"]), "19.5TFLOP/s"
    if number is None or factor is None or not SLOWEST <= number * factor <= FASTEST:
        raise AnalysisError(f"cannot read the rate {str(value).strip()!r}; write it like {example} or 2e12")
    return float(number * factor)


def parse_tolerance(value: object) -> Fraction:
    """A fraction of the baseline.

    >>> parse_tolerance(0.01) == parse_tolerance("1%") == Fraction(1, 100)
    True
    """
    number, unit = _read(value)
    if number is None or unit not in ("", "%"):
        raise AnalysisError(f"{value!r} is not a tolerance; write it as a fraction of the baseline, like 0.01 or 1%")
    return number / 100 if unit else number


def _read(value: object) -> tuple[Fraction | None, str]:
    """The number, None unless it is finite and not negative, and what follows it."""
    if isinstance(value, (numbers.Real, Decimal)) and not isinstance(value, bool):
        if isinstance(value, numbers.Rational):
            number = Fraction(int(value.numerator), int(value.denominator))
        else:
            finite = (not isinstance(value, Decimal) or value.is_finite()) and math.isfinite(value)
            number = Fraction(str(value)) if finite else Fraction(-1)  # 0.1 as it was written
        return (number if number >= 0 else None), ""
    found = _NUMBER.fullmatch(" ".join(value.split())) if isinstance(value, str) else None
    # Half of the world reads 4,089G as we read 4.089G.
    if found is None or (found[1].count(",") == 1 and "." not in found[1] and (found[2] or found[3])):
        return None, ""
    return Fraction(Decimal(re.sub("[_,]", "", found[1]) + (found[2] or ""))), found[3]


def _count_unit(unit: str, words: str) -> int | None:
    found = re.fullmatch(f"([{_PREFIXES}b]?) ?(?:{words})?", unit.lower())
    if found is None:
        return None
    return 1000 ** (1 + _PREFIXES.index(found[1].replace("b", "g"))) if found[1] else 1  # B is a billion


def _byte_unit(unit: str) -> int | None:
    """A bare G may be either kind of gigabyte, and Gb may be bits."""
    found = re.fullmatch(f"b|bytes?|([{_PREFIXES}])(b|ib?)", unit.lower())
    if found is None or re.fullmatch("[A-Z]b", unit):
        return None
    return (1000 if found[2] == "b" else 1024) ** (1 + _PREFIXES.index(found[1])) if found[1] else 1
