"""Reports over a grid of sizes, as a table or a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from analyzer.analysis.changes import COMPARED
from analyzer.analysis.counts import OPERATOR_METRICS, Counts, figures_that_differ
from analyzer.analysis.quantities import SIZES, cache_if_any, measured
from analyzer.render.changes import NAMES, amount_cell
from analyzer.render.plot import draw
from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, text_paragraph, text_sheet
from analyzer.render.spreadsheet import Cell, csv_text
from analyzer.render.summary import caveats, phases_of
from analyzer.render.table import View
from analyzer.render.text import printable
from analyzer.render.units import format_bytes, format_count

Points = Sequence[Mapping[str, Any]]


def point_label(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={size}" for name, size in point.items())


def as_text(points: Points, reports: Sequence[Counts], view: View, width: int | None) -> str:
    remarks = "\n".join(text_paragraph(remark, width=width) for remark in _remarks(reports))
    return "\n\n".join(filter(None, [text_sheet(_sheet(points, reports, view), width=width), remarks]))


def as_markdown(points: Points, reports: Sequence[Counts], view: View) -> str:
    return "\n\n".join([markdown_sheet(_sheet(points, reports, view)), *map(markdown_text, _remarks(reports))]) + "\n"


def as_csv(points: Points, reports: Sequence[Counts]) -> str:
    header, rows = point_rows(points, reports)
    return csv_text(list(map(printable, header)), rows)


def point_rows(points: Points, reports: Sequence[Counts]) -> tuple[list[str], list[list[Cell]]]:
    """The CSV's header, and a row for each point."""
    metrics = (*COMPARED, "peak_memory")
    last = (*figures_that_differ(*reports), *cache_if_any(*reports))  # after the notes, so that no column moves
    rows = (
        [
            *(size if type(size) in (int, float) else str(size) for size in point.values()),
            *(measured(report, metric) for metric in metrics),
            " ".join(caveats(report)),
            *(measured(report, metric) for metric in last),
        ]
        for point, report in zip(points, reports)
    )
    return [*points[0], *metrics, "notes", *last], list(rows)


def as_figure(
    sizes: Mapping[str, Sequence[Any]], points: Points, reports: Sequence[Counts], metric: str, module: str
) -> Any:
    """One line for each setting of the other sizes; if there is only one, its categories go beside it."""
    along = max(sizes, key=lambda name: len(sizes[name]))
    lines: dict[str, list[int]] = {}
    for point, report in zip(points, reports):
        others = point_label({name: size for name, size in point.items() if name != along and len(sizes[name]) > 1})
        lines.setdefault(others or "total", []).append(measured(report, metric, module))
    if len(lines) == 1 and metric in (*OPERATOR_METRICS, "effective_macs"):
        splits = [report.by_category(metric, module=module) for report in reports]
        parts = {name: [split.get(name, 0) for split in splits] for name in splits[-1]}
        # A category that is never a hundredth of the total would only stretch the axis.
        parts = {name: ns for name, ns in parts.items() if any(100 * n >= t for n, t in zip(ns, lines["total"]))}
        lines |= parts if len(parts) > 1 else {}
    first = reports[0]
    title = module or first.modules[0].kind
    title += ", training step" if phases_of(first) else ", generation" if first.generation else ""
    title += " (unknown operators left out)" if any(report.unknown for report in reports) else ""
    unit = format_bytes if metric in (*SIZES, "bytes", "saved_bytes") else format_count
    return draw(sizes[along], lines, x_label=along, y_label=NAMES.get(metric, metric), title=title, unit=unit)


def _sheet(points: Points, reports: Sequence[Counts], view: View) -> Sheet:
    metrics = list(dict.fromkeys(("macs", "flops", view.convention, "activations", "params", "peak_memory")))
    metrics[-1:] = [*figures_that_differ(*reports), "peak_memory", *cache_if_any(*reports)]
    rows = [
        [*map(str, point.values()), *(amount_cell(metric, measured(report, metric)) for metric in metrics)]
        for point, report in zip(points, reports)
    ]
    return Sheet([*points[0], *(NAMES[metric] for metric in metrics)], rows, "r" * len(rows[0]))


def _remarks(reports: Sequence[Counts]) -> list[str]:
    return list(dict.fromkeys(caveat for report in reports for caveat in caveats(report)))
