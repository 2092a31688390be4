"""``side_by_side``: several models in one table."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePath
from typing import Any

from analyzer.errors import AnalysisError, unknown_name
from analyzer.estimates import Estimate
from analyzer.files import document, estimate_json, profile_json
from analyzer.files.atomic import write_atomically
from analyzer.measure.result import Profile
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.several.choices import Choices
from analyzer.render.several.formats import as_html, as_latex, as_markdown, as_text
from analyzer.render.several.records import as_records
from analyzer.render.several.rows import Row
from analyzer.render.spreadsheet import csv_text
from analyzer.render.table import limit
from analyzer.render.table_text import TableText
from analyzer.report import Report

Result = Report | Estimate | Profile | Exception | str | os.PathLike[str]
FORMATS: dict[str, Callable[[Sequence[Row], Choices], str]] = {
    ".txt": lambda rows, choices: as_text(rows, choices, None) + "\n",
    ".md": as_markdown,
    ".csv": lambda rows, choices: csv_text(*as_records(rows, choices)),
    ".tex": as_latex,
}


@dataclass(frozen=True, repr=False)
class SideBySide:
    """A row for each model. It prints as its table. Each method takes any option of ``side_by_side`` anew."""

    _rows: tuple[Row, ...]
    _choices: Choices

    def table(self, *, width: int | None = 100, **options: Any) -> str:
        """The rows, the caption and the notes as plain text, for ``width`` terminal columns. No figure is cut."""
        return TableText(as_text(self._rows, self._with(options), limit("width", width, 1)))

    def markdown(self, **options: Any) -> str:
        """The same as Markdown."""
        return as_markdown(self._rows, self._with(options))

    def latex(self, **options: Any) -> str:
        """The same as a LaTeX ``table`` with its caption and label. It needs the booktabs package."""
        return as_latex(self._rows, self._with(options))

    def to_pandas(self, **options: Any) -> Any:
        """A DataFrame with the columns of the CSV file: exact counts, bytes and milliseconds."""
        return data_frame(*as_records(self._rows, self._with(options)))

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write a .txt, .md, .csv or .tex file, by the extension. If that fails, an old file stays whole."""
        write, choices = FORMATS[format_among(path, FORMATS)], self._with(options)
        stem = re.sub("[^A-Za-z0-9_]+", "-", Path(path).stem).strip("-")
        label = choices.label or (f"tab:{stem}" if stem else None)  # so that two files of one paper differ in it
        write_atomically(path, write(self._rows, replace(choices, label=label)))

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return as_html(self._rows, self._choices)

    def _with(self, options: dict[str, Any]) -> Choices:
        known = [field.name for field in fields(Choices)]
        for name in options.keys() - known:
            raise unknown_name("option", name, known)
        return replace(self._choices, **options)


def side_by_side(
    results: Mapping[Any, Result] | Iterable[Result],
    *,
    convention: str | None = None,
    unit: str | None = None,
    memory: bool = False,
    best: bool = True,
    caption: str | None = None,
    label: str | None = None,
    decimals: int | None = None,
) -> SideBySide:
    """One table of several models, with a row for each in the order given.

    >>> import torch
    >>> from analyzer import analyze
    >>> reports = {f"width {n}": analyze(torch.nn.Linear(70, n), torch.ones(3, 70)) for n in (20, 50)}
    >>> print(side_by_side(reports).table().partition("\\n\\n")[0])
    Model     Input  Params (K)  MACs (K)
    -------------------------------------
    width 20  3x70        1.42*     4.20*
    width 50  3x70        3.55     10.50

    Args:
        results: a dict from each row's name to its Report, Estimate or Profile, or to the path of a saved one; or a
            list of such. An Estimate adds its predicted time, and a Profile its measured latency. An exception in the
            place of a result gives a row that says why the model failed.
        convention: the count to show: ``"macs"`` (the default), ``"flops"``, ``"fvcore"`` or ``"thop"``.
        unit: of that count: ``"K"``, ``"M"``, ``"G"``, ``"T"``, ``"P"`` or ``"E"``, or ``"1"`` for exact counts.
            ``"GFLOPs"`` and its like also give the heading, and the convention if none is named.
        memory: add the peak memory.
        best: mark the lowest figure in each column.
        caption: plain text to open the caption with. The caption goes on to state the convention.
        label: for LaTeX. The default is ``tab:`` and the name of the file.
        decimals: of the counts and the memory. The default suits the figures.
    """
    choices = Choices(convention, unit, memory, best, caption, label, decimals)
    if isinstance(results, (Profile, str)) or not isinstance(results, Iterable):  # a Profile is a dict too
        kind = type(results).__name__
        raise AnalysisError(f'side_by_side takes a dict such as {{"ResNet-50": report}}, or a list; got a {kind}')
    if isinstance(results, Mapping):
        rows = [row_of(result, str(name)) for name, result in results.items()]
    else:
        rows = _told_apart([_listed_row(item) for item in results])
    if not rows:
        raise AnalysisError("side_by_side was given no results")
    return SideBySide(tuple(rows), choices)


def _listed_row(item: object) -> Row:
    """An item of a list is a result, or a pair such as ``zip(names, reports)`` gives."""
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        return row_of(item[1], item[0])
    return row_of(item)


def _told_apart(rows: Sequence[Row]) -> list[Row]:
    """Rows of one name, such as Sequential, get their places in the list."""
    names = [row.name for row in rows]
    return [
        row._replace(name=f"{row.name} ({n})") if names.count(row.name) > 1 else row for n, row in enumerate(rows, 1)
    ]


def row_of(result: object, name: str | None = None) -> Row:
    """Without a ``name``, the row is called after its file, or else after its model."""
    if isinstance(result, (str, os.PathLike)):
        return row_of(load_result(result), PurePath(result).stem if name is None else name)
    if isinstance(result, Exception):
        cause = str(result) if isinstance(result, AnalysisError) else f"{type(result).__name__}: {result}"
        return Row("unnamed" if name is None else name, failure=f"Failed: {' '.join(cause.split())}")
    if not isinstance(result, (Report, Estimate, Profile)):
        raise AnalysisError(
            "expected a Report from analyze(), an Estimate, a Profile, or the path of a saved one; "
            f"got a {type(result).__name__}{'' if name is None else f' for {name!r}'}"
        )
    report = result if isinstance(result, Report) else result.report
    return Row(
        (report.model_name or report.modules[0].kind) if name is None else name,
        report,
        result if isinstance(result, Estimate) else None,
        result.timings if isinstance(result, Profile) else None,
    )


def load_result(path: str | os.PathLike[str]) -> Report | Estimate | Profile:
    """Whichever of the three was saved there."""
    if not os.fspath(path).lower().endswith(".json") and not os.path.exists(path):
        raise AnalysisError(f"{os.fspath(path)!r} is no saved .json result; pass what analyze() returns for the model")
    found = document.read(path, lambda data: data.get("format") if isinstance(data, dict) else None)
    if found == estimate_json.FORMAT:
        return Estimate.load(path)
    return Profile.load(path) if found == profile_json.FORMAT else Report.load(path)
