"""A profile's measured times as the page's tiles and caveats, and as the data that its scripts draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import roll_up
from analyzer.analysis.timings import Layer, Timings
from analyzer.render.page_data import metric_data
from analyzer.render.profile_table import figure, profile_caveats, rate
from analyzer.render.table import share_cell

_FILTERED = (
    "A filter left some modules out. A time covers only the modules that the filter kept, and its share is of the "
    "whole model's time. The counts and the memory are the whole model's."
)


def time_tiles(counts: Counts, timings: Timings) -> list[tuple[str, str, str]]:
    spread = f"interquartile range {figure(timings.plain_spread_ms)} ms" if timings.repeats > 1 else "one pass"
    tiles = [("Latency", f"{figure(timings.plain_ms)} ms", spread)]
    if timings.kept is not None:
        kept, total = timings.overall(counts).ms, timings.total_ms
        remark = f"{share_cell(kept, total)} of {figure(total)} ms"
        tiles.append(("Kept by the filter", f"{figure(kept)} ms", remark))
    return tiles


def time_caveats(counts: Counts, timings: Timings) -> list[str]:
    return profile_caveats(counts, timings) + ([] if timings.kept is None else [_FILTERED])


def roof_text(timings: Timings) -> str:
    roof = timings.roof
    compute, memory = ("measured" if name in roof.measured else "given" for name in ("peak_flops", "bandwidth"))
    return f"{rate(roof.peak_flops, 'FLOP/s')} in {roof.dtype} ({compute}), {rate(roof.bandwidth, 'B/s')} ({memory})"


def with_times(data: dict[str, Any], counts: Counts, timings: Timings) -> dict[str, Any]:
    """The data of a report's page, opening on the measured time."""
    own = timings.layers(counts, own=True)
    profile = {
        "bounds": _bounds(counts, timings.layers(counts)),
        "ownBounds": _bounds(counts, own),
        "peak": timings.roof.peak_flops,
        "bandwidth": timings.roof.bandwidth,
        "layers": list(map(_layer_data, own)),
    }
    metrics = [_time_metric(counts, timings, own), *data["metrics"]]
    return data | {"start": "time", "metrics": metrics, "profile": profile}


def _time_metric(counts: Counts, timings: Timings, layers: Sequence[Layer]) -> dict[str, Any]:
    """As in the printed table, shares are of the whole model's time, whatever a filter kept."""
    parents = [row.parent for row in counts.modules]
    kept = set(range(len(parents)) if timings.kept is None else timings.kept)
    times = {layer.module: layer.ms for layer in layers}
    own = [times.get(module, 0.0) for module in range(len(parents))]
    timed_within = roll_up(parents, ((module, 1) for module in times))
    reasons = {at: "not timed" if at in kept else "left out" for at in range(len(parents)) if at not in times}
    return metric_data("time", "Time", "ms", roll_up(parents, enumerate(own)), own) | {
        "whole": roll_up(parents, enumerate(time.own_ms for time in timings.modules))[0],
        "words": {module: reason for module, reason in reasons.items() if not timed_within[module]},
        "ownWords": reasons,
    }


def _bounds(counts: Counts, layers: Sequence[Layer]) -> list[str]:
    bounds = {layer.module: layer.bound for layer in layers}
    return [bounds.get(module) or "" for module in range(len(counts.modules))]


def _layer_data(layer: Layer) -> dict[str, Any]:
    return {
        "module": layer.module,
        "ms": layer.ms,
        "spread": layer.spread_ms,
        "rate": layer.flops_per_second,
        "intensity": layer.intensity,
        "bound": layer.bound,
        "roofShare": layer.roof_share,
    }
