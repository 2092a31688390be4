"""The difference between two reports, as tables."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from analyzer.analysis.changes import Change, communication_if_any, compared
from analyzer.analysis.counts import Counts, figures_that_differ
from analyzer.analysis.quantities import IN_BYTES, cache_if_any, measured
from analyzer.render.latex import latex_document
from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, text_paragraph, text_sheet
from analyzer.render.spreadsheet import Cell
from analyzer.render.summary import FIGURES, LABELS, caveats, title
from analyzer.render.table import count_cell, share_cell
from analyzer.render.units import format_bytes

NAMES = {
    **LABELS,
    **FIGURES,
    "activations": "Activations",
    "params": "Params",
    "trainable_params": "Trainable params",
    "peak_memory": "Peak memory",
    "cache": "Cache",
    "comm_bytes": "Comm bytes",
}
_INDEX = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![^.])")  # a number that ends a part of a name
_SHORTEST_RUN = 3


class Run(NamedTuple):
    label: str
    first: str  # the name of its first module
    length: int


class Difference(NamedTuple):
    """All that a comparison says, as text that is not yet escaped for any format."""

    titles: list[str]
    sheets: list[Sheet]
    remarks: list[str]


def fold(modules: Iterable[tuple[str, Hashable]]) -> list[Run]:
    """Join modules that have equal figures and the same place in consecutive blocks.

    >>> [run.label for run in fold([("h.0.fc", 5), ("h.1.fc", 5), ("h.2.fc", 5), ("h.3.fc", 6)])]
    ['h.0-2.fc x3', 'h.3.fc']
    """
    single = dict(modules)
    families: dict[tuple, dict[int, str]] = {}
    for name, figures in single.items():
        for found in _INDEX.finditer(name):
            families.setdefault((name[: found.start()], name[found.end() :], figures), {})[int(found[0])] = name
    candidates = []
    for (head, tail, _), names in families.items():
        for start in (index for index in names if index - 1 not in names):
            members = [names[index] for index in takewhile(names.__contains__, count(start))]
            candidates.append((f"{head}{start}-{start + len(members) - 1}{tail} x{len(members)}", members))
    runs = []
    for label, members in sorted(candidates, key=lambda candidate: -len(candidate[1])):
        if len(members) >= _SHORTEST_RUN and all(name in single for name in members):
            runs.append(Run(label, members[0], len(members)))
            for name in members:
                del single[name]
    return runs + [Run(name or "(root)", name, 1) for name in single]


def fold_changes(changes: Sequence[Change], first: str) -> list[Change]:
    """With labels for names, and a run as one change that is its sum. Largest first."""
    named = {change.module: change for change in changes}
    folded = []
    for label, name, length in fold((c.module, (c.status, *c.before.values(), *c.after.values())) for c in changes):
        _, status, *sides = named[name]
        folded.append(Change(label, status, *({metric: n * length for metric, n in side.items()} for side in sides)))
    return sorted(folded, key=lambda change: [-abs(change.delta(metric)) for metric in (first, *change.before)])


def amount_cell(metric: str, amount: int) -> str:
    return format_bytes(amount) if metric in IN_BYTES else count_cell(amount)


def delta_cell(metric: str, delta: int) -> str:
    return "+-"[delta < 0] + amount_cell(metric, abs(delta)) if delta else "0"


def percent_cell(before: int, after: int) -> str:
    """The change as a share of ``before``; blank where that has no meaning."""
    if not before or before == after:
        return ""
    percent = 100 * (after - before) / before
    if abs(percent) >= 100:
        return f"{percent:+,.0f}%"
    return "+-"[after < before] + share_cell(abs(after - before), before)


def difference(
    a: Counts, b: Counts, names: Sequence[str], changes: Sequence[Change], convention: str, top: int | None
) -> Difference:
    metrics = ["macs", "flops", convention, "activations", "params"]
    metrics += ["trainable_params"] if any(side.trainable_params != side.params for side in (a, b)) else []
    metrics += [*figures_that_differ(a, b), *communication_if_any(a, b)]
    totals = []
    for metric in dict.fromkeys([*metrics, "peak_memory", *cache_if_any(a, b)]):
        old, new = measured(a, metric), measured(b, metric)
        cells = amount_cell(metric, old), amount_cell(metric, new), delta_cell(metric, new - old)
        totals.append([NAMES[metric], *cells, percent_cell(old, new)])
    sheets = [Sheet(["Total", "A", "B", "Change", "%"], totals, "lrrrr")]
    rows = fold_changes(changes, convention)
    if rows:
        sheets.append(_module_sheet(rows, convention, top))
        remarks = ["Rows do not overlap: a module's row leaves out the children that have rows of their own."]
        remarks += ["xN: the total over N modules that changed alike."] if len(rows) < len(changes) else []
    else:
        remarks = ["No module's counts differ."]
    return Difference(_titles(a, b, names), sheets, [*remarks, *_caveats(a, b)])


def _titles(a: Counts, b: Counts, names: Sequence[str]) -> list[str]:
    return [f"{side}: {_side_title(name, counts)}" for side, name, counts in zip("AB", names, (a, b))]


def _caveats(a: Counts, b: Counts) -> list[str]:
    return [f"{side}: {caveat}" for side, counts in zip("AB", (a, b)) for caveat in caveats(counts)]


def _side_title(name: str, counts: Counts) -> str:
    return f"{name} ({title(counts).removeprefix(f'{name}: ')})" if name else title(counts)


def _module_sheet(rows: list[Change], convention: str, top: int | None) -> Sheet:
    columns = [convention, "params"]
    for row in rows[:top]:  # each row shows at least one count that moved
        if not any(map(row.delta, columns)):
            columns += [metric for metric in row.before if row.delta(metric)][:1]
    if top is not None and len(rows) > top + 1:
        rest = rows[top:]
        before = {metric: sum(row.before[metric] for row in rest) for metric in rest[0].before}
        after = {metric: sum(row.after[metric] for row in rest) for metric in before}
        rows = [*rows[:top], Change(f"({len(rest)} more)", "", before, after)]
    label = NAMES[convention]
    header = ["Module", "Status", f"{label} A", f"{label} B", *(f"{NAMES[metric]} +/-" for metric in columns)]
    cells = [
        [
            *row[:2],
            "" if row.status == "added" else count_cell(row.before[convention]),
            "" if row.status == "removed" else count_cell(row.after[convention]),
            *(delta_cell(metric, row.delta(metric)) for metric in columns),
        ]
        for row in rows
    ]
    return Sheet(header, cells, "ll" + "r" * (len(header) - 2), [2, 3])


def as_text(shown: Difference, width: int | None) -> str:
    titles, remarks = ("\n".join(text_paragraph(x, width=width) for x in xs) for xs in (shown.titles, shown.remarks))
    return "\n\n".join(filter(None, [titles, *(text_sheet(sheet, width=width) for sheet in shown.sheets), remarks]))


def as_markdown(shown: Difference) -> str:
    blocks = [*map(markdown_text, shown.titles), *map(markdown_sheet, shown.sheets), *map(markdown_text, shown.remarks)]
    return "\n\n".join(blocks) + "\n"


def as_latex(shown: Difference) -> str:
    return latex_document([*shown.titles, *shown.sheets], shown.remarks)


def as_records(
    a: Counts, b: Counts, names: Sequence[str], changes: Sequence[Change]
) -> tuple[list[str], list[list[Cell | None]]]:
    """A header, and exact figures in every metric: the totals with the notes, and then each change, none folded."""
    metrics = [*compared(a, b), *communication_if_any(a, b), "peak_memory", *cache_if_any(a, b)]
    before, after = ({metric: measured(side, metric) for metric in metrics} for side in (a, b))
    notes = " | ".join([*_titles(a, b, names), *_caveats(a, b)])
    rows = []
    for change in (Change("(total)", "total", before, after), *changes):
        row: list[Cell | None] = [change.module or "(root)", change.status]
        for metric in metrics:
            is_known = metric in change.before  # memory belongs to no module
            row += [change.before[metric], change.after[metric], change.delta(metric)] if is_known else [None] * 3
        rows.append([*row, notes if change.status == "total" else ""])
    figures = (f"{metric}_{side}" for metric in metrics for side in ("a", "b", "change"))
    return ["module", "status", *figures, "notes"], rows
