"""The result of an estimate, and the GPU that one is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.files import document, estimate_json, gpu_json
from analyzer.files.atomic import write_atomically
from analyzer.files.saved import read_result
from analyzer.predict.catalog import find_gpu
from analyzer.predict.gpu import Gpu
from analyzer.predict.records import Prediction
from analyzer.render.estimate_csv import estimate_csv, module_rows
from analyzer.render.estimate_page import estimate_page
from analyzer.render.estimate_table import estimate_latex, estimate_markdown, estimate_text
from analyzer.render.estimate_view import PLAIN, EstimateView
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.notebook import framed
from analyzer.render.table import limit
from analyzer.render.table_text import TableText
from analyzer.render.time_rows import AUTO
from analyzer.report import Report

# Each takes a prediction, and optionally an EstimateView.
FORMATS: dict[str, Callable[..., str]] = {
    ".json": lambda prediction, view=PLAIN: document.dumps(estimate_json.encode(prediction, view)),
    ".txt": lambda prediction, view=PLAIN: estimate_text(prediction, None, view) + "\n",
    ".csv": estimate_csv,
    ".md": estimate_markdown,
    ".tex": estimate_latex,
    ".html": estimate_page,
}


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate(Prediction):
    """Whether a run is predicted to fit on a GPU, and how fast. It is immutable plain data, and prints as its table.

    >>> import torch
    >>> from analyzer import estimate
    >>> found = estimate(torch.nn.Linear(1024, 1024, bias=False), torch.ones(1024), gpu="t4")
    >>> found.fits, found.memory.params
    (True, 4194304)

    ``fits`` is the verdict, and ``memory`` the figures behind it: ``memory.peak`` predicts
    ``torch.cuda.max_memory_allocated()``, and ``memory.reserved`` what nvidia-smi shows. ``ms`` is the predicted time,
    which ``by_module`` and its like divide. ``report`` has the exact counts of one micro-batch. ``remedies`` are the
    changes that were tried on a run that does not fit.
    """

    report: Report

    def table(self, *, max_depth: int | str | None = AUTO, width: int | None = 100) -> str:
        """The verdict, the time, what holds the memory, any remedies, where the time goes, and all notes, as text.

        Args:
            max_depth: levels of modules in the table of time, or None for all. ``"auto"`` keeps that table short.
            width: the number of terminal columns to fit, or None for any. No name or number is cut.
        """
        return TableText(estimate_text(self, limit("width", width, 1), EstimateView(max_depth)))

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each module, the root first: its counts and its predicted time.

        The root's row has all the CSV's figures of the run, such as ``predicted_peak``.

        >>> import torch
        >>> from analyzer import estimate
        >>> found = estimate(torch.nn.Sequential(torch.nn.Linear(7, 5)), torch.ones(3, 7), gpu="t4")
        >>> frame = found.to_pandas()
        >>> frame["module"].tolist(), frame["macs"].tolist(), int(frame["predicted_peak"][0]) == found.memory.peak
        (['', '0'], [105, 105], True)
        """
        return data_frame(*module_rows(self))

    def save(self, path: str | os.PathLike[str], *, max_depth: int | str | None = AUTO) -> None:
        """Write a .json, .txt, .csv, .md, .tex or .html file, by the extension. If that fails, an old file stays whole.

        ``max_depth`` is that of ``table``, for .txt, .md and .tex.
        """
        save_estimate(self, path, EstimateView(max_depth))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Estimate:
        """The estimate that ``save`` wrote as JSON. A damaged, oversized or newer file raises an AnalysisError.

        >>> Estimate.load("absent.json")
        Traceback (most recent call last):
        analyzer.errors.AnalysisError: cannot read 'absent.json': No such file or directory
        """
        values = _values(read_result(path, estimate_json.decode, "an estimate", FORMATS))
        values["report"] = Report(**_values(values["report"]))
        return cls(**values)

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return framed(estimate_page(self), self.table(width=None))


def save_estimate(prediction: Prediction, path: str | os.PathLike[str], view: EstimateView) -> None:
    write_atomically(path, FORMATS[format_among(path, FORMATS)](prediction, view))


def _values(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def as_gpu(value: Gpu | str | os.PathLike[str]) -> Gpu:
    """The GPU that a user means: a Gpu, the name of a built-in one, or the path of a GPU's file.

    >>> as_gpu("NVIDIA H100 80GB HBM3").capability
    (9, 0)
    """
    if isinstance(value, Gpu):
        return value
    if not isinstance(value, (str, os.PathLike)):
        raise AnalysisError(f'gpu must be a name such as "h100", the path of a .json file, or a Gpu; got {value!r}')
    if isinstance(value, str) and not value.lower().endswith(".json"):
        try:
            return find_gpu(value)
        except AnalysisError:
            location = os.path.expanduser(value)
            if not os.path.exists(location) or os.path.isdir(location):
                raise
    return document.read(value, gpu_json.decode)
