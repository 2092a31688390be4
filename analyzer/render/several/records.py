"""The table as exact values, for a CSV file or a data frame."""

from __future__ import annotations

from collections.abc import Sequence

from analyzer.render.several import words
from analyzer.render.several.choices import Choices
from analyzer.render.several.columns import columns_of
from analyzer.render.several.rows import Row, input_text
from analyzer.render.spreadsheet import Cell


def as_records(rows: Sequence[Row], choices: Choices) -> tuple[list[str], list[tuple[Cell | None, ...]]]:
    """The header and the rows. MACs and FLOPs are both there, so that neither is taken for the other."""
    figures = columns_of(rows, choices)
    columns: dict[str, list[Cell | None]] = {
        "model": [row.name for row in rows],
        "input": [input_text(row.report.inputs) if row.report else None for row in rows],
        **{column.key: [item.value if item else None for item in column.figures] for column in figures},
    }
    for metric in ("macs", "flops"):
        columns[metric] = [row.report.total(metric) if row.report else None for row in rows]
    columns["pass"] = [words.pass_text(row) for row in rows]
    if "predicted_ms" in columns:
        times = [row.prediction.time if row.prediction else None for row in rows]
        columns["predicted_ms_low"] = [time.ms_range[0] if time else None for time in times]
        columns["predicted_ms_high"] = [time.ms_range[1] if time else None for time in times]
        columns["extrapolated"] = ["; ".join(time.extrapolated) if time else None for time in times]
    if any(row.prediction for row in rows):
        columns["predicted_fits"] = [int(row.prediction.fits) if row.prediction else None for row in rows]
        columns["gpu"] = [words.gpu_text(row) for row in rows]
    if "measured_ms" in columns:
        columns["measured_spread_ms"] = [_spread(row) for row in rows]
        columns["measured_on"] = [words.machine_text(row) for row in rows]
    if choices.best:
        best = {column.key: column.best() for column in figures}
        columns["best"] = [" ".join(key for key in best if at in best[key]) for at in range(len(rows))]
    columns["status"] = [_status(row) for row in rows]
    notes = words.notes_on(rows, choices)
    notes[0].append(words.caption(rows, choices))
    columns["notes"] = [" | ".join(said) for said in notes]
    return list(columns), list(zip(*columns.values()))


def _spread(row: Row) -> float | None:
    """One pass has none. A zero would say that the time never varied."""
    return row.timings.plain_spread_ms if row.timings and row.timings.repeats > 1 else None


def _status(row: Row) -> str:
    troubles = {"failed": row.failure, "incomplete": row.lacks_work or row.lacks_params, "does not fit": row.misfits}
    return ", ".join(name for name, has in troubles.items() if has) or "ok"
