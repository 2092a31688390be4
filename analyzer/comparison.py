"""``compare``: what changed between two reports."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from analyzer.analysis.changes import COMPARED, Change, changes_between
from analyzer.analysis.counts import PLAIN
from analyzer.analysis.quantities import measured
from analyzer.errors import AnalysisError, unknown_name
from analyzer.files.atomic import write_atomically
from analyzer.render.changes import Difference, as_latex, as_markdown, as_records, as_text, difference
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.spreadsheet import csv_text
from analyzer.render.table import View, limit
from analyzer.render.table_text import TableText, preformatted
from analyzer.report import Report

FORMATS = (".txt", ".md", ".csv", ".tex")
_RANKED = (*COMPARED, *PLAIN, "comm_bytes")


@dataclass(frozen=True, repr=False)
class Comparison:
    """The difference from report ``a`` to report ``b``. It prints as its table."""

    a: Report
    b: Report
    names: tuple[str, str] = ("", "")

    def delta(self, metric: str = "macs", *, module: str = "") -> int:
        """``b``'s count less ``a``'s, for any metric, ``"peak_memory"`` or ``"cache"``. A missing module is zero."""
        has = [any(row.name == module for row in report.modules) for report in (self.a, self.b)]
        before, after = (
            measured(report, metric, module) if found or not any(has) else 0
            for report, found in zip((self.a, self.b), has)
        )
        return after - before

    def changes(self, metric: str = "macs", *, max_depth: int | None = None) -> list[Change]:
        """The modules in which any count differs, or that only one report has; the largest in ``metric`` first."""
        if metric not in _RANKED:
            raise unknown_name("metric to compare", metric, _RANKED)
        return changes_between(self.a, self.b, first=metric, max_depth=limit("max_depth", max_depth, 0))

    def table(
        self, *, convention: str = "macs", max_depth: int | None = None, top: int | None = 20, width: int | None = 100
    ) -> str:
        """The totals and the ``top`` largest changes, as plain text. The rest are summed in one row."""
        return TableText(as_text(self._shown(convention, max_depth, top), limit("width", width, 1)))

    def markdown(self, *, convention: str = "macs", max_depth: int | None = None, top: int | None = 20) -> str:
        """The same as Markdown."""
        return as_markdown(self._shown(convention, max_depth, top))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        convention: str = "macs",
        max_depth: int | None = None,
        top: int | None = 20,
    ) -> None:
        """Write a .txt, .md, .csv or .tex file. CSV has every change in every metric, whatever ``top`` is."""
        extension, shown = format_among(path, FORMATS), self._shown(convention, max_depth, top)
        if extension == ".csv":
            text = csv_text(*self._records(convention, max_depth))
        elif extension == ".txt":
            text = as_text(shown, None) + "\n"
        else:
            text = as_markdown(shown) if extension == ".md" else as_latex(shown)
        write_atomically(path, text)

    def to_pandas(self, *, convention: str = "macs", max_depth: int | None = None) -> Any:
        """A DataFrame with the rows of the CSV file: the totals, and then the changes, largest first."""
        return data_frame(*self._records(convention, max_depth))

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return preformatted(self.table(width=None))

    def _records(self, convention: str, max_depth: int | None) -> tuple[list[str], list[list[Any]]]:
        changes = self.changes(View(convention=convention).convention, max_depth=max_depth)
        return as_records(self.a, self.b, self.names, changes)

    def _shown(self, convention: str, max_depth: int | None, top: int | None) -> Difference:
        convention = View(convention=convention).convention
        changes = self.changes(convention, max_depth=max_depth)
        return difference(self.a, self.b, self.names, changes, convention, limit("top", top, 0))


def compare(
    a: Report | str | os.PathLike[str], b: Report | str | os.PathLike[str], *, names: tuple[str, str] | None = None
) -> Comparison:
    """The totals, and the modules that changed, appeared or went, from ``a`` to ``b``: reports, or saved ones' paths.

    >>> import torch
    >>> from torch.nn import Linear, Sequential
    >>> from analyzer import analyze
    >>> x = torch.ones(3, 7)
    >>> result = compare(analyze(Sequential(Linear(7, 5)), x), analyze(Sequential(Linear(7, 6), Linear(6, 2)), x))
    >>> result.delta("macs"), [(change.module, change.status, change.delta()) for change in result.changes()]
    (57, [('1', 'added', 36), ('0', 'changed', 21)])

    ``names`` are what the table calls the two; by default, their paths.
    """
    if names is not None and (isinstance(names, str) or len(names) != 2):
        raise AnalysisError(f"names must be two, such as ('before', 'after'), not {names!r}")
    first, second = names or [side if isinstance(side, (str, os.PathLike)) else "" for side in (a, b)]
    return Comparison(as_report(a), as_report(b), (str(first), str(second)))


def as_report(value: object) -> Report:
    if isinstance(value, (str, os.PathLike)):
        return Report.load(value)
    if not isinstance(value, Report):
        raise AnalysisError(
            f"expected a Report, from analyze(), or the path of a saved one; got a {type(value).__name__}"
        )
    return value
