"""A predicted time as the page's tiles, and as the data that its scripts draw."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import roll_up
from analyzer.predict.records import LOOP_PHASES, Prediction
from analyzer.predict.times import BOUNDS, Time, TimeEntry
from analyzer.render import speed
from analyzer.render.estimate_view import EstimateView
from analyzer.render.page_data import metric_data
from analyzer.render.profile_table import rate
from analyzer.render.text import printable
from analyzer.render.time_rows import added, bound_cell, milliseconds, own_ticks, rolled_up, ticks


def time_tiles(prediction: Prediction, view: EstimateView) -> list[tuple[str, str, str]]:
    """A name, a figure and a remark for each. The sentences below them have the rest."""
    if (time := prediction.time) is None:
        return []
    least, most = ("≥ ", "≤ ") if time.untimed else ("", "")
    basis = ("extrapolated" if time.extrapolated else "checked") + ("" if prediction.fits else "; if it fitted")
    name = f"Predicted time of {speed.period(prediction)}"
    tiles = [(name, least + speed.duration(time.ms), f"{speed.duration(*time.ms_range)}; {basis}")]
    tiles += [(f"Predicted {unit}/s", most + speed.rough(n), "") for unit, n in speed.throughput(time, time.ms)[:1]]
    if time.first_token_ms is not None:
        tiles.append(("Predicted time to the first token", least + speed.duration(time.first_token_ms), ""))
    if prediction.ms_per_token is not None:
        tiles.append(("Predicted time for each later token", least + speed.duration(prediction.ms_per_token), ""))
    if prediction.mfu:
        tiles.append(("Predicted MFU", speed.percent(prediction.mfu), f"of {speed.peak_text(time)}"))
    for what, span in (("GPU-hours", view.gpu_hours(time)), ("cost", view.cost(time))):
        if span is not None:
            tiles.append((f"Predicted {what}", least + speed.rough(span.value), speed.span_range(span)))
    if view.measured_ms is not None and (shares := view.measured_utilization(time)):
        tiles.append(("MFU of the measured time", speed.percent(shares[0]), f"at {speed.duration(view.measured_ms)}"))
    return tiles


def roof_text(prediction: Prediction) -> str:
    time, bandwidth = prediction.time, prediction.gpu.bandwidth
    return f"{speed.peak_text(time)}, {rate(bandwidth, 'B/s')}" if time and bandwidth else ""


def with_time(data: dict[str, Any], prediction: Prediction) -> dict[str, Any]:
    """The data of a report's page, opening on the predicted time if there is one."""
    counts, time, bandwidth = prediction.report, prediction.time, prediction.gpu.bandwidth
    if time is None or bandwidth is None:
        return data
    own = own_ticks(counts, time.entries)
    totals = rolled_up(counts, own)
    metric = metric_data("time", "Predicted time", "ms", list(map(milliseconds, totals)), list(map(milliseconds, own)))
    metric["phases"] = _phase_metrics(counts, time)
    # A product may run under a name that the counts lack, as linear does under addmm.
    categories = {entry.operator: "matmul" for entry in time.entries if entry.flops}
    categories |= {entry.operator: entry.category for entry in counts.entries}
    operators = {name: at for at, name in enumerate(dict.fromkeys(entry.operator for entry in time.entries))}
    predicted = {
        "bounds": list(map(bound_cell, totals)),
        "ownBounds": list(map(bound_cell, own)),
        "operators": [{"name": printable(name), "category": categories.get(name, "other")} for name in operators],
        "phases": LOOP_PHASES,
        "entries": {
            "module": [entry.module for entry in time.entries],
            "operator": [operators[entry.operator] for entry in time.entries],
            "phase": [LOOP_PHASES.index(entry.phase) for entry in time.entries],
            "ms": {bound: [getattr(entry, f"{bound}_ms") for entry in time.entries] for bound in BOUNDS},
        },
        "peak": time.peak_flops,
        "bandwidth": bandwidth,
        "layers": _roofline_points(time, bandwidth),
    }
    return data | {"start": "time", "metrics": [metric, *data["metrics"]], "predicted": predicted}


def _phase_metrics(counts: Counts, time: Time) -> list[dict[str, Any]]:
    """The time of each phase that takes any. A single phase would only repeat the total."""
    parents = [row.parent for row in counts.modules]
    own: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(parents))
    for entry in time.entries:
        if entry.ms:
            own[entry.phase][entry.module] += entry.ms
    return [
        metric_data(phase, f"Predicted {phase} time", "ms", roll_up(parents, enumerate(own[phase])), own[phase])
        for phase in LOOP_PHASES
        if phase in own and len(own) > 1
    ]


def _roofline_points(time: Time, bandwidth: float) -> list[dict[str, Any]]:
    """One for each module's products. An entry's FLOPs are those of products alone, so other kernels have no place."""
    products: dict[int, list[TimeEntry]] = defaultdict(list)
    for entry in time.entries:
        if entry.flops and entry.bytes and entry.ms:
            products[entry.module].append(entry)
    points = []
    for module, entries in products.items():
        flops, moved = sum(entry.flops for entry in entries), sum(entry.bytes for entry in entries)
        seconds, split = math.fsum(entry.ms for entry in entries) / 1e3, added(map(ticks, entries))
        points.append(
            {
                "module": module,
                "ms": seconds * 1e3,
                "rate": flops / seconds,
                "intensity": flops / moved,
                "bound": BOUNDS[split.index(max(split))],
                "roofShare": max(flops / time.peak_flops, moved / bandwidth) / seconds,
            }
        )
    return points
