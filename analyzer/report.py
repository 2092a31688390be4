"""The result of an analysis."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

from analyzer.analysis.counts import Counts
from analyzer.files import document, report_json
from analyzer.files.atomic import write_atomically
from analyzer.files.saved import read_result
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.latex import as_latex
from analyzer.render.notebook import framed
from analyzer.render.page import page
from analyzer.render.spreadsheet import as_csv, csv_columns
from analyzer.render.table import View, as_markdown, as_text, limit, tabulate
from analyzer.render.table_text import TableText

FORMATS: dict[str, Callable[[Counts, View], str]] = {
    ".json": lambda counts, view: document.dumps(report_json.encode(counts)),
    ".txt": lambda counts, view: as_text(tabulate(counts, view), None) + "\n",
    ".csv": as_csv,
    ".md": lambda counts, view: as_markdown(tabulate(counts, view)),
    ".tex": lambda counts, view: as_latex(tabulate(counts, view)),
    ".html": lambda counts, view: page(counts, convention=view.convention),
}


@dataclass(frozen=True, repr=False)
class Report(Counts):
    """What a model costs, and where. It is immutable plain data, and prints as its table.

    >>> import torch
    >>> from analyzer import analyze
    >>> report = analyze(torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 2)), torch.ones(3, 7))
    >>> report.by_module()
    {'': 135, '0': 105, '1': 30}
    """

    def table(
        self,
        *,
        max_depth: int | None = 3,
        by: str = "module",
        convention: str = "macs",
        memory: bool | None = None,
        width: int | None = 100,
    ) -> str:
        """The headline, the rows with their shares, and all notes, as plain text.

        >>> import torch
        >>> from analyzer import analyze
        >>> print(analyze(torch.nn.Linear(7, 5), torch.ones(3, 7)).table(by="category"))
        Linear, forward pass on float32[3, 7]; train mode, cpu
        <BLANKLINE>
        MACs    105  105
        FLOPs   225  225
        Params   40   40
        <BLANKLINE>
        Category  MACs  Share  FLOPs
        ----------------------------
        (total)    105   100%    225
          matmul   105   100%    225

        Args:
            max_depth: levels of rows below the total, or None for all. What is deeper counts in its ancestor's row. A
                container that is an only child, as in a wrapper, uses up no level.
            by: ``"module"``, ``"operator"`` or ``"category"``.
            convention: the count in the rows and shares: ``"macs"``, ``"flops"``, ``"fvcore"`` or ``"thop"``.
            memory: whether to show the memory columns and summary. By default a training step has them.
            width: the number of terminal columns to fit, or None for any. No name or number is cut.
        """
        return TableText(as_text(tabulate(self, View(max_depth, by, convention, memory)), limit("width", width, 1)))

    def to_pandas(
        self, *, max_depth: int | None = None, by: str = "module", convention: str = "macs", memory: bool | None = None
    ) -> Any:
        """A DataFrame with the CSV's columns and a row for each module, the root first. The options are ``table``'s.

        >>> import torch
        >>> from analyzer import analyze
        >>> frame = analyze(torch.nn.Sequential(torch.nn.Linear(7, 5)), torch.ones(3, 7)).to_pandas()
        >>> frame["module"].tolist(), frame["macs"].tolist(), frame["own_macs"].tolist()
        (['', '0'], [105, 105], [0, 105])
        """
        columns = csv_columns(self, View(max_depth, by, convention, memory))
        return data_frame(list(columns), zip(*columns.values()))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        max_depth: int | Literal["auto"] | None = "auto",
        by: str = "module",
        convention: str = "macs",
        memory: bool | None = None,
    ) -> None:
        """Write a .json, .txt, .csv, .md, .tex or .html file, by the extension. If that fails, an old file stays whole.

        The options are those of ``table``. JSON and the page hold everything, whatever the options. By default CSV
        lists every module, and text, Markdown and LaTeX go three levels deep.

        >>> import tempfile, torch
        >>> from analyzer import analyze
        >>> report = analyze(torch.nn.Linear(7, 5), torch.ones(3, 7))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report.save(f"{folder}/linear.json")
        ...     Report.load(f"{folder}/linear.json") == report
        True
        """
        extension = format_among(path, FORMATS)
        if max_depth == "auto":
            max_depth = None if extension == ".csv" else View.max_depth
        write_atomically(path, FORMATS[extension](self, View(max_depth, by, convention, memory)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """The report that ``save`` wrote as JSON. A damaged, oversized or newer file raises an AnalysisError.

        >>> Report.load("absent.json")
        Traceback (most recent call last):
        analyzer.errors.AnalysisError: cannot read 'absent.json': No such file or directory
        """
        counts = read_result(path, report_json.decode, "a report", FORMATS)
        return cls(*_values(counts), **_keywords(counts))

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return framed(page(self), self.table(width=None))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), _values(self), _keywords(self)  # without the cached sums


def _values(counts: Counts) -> tuple[Any, ...]:
    return tuple(getattr(counts, field.name) for field in fields(counts) if not field.kw_only)


def _keywords(counts: Counts) -> dict[str, Any]:
    names = (field.name for field in fields(counts) if field.kw_only and field.name != "_note_kinds")
    return {name: getattr(counts, name) for name in names}
