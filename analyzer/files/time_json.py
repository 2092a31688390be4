"""The JSON form of a predicted time, inside an estimate's file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from analyzer.analysis.timings import FASTEST, SLOWEST
from analyzer.files.document import Field
from analyzer.predict.gpu import PEAK_DTYPES
from analyzer.predict.records import LOOP_PHASES
from analyzer.predict.times import Time, TimeEntry

_LEAST_MS, _MOST_MS = 1e-30, 1e30  # beyond these, a sum or a rate may overflow
_ROUNDING = 1e-9  # a tool that writes floats with 15 digits stays within this


def encode(time: Time, names: Sequence[str]) -> dict[str, Any]:
    low, high = time.ms_range
    return {
        "ms": time.ms,
        "ms_low": low,
        "ms_high": high,
        "peak_dtype": time.peak_dtype,
        "peak_flops": time.peak_flops,
        "model_flops": time.model_flops,
        "hardware_flops": time.hardware_flops,
        "samples": time.samples,
        "tokens": time.tokens,
        **({} if time.first_token_ms is None else {"first_token_ms": time.first_token_ms}),
        **({"decoding_steps": time.decoding_steps} if time.decoding_steps else {}),
        **({"gpus": time.gpus} if time.gpus > 1 else {}),
        "extrapolated": list(time.extrapolated),
        "untimed": list(time.untimed),
        "operators": [entry._asdict() | {"module": names[entry.module]} for entry in time.entries],
    }


def decode(item: Field, index: dict[str, int]) -> Time:
    time = Time(
        entries=tuple(_entry(entry, index) for entry in item["operators"]),
        ms_range=(_ms(item["ms_low"]), _ms(item["ms_high"])),
        peak_dtype=item["peak_dtype"].text((*PEAK_DTYPES, "float64")),
        peak_flops=item["peak_flops"].number(),
        model_flops=item["model_flops"].integer(),
        hardware_flops=item["hardware_flops"].integer(),
        samples=None if item["samples"].value is None else item["samples"].integer(),
        tokens=None if item["tokens"].value is None else item["tokens"].integer(),
        extrapolated=tuple(reason.text() for reason in item["extrapolated"]),
        untimed=tuple(operator.text() for operator in item["untimed"]),
        first_token_ms=_ms(first) if (first := item.get("first_token_ms")) else None,
        decoding_steps=steps.integer() if (steps := item.get("decoding_steps")) else 0,
        gpus=gpus.integer() if (gpus := item.get("gpus")) else 1,
    )
    # A lost line leaves valid JSON behind; only the sum shows it.
    if not math.isclose(_ms(item["ms"]), time.ms, rel_tol=_ROUNDING):
        raise item["ms"].damaged(f"is {item['ms'].value}, but the operators add up to {time.ms}")
    if time.ms_range[0] > time.ms_range[1]:
        raise item["ms_high"].wrong("at least ms_low")
    if not SLOWEST <= time.peak_flops <= FASTEST:
        raise item["peak_flops"].wrong(f"from {SLOWEST} to {FASTEST:g}")
    if time.hardware_flops < time.model_flops:
        raise item["hardware_flops"].wrong("at least model_flops")
    return time


def _entry(item: Field, index: dict[str, int]) -> TimeEntry:
    if item["module"].text() not in index:
        raise item["module"].wrong("the name of a module of the report")
    return TimeEntry(
        module=index[item["module"].value],
        operator=item["operator"].text(),
        phase=item["phase"].text(LOOP_PHASES),
        launches=item["launches"].integer(),
        flops=item["flops"].integer(),
        bytes=item["bytes"].integer(),
        compute_ms=_ms(item["compute_ms"]),
        memory_ms=_ms(item["memory_ms"]),
        host_ms=_ms(item["host_ms"]),
        waiting_ms=_ms(waiting) if (waiting := item.get("waiting_ms")) else 0.0,
    )


def _ms(item: Field) -> float:
    ms = item.number()
    if ms and not _LEAST_MS <= ms <= _MOST_MS:
        raise item.wrong(f"0, or from {_LEAST_MS:g} to {_MOST_MS:g}")
    return ms
