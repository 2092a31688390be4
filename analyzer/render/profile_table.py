"""A profile as text, Markdown or LaTeX: the latency, the counts, the roof, and a row for each module."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import Layer, Timings
from analyzer.errors import unknown_name
from analyzer.render.latex import latex_document
from analyzer.render.rows import OWN, TOTAL, short_name, wrappers
from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, text_paragraph, text_sheet
from analyzer.render.summary import caveats, title
from analyzer.render.table import count_cell, limit, share_cell
from analyzer.render.units import format_bytes, format_count

# Each puts what deserves a look first; a layer without the figure goes last.
SORTS: dict[str, Callable[[Layer], float]] = {
    "time": lambda layer: -layer.ms,
    "flops": lambda layer: -layer.flops,
    "bytes": lambda layer: -layer.bytes,
    "tops": lambda layer: layer.tops or math.inf,
    "roof": lambda layer: layer.roof_share or math.inf,
}
_SPARE = ("Type", "Bytes", "FLOP/s", "FLOPs", "IQR", "FLOP/B", "Calls")
_NOT_ON_PAPER = ("Type", "Bytes", "FLOP/s", "FLOP/B")  # with these, a table that fits a page is too small to read
_NOTHING_KEPT = "No module that ran passes the filter."
_CLOSE_ENOUGH = 0.1


class _Row(NamedTuple):
    label: str
    kind: str
    layer: Layer  # what the figures are of
    other_ms: float | None  # own time in a tree, and time with the children's in a ranking


def sort_key(sort: Any) -> str | None:
    """The plain spelling of a user's ``sort``."""
    if sort is None or isinstance(sort, bool):
        return "time" if sort else None
    key = str(sort).strip().lower()
    key = "time" if key in ("latency", "slowest") else key
    if key not in SORTS:
        raise unknown_name("sort order", sort, SORTS)
    return key


@dataclass(frozen=True)
class ProfileView:
    """A user's choice of rows, checked and in its plain spelling: a ranking if there is a ``sort``, else the tree."""

    sort: Any = None
    top: int | None = None
    max_depth: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "top", limit("top", self.top, 1))
        object.__setattr__(self, "max_depth", limit("max_depth", self.max_depth, 0))
        object.__setattr__(self, "sort", sort_key(self.sort) or ("time" if self.top else None))


def chosen_rows(counts: Counts, timings: Timings, view: ProfileView) -> tuple[list[_Row], list[str]]:
    """The rows to show, and a sentence that accounts for any that ``top`` leaves out."""
    rows = _ranking(counts, timings, view.sort) if view.sort else list(_tree(counts, timings, view.max_depth))
    if view.top is None or len(rows) <= view.top:
        return rows, []
    rest = math.fsum(row.layer.ms for row in rows[view.top :])
    return rows[: view.top], [f"Not shown: {len(rows) - view.top} more, with {figure(rest)} ms."]


def profile_text(counts: Counts, timings: Timings, view: ProfileView, width: int | None = None) -> str:
    body, remarks = _body_and_remarks(counts, timings, view)
    blocks = [
        text_paragraph(title(counts), width=width) + "\n" + text_paragraph(setting(timings), width=width),
        text_sheet(Sheet(["", "", ""], _headline(counts, timings), "lrl")),
        text_sheet(body, width=width) if body.rows else _NOTHING_KEPT,
        "\n".join(text_paragraph(text, width=width) for text in remarks),
    ]
    return "\n\n".join(filter(None, blocks))


def profile_markdown(counts: Counts, timings: Timings, view: ProfileView) -> str:
    body, remarks = _body_and_remarks(counts, timings, view)
    blocks = [
        f"**{markdown_text(title(counts))}**",
        markdown_text(f"{setting(timings)}."),
        "\n".join(f"- {markdown_text(sentence)}" for sentence in headline_sentences(counts, timings)),
        markdown_sheet(body) if body.rows else _NOTHING_KEPT,
        *map(markdown_text, remarks),
    ]
    return "\n\n".join(blocks) + "\n"


def profile_latex(counts: Counts, timings: Timings, view: ProfileView) -> str:
    body, remarks = _body_and_remarks(counts, timings, view)
    kept = [at for at, name in enumerate(body.header) if name not in _NOT_ON_PAPER]
    header, align, *rows = ([row[at] for at in kept] for row in (body.header, body.align, *body.rows))
    opening = " ".join([f"{title(counts)}.", f"{setting(timings)}.", *headline_sentences(counts, timings)])
    return latex_document([opening, Sheet(header, rows, "".join(align)) if rows else _NOTHING_KEPT], remarks)


def _body_and_remarks(counts: Counts, timings: Timings, view: ProfileView) -> tuple[Sheet, list[str]]:
    rows, left_out = chosen_rows(counts, timings, view)
    return _body(rows, ranked=bool(view.sort)), [*left_out, *_legend(rows), *profile_caveats(counts, timings)]


def setting(timings: Timings) -> str:
    """Where and how the times were taken."""
    passes = "one pass" if timings.repeats == 1 else f"medians of {timings.repeats} passes"
    return f"Measured on {timings.device} ({timings.hardware}); {passes}"


def profile_caveats(counts: Counts, timings: Timings) -> list[str]:
    """What a reader must know before quoting a time or a rate."""
    notes = list(timings.notes)
    if abs(timings.total_ms - timings.plain_ms) > _CLOSE_ENOUGH * timings.plain_ms:
        notes.append(
            "The own times are more than 10% from the plain latency. Timing a call takes a few microseconds, which "
            "shows in tiny layers; otherwise use more repeats or a quieter machine."
        )
    return [*caveats(counts), *(f"Note: {note}" for note in notes)]


def figure(value: float | None) -> str:
    """A measured number to three significant digits, more if it has more before the point, and with no exponent."""
    if not value:
        return "" if value is None else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(float(f'{value:.3g}'))))}f}"


def rate(value: float, unit: str) -> str:
    """Such as ``95.2 GFLOP/s``."""
    text = format_count(value, decimals=1)
    return f"{text[:-1]} {text[-1]}{unit}" if text[-1].isalpha() else f"{text} {unit}"


def headline_sentences(counts: Counts, timings: Timings) -> list[str]:
    """The headline, for a format that has no aligned text."""
    return [f"{name}: {value}{how and f' ({how})'}." for name, value, how in _headline(counts, timings)]


def _headline(counts: Counts, timings: Timings) -> list[list[str]]:
    """Each figure with its name and what it is of. The whole model's come first, whatever the filter."""
    roof, total, plain = timings.roof, timings.total_ms, timings.plain_ms
    spread = f", IQR {figure(timings.plain_spread_ms)} ms" if timings.repeats > 1 else ""
    counted = {"MACs": counts.macs, "FLOPs": counts.flops, "Params": counts.params}
    rows = [
        ["Plain latency", f"{figure(plain)} ms", f"whole model, no instrumentation{spread}"],
        *([name, count_cell(amount), "whole model, counted"] for name, amount in counted.items()),
        [
            "Sum of own times",
            f"{figure(total)} ms",
            f"{total / plain - 1:+.1%} from the plain latency" if plain else "",
        ],
    ]
    if timings.kept is not None:
        kept = timings.overall(counts)
        part = f"{share_cell(kept.ms, total)} of the sum, with {count_cell(kept.macs)} MACs"
        rows.append(["Kept by the filter", f"{figure(kept.ms)} ms", part])
    source = {name: "measured" if name in roof.measured else "given" for name in ("peak_flops", "bandwidth")}
    rows.append(["Peak matmul rate", rate(roof.peak_flops, "FLOP/s"), f"{source['peak_flops']}, {roof.dtype}"])
    rows.append(["Bandwidth", rate(roof.bandwidth, "B/s"), source["bandwidth"]])
    return rows


def _ranking(counts: Counts, timings: Timings, key: str) -> list[_Row]:
    """Own figures, or a container would always outrank what is slow inside it."""
    inclusive = {layer.module: layer.ms for layer in timings.layers(counts)}
    layers = sorted(timings.layers(counts, own=True), key=SORTS[key])
    owners = timed_owners(counts, timings)
    return [_Row(own_label(layer, owners), layer.kind, layer, inclusive[layer.module]) for layer in layers]


def timed_owners(counts: Counts, timings: Timings) -> set[int]:
    """The modules that have a child that was timed."""
    return {counts.modules[layer.module].parent for layer in timings.layers(counts)}


def own_label(layer: Layer, owners: set[int]) -> str:
    name = layer.name or "(root)"
    return f"{name} {OWN}" if layer.module in owners else name


def _tree(counts: Counts, timings: Timings, max_depth: int | None) -> Iterator[_Row]:
    own = {layer.module: layer for layer in timings.layers(counts, own=True)}
    owners = timed_owners(counts, timings)
    depths: dict[int, int] = {}
    levels: dict[int, int] = {}
    free = wrappers(counts)
    if timings.kept is not None and 0 not in timings.kept and own:
        yield _Row(TOTAL, "", timings.overall(counts)._replace(calls=0), None)
    for layer in timings.layers(counts):
        index, parent = layer.module, counts.modules[layer.module].parent
        depth = depths[index] = depths.get(parent, 0) + 1 if index else 0
        above = levels.get(parent, 0)
        level = levels[index] = above + (index not in free) if index else 0
        if index and max_depth is not None and above >= max_depth:
            continue
        name = TOTAL if not index else short_name(counts, index) if parent in depths else layer.name
        mine = own.get(index)
        yield _Row("  " * depth + name, layer.kind, layer, mine.ms if mine else 0.0)
        if mine and (mine.flops or mine.bytes) and index in owners and level != max_depth:
            yield _Row("  " * (depth + 1) + OWN, "", mine, mine.ms)


def _body(rows: list[_Row], *, ranked: bool) -> Sheet:
    layers = [row.layer for row in rows]
    mine, other = ("Own ms", "Total ms") if ranked else ("Total ms", "Own ms")
    columns = {
        "Module": [row.label for row in rows],
        "Type": [row.kind for row in rows],
        "Calls": [f"{layer.calls:,}" if layer.calls else "" for layer in layers],
        mine: [f"{layer.ms:,.3f}" for layer in layers],
        "IQR": [f"{layer.spread_ms:,.3f}" if layer.spread_ms else "" for layer in layers],
        other: ["" if row.other_ms is None else f"{row.other_ms:,.3f}" for row in rows],
        "Share": [share_cell(round(layer.share, 12), 1) for layer in layers],
        "FLOPs": [count_cell(layer.flops) for layer in layers],
        "FLOP/s": [_short(layer.flops_per_second) for layer in layers],
        "TOPS": [figure(layer.tops) for layer in layers],
        "Bytes": [format_bytes(layer.bytes) for layer in layers],
        "FLOP/B": [figure(layer.intensity) for layer in layers],
        "Bound": [layer.bound or "" for layer in layers],
        "Roof": [_percent(layer.roof_share) for layer in layers],
    }
    if all(layer.calls <= 1 for layer in layers):
        del columns["Calls"]
    header = list(columns)
    align = "".join("l" if name in ("Module", "Type", "Bound") else "r" for name in header)
    return Sheet(header, list(zip(*columns.values())), align, [header.index(name) for name in _SPARE if name in header])


def _short(value: float | None) -> str:
    return "" if value is None else format_count(value, decimals=1, trim=False)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.01 else "<1%"


def _legend(rows: list[_Row]) -> list[str]:
    if not rows:
        return []
    legend = ["A MAC is two FLOPs, and one operation in TOPS. Roof: the part of the bounding rate that is reached."]
    if any(row.label.endswith(OWN) for row in rows):
        legend.append(f"{OWN}: the part of a module that is in none of its children.")
    if any((row.layer.roof_share or 0) > 1.005 for row in rows):
        legend.append("Over 100%: its data was in a cache, or its kernel beats the one that set the roof.")
    return legend
