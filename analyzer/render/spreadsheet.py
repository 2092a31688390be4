"""CSV for spreadsheets and data frames: one rectangle, exact integers, and text that is never taken for a formula."""

from __future__ import annotations

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence

from analyzer.analysis.counts import MODULE_METRICS, OPERATOR_METRICS, Counts, figures_that_differ
from analyzer.analysis.rollup import roll_up
from analyzer.graph import STAGES
from analyzer.render.rows import Measure, module_rows, split_rows
from analyzer.render.summary import cache_sentences, caveats, memory_sentences, parts_of, title
from analyzer.render.table import View, shapes_cell
from analyzer.render.text import printable

Cell = str | int | float
_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Cell | None]]) -> str:
    """Numbers bare, text quoted and None empty. Text that starts like a formula gets an apostrophe before it."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(header)
    cells = ([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
    text = buffer.getvalue()
    return text if text.isascii() else "\ufeff" + text  # without the mark, Excel reads UTF-8 as the local code page


def _as_text(cell: str) -> str:
    cell = printable(cell)
    # Some spreadsheets skip leading spaces, and take the full-width signs for the plain ones.
    return "'" + cell if unicodedata.normalize("NFKC", cell).lstrip().startswith(_FORMULA_STARTS) else cell


def as_csv(counts: Counts, view: View) -> str:
    columns = csv_columns(counts, view)
    return csv_text(list(columns), zip(*columns.values()))


def csv_columns(counts: Counts, view: View) -> dict[str, Sequence[Cell]]:
    """Every metric, unfolded. The first row is the whole model's, and carries the notes."""
    measures: dict[str, Measure] = {metric: (metric, None) for metric in OPERATOR_METRICS}
    measures |= {f"{phase}_{view.convention}": (view.convention, phase) for phase in parts_of(counts)}
    # A script may read columns by their places, so these come after all that a released version wrote.
    last = [metric for metric in figures_that_differ(counts) if view.by == "module" or metric not in MODULE_METRICS]
    measures |= {metric: (metric, None) for metric in last}
    last += [name for name, (_, phase) in measures.items() if phase in STAGES]
    if counts.total("comm_bytes"):
        sent: dict[str, Measure] = {f"{phase}_comm_bytes": ("comm_bytes", phase) for phase in parts_of(counts)}
        measures |= {"comm_bytes": ("comm_bytes", None), **sent}
        last += ["comm_bytes", *sent]
    columns: dict[str, Sequence[Cell]]
    if view.by == "module":
        columns = _module_columns(counts, view, measures)
    else:
        rows = split_rows(counts, view.by, [(view.convention, None), *measures.values()])
        columns = {view.by: [row.label for row in rows], **dict(zip(measures, zip(*(r.amounts[1:] for r in rows))))}
    memory = memory_sentences(counts) if view.shows_memory(counts) else cache_sentences(counts)
    notes = [title(counts), *memory, *caveats(counts)]
    columns["notes"] = [" | ".join(notes), *[""] * (len(columns[view.by]) - 1)]
    for name in last:
        columns[name] = columns.pop(name)
    return columns


def _module_columns(counts: Counts, view: View, work: dict[str, Measure]) -> dict[str, Sequence[Cell]]:
    measures: dict[str, Measure] = {"params": ("params", None), "trainable_params": ("trainable_params", None), **work}
    if view.shows_memory(counts):
        measures["saved_bytes"] = ("saved_bytes", None)
    tree = module_rows(counts, list(measures.values()), max_depth=view.max_depth, fold=False)
    rows = {row.module: row for row in tree if row.module is not None}
    modules = [counts.modules[index] for index in rows]
    uncalled = counts.uncalled_modules
    unknown = roll_up([row.parent for row in counts.modules], ((item.module, item.calls) for item in counts.unknown))
    columns: dict[str, Sequence[Cell]] = {
        "module": [module.name for module in modules],
        "type": [module.kind for module in modules],
        "depth": [row.depth for row in rows.values()],
        "calls": [module.calls for module in modules],
        "uncalled": [int(module.name in uncalled) for module in modules],
        **dict(zip(measures, zip(*(row.amounts for row in rows.values())))),
    }
    for metric in ("params", view.convention):
        at = list(measures).index(metric)
        own = {index: row.amounts[at] for index, row in rows.items()}
        for index in list(rows)[1:]:
            own[counts.modules[index].parent] -= rows[index].amounts[at]
        columns[f"own_{metric}"] = list(own.values())
    if view.shows_memory(counts):
        columns["output_shapes"] = [shapes_cell(module.output_shapes, whole=True) for module in modules]
        columns["output_bytes"] = [module.output_bytes for module in modules]
    columns["unknown_calls"] = [unknown[index] for index in rows]
    return columns
