"""A profile's rows for CSV and data frames. A column means the same in a tree and in a ranking."""

from __future__ import annotations

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import Layer, Timings
from analyzer.render.profile_table import ProfileView, chosen_rows, headline_sentences, profile_caveats, setting
from analyzer.render.spreadsheet import Cell, csv_text
from analyzer.render.summary import title

# Each column with its field of Layer. All come twice: with the module's children, and after "own_" without them.
_FIELDS = {
    "measured_ms": "ms",
    "measured_spread_ms": "spread_ms",
    **{name: name for name in ("share", "macs", "flops", "fvcore", "bytes", "intensity", "bound")},
    **{name: name for name in ("flops_per_second", "bytes_per_second", "tops", "roof_share")},
}
COLUMNS = (
    *("module", "type", "depth", "calls", "params", *_FIELDS, *(f"own_{name}" for name in _FIELDS)),
    *("measured_plain_ms", "notes"),
)


def profile_csv(counts: Counts, timings: Timings, view: ProfileView) -> str:
    return csv_text(COLUMNS, profile_rows(counts, timings, view))


def profile_rows(counts: Counts, timings: Timings, view: ProfileView) -> list[list[Cell | None]]:
    """A row for each module of the printed table, in its order. The first row carries the notes.

    If a filter left out the root, a tree's first row has the root's name and the totals of what was kept, even of
    nothing.
    """
    shown, left_out = chosen_rows(counts, timings, view)
    whole = {layer.module: layer for layer in timings.layers(counts)}
    own = {layer.module: layer for layer in timings.layers(counts, own=True)}
    params = list(counts.by_module("params").values())
    depths = [0]
    for module in counts.modules[1:]:
        depths.append(depths[module.parent] + 1)
    notes = [title(counts), setting(timings), *headline_sentences(counts, timings), *left_out]
    notes += profile_caveats(counts, timings)
    listed = dict.fromkeys(row.layer.module for row in shown)  # an (own) row is no module of its own
    rows: list[list[Cell | None]] = []
    for index in listed if listed or view.sort else [0]:
        if index in whole:
            layer, count = whole[index], params[index]
        else:
            layer, count = timings.overall(counts)._replace(calls=0), timings.total(counts, "params")
        mine = own.get(index) or Layer(index, "", "", 0, 0.0, 0.0, 0.0, 0, 0, 0, 0, timings.roof)
        row: list[Cell | None] = [layer.name, layer.kind, depths[index], layer.calls, count]
        has_spread = index in whole and timings.repeats > 1
        row += [*_figures(layer, has_spread), *_figures(mine, has_spread)]
        rows.append([*row, timings.plain_ms, "" if rows else " | ".join(notes)])
    return rows


def _figures(layer: Layer, has_spread: bool) -> list[Cell | None]:
    """One pass has no spread, and none was taken of a filter's total. A zero would say that the time never varied."""
    cells = {field: getattr(layer, field) for field in _FIELDS.values()}
    cells["share"] = round(layer.share, 12)  # or the root's may be just over 1
    cells["spread_ms"] = layer.spread_ms if has_spread else None
    return list(cells.values())
