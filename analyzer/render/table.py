"""A report's table: which columns apply, their cells, and the whole as text or Markdown."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from analyzer.analysis.counts import Counts, figures_that_differ
from analyzer.errors import AnalysisError, unknown_name
from analyzer.render.rows import OWN, Measure, Row, module_rows, split_rows
from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, natural_width, text_paragraph, text_sheet
from analyzer.render.summary import (
    LABELS,
    cache_sentences,
    caveats,
    headline,
    memory_sentences,
    parts_of,
    phases_of,
    title,
)
from analyzer.render.units import format_bytes, format_count
from handles.records import CONVENTIONS

GROUPINGS = ("module", "operator", "category")
_SIZE_COLUMNS = ("Params", "Active", "Trainable", "Output shape", "Output", "Saved")
_NOTHING = frozenset({"", "0", "0%", "0 B"})
_UNCALLED = "uncalled"
_TIES_NAMED = 3


@dataclass(frozen=True)
class View:
    """A user's choice of what to show, checked and in its plain spelling."""

    max_depth: int | None = 3
    by: str = "module"
    convention: str = "macs"
    memory: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_depth", limit("max_depth", self.max_depth, 0))
        for name, what, choices in (("by", "grouping", GROUPINGS), ("convention", "convention", CONVENTIONS)):
            plain = str(getattr(self, name)).strip().lower()
            if plain not in choices:
                raise unknown_name(what, getattr(self, name), choices)
            object.__setattr__(self, name, plain)

    def shows_memory(self, counts: Counts) -> bool:
        return bool(phases_of(counts) if self.memory is None else self.memory)


def limit(name: str, value: Any, least: int) -> int | None:
    """An option that is a whole number, or None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise AnalysisError(f"{name} must be a whole number from {least} up, or None for no limit; got {value!r}")
    return operator.index(value)


class Table(NamedTuple):
    """All that a table says, as text that is not yet escaped for any format."""

    title: str
    headline: Sheet
    body: Sheet
    remarks: list[str]


def tabulate(counts: Counts, view: View) -> Table:
    metric, phases = view.convention, parts_of(counts)
    facts = headline(counts, metric)
    work: dict[str, Measure] = {phase.capitalize(): (metric, phase) for phase in phases}
    work[LABELS[metric]] = (metric, None)
    if metric == "macs" and "effective_macs" in figures_that_differ(counts):
        work["Effective"] = ("effective_macs", None)
    if view.by == "module":
        rows, columns = _module_columns(counts, view, work, trainable=counts.trainable_params != counts.params)
    else:
        rows, columns = _split_columns(counts, view, work)
    align = "".join("l" if name in (view.by.capitalize(), "Type", "Output shape") else "r" for name in columns)
    body = Sheet(list(columns), list(zip(*columns.values())), align, [1] if "Type" in columns else [])
    remarks = _legend(rows, columns, LABELS[metric], phases)
    remarks += [describe_ties(counts)] if counts._ties and view.by == "module" and view.max_depth != 0 else []
    remarks += memory_sentences(counts) if view.shows_memory(counts) else cache_sentences(counts)
    figures = Sheet(["", "", ""], [[name, count_cell(n), f"{n:,}"] for name, n in facts], "lrr")
    return Table(title(counts), figures, body, remarks + caveats(counts))


def _module_columns(
    counts: Counts, view: View, work: dict[str, Measure], *, trainable: bool
) -> tuple[list[Row], dict[str, list[str]]]:
    memory = view.shows_memory(counts)
    measures: dict[str, Measure] = {"Params": ("params", None)}
    measures |= {"Active": ("active_params", None)} if "active_params" in figures_that_differ(counts) else {}
    measures |= {"Trainable": ("trainable_params", None)} if trainable else {}
    measures |= work
    measures |= {"Saved": ("saved_bytes", None)} if memory and phases_of(counts) else {}
    measures |= _communication(counts)
    rows = module_rows(counts, list(measures.values()), max_depth=view.max_depth)
    amounts = dict(zip(measures, zip(*(row.amounts for row in rows))))
    saved, sent = amounts.pop("Saved", None), amounts.pop("Comm", None)
    modules = [None if row.module is None else counts.modules[row.module] for row in rows]
    columns = {
        "Module": ["  " * row.depth + row.label + (f" x{row.repeat}" if row.repeat > 1 else "") for row in rows],
        "Type": [module.kind if module else "" for module in modules],
        **{name: list(map(count_cell, column)) for name, column in amounts.items()},
    }
    effective = columns.pop("Effective", None)
    label, uncalled = LABELS[view.convention], counts.uncalled_modules
    columns["Share"] = [share_cell(amount, amounts[label][0]) for amount in amounts[label]]
    columns |= {"Effective": effective} if effective else {}  # after the share, which is of the dense count
    for at, module in enumerate(modules):
        if module and module.name in uncalled and not amounts[label][at]:
            for name in (*work, "Share"):
                columns[name][at] = _UNCALLED if name == label else ""
    if sent:
        columns["Comm"] = list(map(format_bytes, sent))
    if memory:
        columns["Output shape"] = [shapes_cell(module.output_shapes) if module else "" for module in modules]
        columns["Output"] = [format_bytes(m.output_bytes) if m and m.output_shapes else "" for m in modules]
    if saved:
        columns["Saved"] = list(map(format_bytes, saved))
    return rows, columns


def _split_columns(counts: Counts, view: View, work: dict[str, Measure]) -> tuple[list[Row], dict[str, list[str]]]:
    label = LABELS[view.convention]
    # Beside the chosen count, since norms and activations have no MACs and would go unseen.
    other = "macs" if view.convention == "flops" else "flops"
    measures = {label: work[label], LABELS[other]: (other, None), **work, **_communication(counts)}
    rows = split_rows(counts, view.by, list(measures.values()))
    amounts = dict(zip(measures, zip(*(row.amounts for row in rows))))
    return rows, {
        view.by.capitalize(): ["  " * row.depth + row.label for row in rows],
        **{name: list(map(count_cell, amounts[name])) for name in work if name != "Effective"},
        "Share": [share_cell(amount, amounts[label][0]) for amount in amounts[label]],
        **({"Effective": list(map(count_cell, amounts["Effective"]))} if "Effective" in work else {}),
        LABELS[other]: list(map(count_cell, amounts[LABELS[other]])),
        **({"Comm": list(map(format_bytes, amounts["Comm"]))} if "Comm" in amounts else {}),
    }


def _communication(counts: Counts) -> dict[str, Measure]:
    return {"Comm": ("comm_bytes", None)} if counts.total("comm_bytes") else {}


def _legend(rows: Sequence[Row], columns: dict[str, list[str]], label: str, phases: Sequence[str]) -> list[str]:
    legend = []
    if phases:
        legend.append(f"{label} = {' + '.join(phases)}.")
    if "Effective" in columns:
        legend.append("Effective: MACs with attention charged only for the pairs that its mask allows.")
    if "Active" in columns:
        legend.append("Active: parameters that the call reads, with routed experts by the share that one token uses.")
    if any(row.repeat > 1 for row in rows):
        legend.append("xN: N blocks with identical figures. The row and those under it are totals of N.")
        legend += ["Output shapes and sizes are for one call of one block."] if "Output" in columns else []
    if any(row.label == OWN and row.module is None for row in rows):
        legend.append(f"{OWN}: the part of a module that is in none of its children.")
    if _UNCALLED in columns[label]:
        legend.append(f"{_UNCALLED}: never entered; any use of its weights counts where it was made.")
    return legend


def describe_ties(counts: Counts) -> str:
    """Why a module that has weights may show few or none. Empty if no weights are tied."""
    named = [
        f"{tie.module} shares {count_cell(tie.params)} parameters with {tie.counted_in or 'the root module'}."
        for tie in counts._ties[:_TIES_NAMED]
    ]
    more = [f"{rest:,} more are tied."] if (rest := len(counts._ties) - len(named)) else []
    return " ".join(["Tied weights count once, in the first module that holds them.", *named, *more]) if named else ""


def count_cell(amount: int) -> str:
    """A count with all its decimals, so that the points line up down a column."""
    return format_count(amount, trim=False, units="KMGTPE")


def share_cell(part: float, whole: float) -> str:
    """A percentage that reads 0% or 100% only when it is."""
    if not whole:
        return ""
    if part in (0, whole):
        return "100%" if part else "0%"
    text = f"{100 * part / whole:.1f}%"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text)


def shapes_cell(shapes: Sequence[tuple[int, ...]], *, whole: bool = False) -> str:
    """The first shape and the number of others; or with ``whole`` all of them, a run of equal ones written once."""
    names = ["x".join(map(str, shape)) or "scalar" for shape in shapes]
    if whole:
        runs = ((name, len(list(run))) for name, run in groupby(names))
        return ", ".join(name if n == 1 else f"{n} of {name}" for name, n in runs)
    return f"{names[0]} +{len(names) - 1}" if len(names) > 1 else "".join(names)


def as_text(table: Table, width: int | None) -> str:
    body = table.body
    sheets = [body]
    if width is not None and "Output" in body.header and natural_width(body) > width:
        sheets = [_part(body, sizes=False), _part(body, sizes=True)]
    blocks = [
        text_paragraph(table.title, width=width),
        text_sheet(table.headline),
        *(text_sheet(sheet, width=width) for sheet in sheets),
        "\n".join(text_paragraph(remark, width=width) for remark in table.remarks),
    ]
    return "\n\n".join(filter(None, blocks))


def _part(sheet: Sheet, *, sizes: bool) -> Sheet:
    """The columns of sizes, or those of work, less the rows of own parts that have nothing in them."""
    kept = [at for at, name in enumerate(sheet.header) if not at or (name in _SIZE_COLUMNS) == sizes]
    header, align, *rows = ([row[at] for at in kept] for row in (sheet.header, sheet.align, *sheet.rows))
    rows = [row for row in rows if row[0].lstrip() != OWN or not _NOTHING.issuperset(row[1:])]
    return Sheet(header, rows, "".join(align), () if sizes else sheet.spare)


def as_markdown(table: Table) -> str:
    blocks = [
        f"**{markdown_text(table.title)}**",
        "\n".join(f"- {name}: **{short}** ({exact})" for name, short, exact in table.headline.rows),
        markdown_sheet(table.body),
        *map(markdown_text, table.remarks),
    ]
    return "\n\n".join(blocks) + "\n"
