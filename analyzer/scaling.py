"""``scale``: how a cost grows with the sizes of a model or its input."""

from __future__ import annotations

import itertools
import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

from analyzer.analysis.polynomial import Point, find_polynomial, step_of
from analyzer.analysis.quantities import measured
from analyzer.errors import AnalysisError, AnalysisWarning
from analyzer.files.atomic import write_atomically
from analyzer.progress import progress_stage
from analyzer.render import growth, plot
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.plot import IMAGES
from analyzer.render.table import View, limit
from analyzer.render.table_text import TableText, preformatted
from analyzer.report import Report

FORMATS = (".csv", ".md", ".txt", *IMAGES)
_MOST_POINTS = 10_000


class Scaling:
    """``reports[i]`` is the analysis at ``points[i]``; the last size varies fastest. It prints as its table."""

    points: tuple[dict[str, Any], ...]
    reports: tuple[Report, ...]

    def __init__(self, run: Callable[..., Report], sizes: dict[str, list[Any]]) -> None:
        self._run, self._sizes = run, sizes
        self.points = tuple(dict(zip(sizes, values)) for values in itertools.product(*sizes.values()))
        reports = []
        for number, point in enumerate(self.points, 1):
            with progress_stage("point", number, len(self.points)):
                reports.append(self._call(point))
        self.reports = tuple(reports)
        self._known: dict[Point, Report | None] = {}

    def values(self, metric: str = "macs", *, module: str = "") -> list[int]:
        """The count at each point, for any metric or ``"peak_memory"``."""
        return [measured(report, metric, module) for report in self.reports]

    def formula(self, metric: str = "macs", *, module: str = "") -> Any:
        """The exact polynomial in the sizes, as a sympy expression; None if there is none, or none can be confirmed.

        It is confirmed on points that were not used to find it, for which ``run`` is called a few more times. It
        warns if it holds only for multiples of a step, as with a stride. A size with one value is not a variable.
        """
        import sympy

        self.values(metric, module=module)  # a wrong name is an error, not a point that cannot be run
        axes = [[_exact(name, size) for size in sizes] for name, sizes in self._varied.items()]
        self._known.update(zip(itertools.product(*axes), self.reports))

        def count(point: Point) -> int | None:
            report = self._further(point)
            present = report is not None and any(row.name == module for row in report.modules)
            return measured(report, metric, module) if report and present else None

        found = find_polynomial(count, axes) if axes else None
        if found is None:
            return None
        for at, (name, axis) in enumerate(zip(self._varied, axes)):
            step = step_of(axis)
            beside = tuple(min(sizes) + (index == at) for index, sizes in enumerate(axes))
            if step > 1 and count(beside) not in (None, found.at(beside)):
                message = f"The formula holds where {name} is a multiple of {_decimal(step)}, but not for every {name}."
                warnings.warn(message, AnalysisWarning, stacklevel=2)
        return sympy.expand(found.at([sympy.Symbol(name) for name in self._varied]))

    def table(self, *, convention: str = "macs", width: int | None = 100) -> str:
        """One row for each point, as plain text."""
        view = View(convention=convention)
        return TableText(growth.as_text(self.points, self.reports, view, limit("width", width, 1)))

    def to_pandas(self) -> Any:
        """A DataFrame with the CSV's columns, and a row for each point."""
        return data_frame(*growth.point_rows(self.points, self.reports))

    def plot(self, path: str | os.PathLike[str] | None = None, *, metric: str = "macs", module: str = "") -> Any:
        """A matplotlib figure of the count against the size that has most values, also written to ``path`` if given."""
        extension = None if path is None else format_among(path, IMAGES)
        figure = growth.as_figure(self._sizes, self.points, self.reports, metric, module)
        if path is not None and extension:
            write_atomically(path, plot.as_image(figure, extension))
        return figure

    def save(self, path: str | os.PathLike[str], *, convention: str = "macs") -> None:
        """Write the points as .csv, .md or .txt, or the plot as .png, .svg or .pdf."""
        extension, view = format_among(path, FORMATS), View(convention=convention)
        if extension in IMAGES:
            self.plot(path, metric=view.convention)
        elif extension == ".txt":
            write_atomically(path, self.table(convention=convention, width=None) + "\n")
        elif extension == ".md":
            write_atomically(path, growth.as_markdown(self.points, self.reports, view))
        else:
            write_atomically(path, growth.as_csv(self.points, self.reports))

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return preformatted(self.table(width=None))

    @property
    def _varied(self) -> dict[str, list[Any]]:
        return {name: sizes for name, sizes in self._sizes.items() if len(sizes) > 1}

    def _call(self, point: dict[str, Any]) -> Report:
        try:
            report = self._run(**point)
        except AnalysisError as error:
            raise AnalysisError(f"at {growth.point_label(point)}: {error}") from error
        if not isinstance(report, Report):
            raise AnalysisError(f"run must return a Report, from analyze(), not a {type(report).__name__}")
        return report

    def _further(self, point: Point) -> Report | None:
        """The report at a point that may be off the grid, or None if the model does not take those sizes."""
        if point not in self._known:
            given = dict(self.points[0])
            for (name, sizes), size in zip(self._varied.items(), point):
                whole = all(isinstance(known, numbers.Integral) for known in sizes)
                given[name] = int(size) if whole else float(size)
            try:
                with warnings.catch_warnings(), progress_stage(f"checking a formula at {growth.point_label(given)}"):
                    warnings.simplefilter("ignore", AnalysisWarning)
                    self._known[point] = self._call(given)
            except Exception:
                self._known[point] = None
        return self._known[point]


def scale(run: Callable[..., Report], sizes: Mapping[str, Iterable[Any]]) -> Scaling:
    """Call ``run(**point)`` at each point of the grid of ``sizes``, for a table, a plot and an exact formula.

    >>> import torch
    >>> from analyzer import analyze
    >>> layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    >>> scale(lambda seq: analyze(layer, torch.ones(1, seq, 8)), {"seq": [4, 8, 16, 32]}).formula()
    16*seq**2 + 512*seq
    """
    if not callable(run):
        raise AnalysisError(f"run must be a function from sizes to a Report, not a {type(run).__name__}")
    if not isinstance(sizes, Mapping) or not sizes or not all(isinstance(name, str) for name in sizes):
        raise AnalysisError('sizes must map each argument of run to its values, such as {"seq": [128, 256, 512]}')
    grid = {name: _distinct(name, values) for name, values in sizes.items()}
    if math.prod(map(len, grid.values())) > _MOST_POINTS:
        raise AnalysisError(f"the grid has more than {_MOST_POINTS:,} points; give fewer values")
    return Scaling(run, grid)


def _distinct(name: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    listed = isinstance(values, Iterable) and not isinstance(values, (str, bytes))
    given = list(itertools.islice(values, _MOST_POINTS + 1)) if listed else []
    if not given:
        raise AnalysisError(f"sizes[{name!r}] must be a list of one value or more, not {values!r}")
    return [value for at, value in enumerate(given) if given.index(value) == at]


def _decimal(size: Fraction) -> float:
    return int(size) if size.denominator == 1 else float(size)


def _exact(name: str, size: Any) -> Fraction:
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not math.isfinite(size):
        raise AnalysisError(f"a formula needs sizes that are numbers, but {name} is {size!r}")
    return Fraction(str(size))
