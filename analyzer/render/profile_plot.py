"""A profile as a picture: the roofline, and the layers that take the most time."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import Layer, Roof, Timings
from analyzer.render.plot import literal, require_matplotlib
from analyzer.render.profile_table import figure, own_label, rate, setting, timed_owners
from analyzer.render.summary import title, unknown_sentence
from analyzer.render.table import share_cell
from analyzer.render.units import format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # distinct to colour-blind readers too
_GREY, _INK = "#999999", "#333333"
_BARS = 25
_LONGEST_LABEL = 48


def profile_figure(counts: Counts, timings: Timings) -> Figure:
    """Made without pyplot, so it needs no display and leaves the user's figures and backend alone."""
    require_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    layers = sorted(timings.layers(counts, own=True), key=lambda layer: -layer.ms)
    by_kind: Counter[str] = Counter()
    for layer in layers:
        by_kind[layer.kind] += layer.ms  # type: ignore[assignment]
    colours = {kind: colour for (kind, _), colour in zip(by_kind.most_common(), _COLOURS)}
    drawn = Figure(figsize=(13, 6.2), dpi=150, layout="constrained")
    left, right = drawn.subplots(1, 2)
    _roofline(left, layers, timings.roof, colours)
    _bars(right, layers, timed_owners(counts, timings), colours)
    latency = f"{setting(timings)}; plain latency {figure(timings.plain_ms)} ms"
    heading = [title(counts), latency, *([unknown_sentence(counts)] if counts.unknown else [])]
    drawn.suptitle("\n".join(literal(line, 130) for line in heading), fontsize=11, usetex=False)
    keys = colours | ({"other types": _GREY} if len(by_kind) > len(colours) else {})
    if keys:
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in keys.values()]
        legend = drawn.legend(dots, ["x"] * len(keys), loc="outside lower center", ncols=len(keys), frameon=False)
        for text, kind in zip(legend.get_texts(), keys):  # set afterwards: a legend drops labels that start with "_"
            text.set(text=literal(kind, 24), usetex=False)
    return drawn


def _roofline(axes: Axes, layers: list[Layer], roof: Roof, colours: dict[str, str]) -> None:
    points = [
        (layer.intensity, layer.flops_per_second, layer.ms, colours.get(layer.kind, _GREY))
        for layer in layers
        if layer.intensity and layer.flops_per_second
    ]
    intensities = [roof.ridge, *(point[0] for point in points)]
    low, high = min(intensities) / 3, max(intensities) * 3
    heights = [low * roof.bandwidth, roof.peak_flops, roof.peak_flops]
    label = f"roof: {rate(roof.bandwidth, 'B/s')}, {rate(roof.peak_flops, 'FLOP/s')} in {literal(roof.dtype, 24)}"
    axes.plot([low, roof.ridge, high], heights, color=_INK, linewidth=1.5, label=label)
    for text, offset, side in (("memory-bound", -6, "right"), ("compute-bound", 6, "left")):
        place = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "xytext": (offset, 6)}
        axes.annotate(text, (roof.ridge, 0), ha=side, color="#666666", fontsize=9, **place)  # type: ignore[arg-type]
    if points:
        xs, ys, times, tints = zip(*points)
        areas = [12 + 220 * ms / times[0] for ms in times]
        axes.scatter(xs, ys, s=areas, c=tints, alpha=0.75, edgecolors="white", linewidths=0.6, zorder=3)
    axes.set(xscale="log", yscale="log", xlim=(low, high), xlabel="FLOPs per byte", ylabel="FLOP/s")
    rates = [*heights, *(point[1] for point in points)]
    axes.set_ylim(min(rates) / 2, max(rates) * 3)
    axes.vlines(roof.ridge, min(rates) / 2, roof.peak_flops, color=_GREY, linewidth=0.8, linestyle=":")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: format_count(value) if value >= 1 else f"{value:g}")
        axis.set_minor_formatter("")
    axes.set_title("Roofline (a larger dot takes more time)", loc="left", fontsize=11)
    axes.legend(loc="upper left", frameon=False, fontsize=9)
    _tidy(axes, "both")


def _bars(axes: Axes, layers: list[Layer], owners: set[int], colours: dict[str, str]) -> None:
    shown, rest = layers[:_BARS], layers[_BARS:]
    places, times = range(len(shown)), [layer.ms for layer in shown]
    bars = axes.barh(places, times, color=[colours.get(layer.kind, _GREY) for layer in shown], height=0.72)
    shares = [share_cell(round(layer.share, 12), 1) for layer in shown]
    axes.bar_label(bars, shares, padding=3, fontsize=8, color=_INK, usetex=False)
    names = [literal(own_label(layer, owners), _LONGEST_LABEL) for layer in shown]
    axes.set_yticks(places, names, fontsize=8.5, usetex=False)
    axes.set(ylim=(max(len(shown), 8) - 0.4, -0.6), xlim=(0, 1.12 * max(times, default=0) or 1), xlabel="own time, ms")
    more = f" ({len(rest):,} more take {figure(math.fsum(layer.ms for layer in rest))} ms)" if rest else ""
    axes.set_title(f"Time per layer{more}", loc="left", fontsize=11)
    axes.tick_params(axis="y", length=0)
    _tidy(axes, "x")


def _tidy(axes: Axes, grid: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#E6E6E6", linewidth=0.7)  # type: ignore[arg-type]
    axes.set_axisbelow(True)
