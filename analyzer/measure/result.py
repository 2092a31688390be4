"""The result of ``profile``. A saved one is loaded and shown without torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import Layer, Timings
from analyzer.files import document, profile_json
from analyzer.files.atomic import write_atomically
from analyzer.files.saved import read_result
from analyzer.lookalikes import THOP
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.notebook import framed
from analyzer.render.page import page
from analyzer.render.plot import IMAGES, as_image
from analyzer.render.profile_csv import COLUMNS, profile_csv, profile_rows
from analyzer.render.profile_plot import profile_figure
from analyzer.render.profile_table import ProfileView, profile_latex, profile_markdown, profile_text
from analyzer.render.table import limit
from analyzer.render.table_text import TableText
from analyzer.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

_WRITERS: dict[str, Callable[[Counts, Timings, ProfileView], str]] = {
    ".json": lambda counts, timings, view: document.dumps(profile_json.encode(counts, timings)),
    ".txt": lambda counts, timings, view: profile_text(counts, timings, view) + "\n",
    ".csv": profile_csv,
    ".md": profile_markdown,
    ".tex": profile_latex,
    ".html": lambda counts, timings, view: page(counts, timings),
}
FORMATS = (*_WRITERS, *IMAGES)
_SUMMED = ("latency", "flops", "tops", "arithmetric_intensity", "params", "read_counts", "write_counts")


class Profile(dict[str, Any]):
    """Each module's time beside its counts. It prints as its table, and is a dict with the keys of torchtops.

    >>> import torch
    >>> from analyzer import profile
    >>> result = profile(torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.ReLU()), torch.ones(3, 7))
    >>> result.macs, result.params, result.ms > 0
    (105, 40, True)

    ``ms``, ``macs``, ``flops``, ``params`` and ``total`` are the whole model's, or after ``filter_modules`` those of
    the modules that were kept. The keys ``"total_flops"``, ``"total_latency"`` and their like are not: as in
    torchtops, they sum only the modules that have no children and an ``fvcore`` count.

    ``report`` has all counts of the whole model. ``timings`` has ``plain_ms``, ``total_ms``, ``roof`` and ``notes``.
    """

    report: Report
    timings: Timings

    def __init__(self, counts: Counts, timings: Timings, modules: Sequence[nn.Module] | None = None) -> None:
        super().__init__(_as_torchtops(counts, timings, modules))
        self.report = Report(**{name: getattr(counts, name) for name in Counts.__dataclass_fields__})
        self.timings = timings
        self._modules = modules

    @property
    def ms(self) -> float:
        """The measured latency of one plain forward pass; after a filter, the time in the modules that it kept."""
        return self.timings.plain_ms if self.timings.kept is None else self.timings.overall(self.report).ms

    @property
    def macs(self) -> int:
        """Multiply-accumulates of matrix products, convolutions, attention and recurrent gates."""
        return self.total("macs")

    @property
    def flops(self) -> int:
        """Twice ``macs``, plus all other floating-point arithmetic."""
        return self.total("flops")

    @property
    def params(self) -> int:
        """Parameter elements. A tied weight counts once, in the first module that has it."""
        return self.total("params")

    def total(self, metric: str = "macs") -> int:
        """Any count that ``Report.total`` gives, for the whole model or for the modules that a filter kept.

        >>> import torch
        >>> from analyzer import profile
        >>> result = profile(torch.nn.TransformerEncoderLayer(8, 2, 16).eval(), torch.ones(3, 1, 8))
        >>> result.total("fvcore") > result["total_flops"]  # the attention has a child, so torchtops leaves it out
        True
        """
        return self.timings.total(self.report, metric)

    def layers(self, *, own: bool = False) -> list[Layer]:
        """A record for each module that ran, parents first: with its children's time and work, or its ``own`` alone.

        >>> import torch
        >>> from analyzer import profile
        >>> result = profile(torch.nn.Sequential(torch.nn.Linear(7, 5)), torch.ones(3, 7))
        >>> [(layer.name, layer.macs) for layer in result.layers(own=True)]
        [('', 0), ('0', 105)]
        """
        return self.timings.layers(self.report, own=own)

    def table(
        self,
        *,
        sort: str | bool | None = None,
        top: int | None = None,
        max_depth: int | None = None,
        width: int | None = None,
    ) -> str:
        """The totals, the roof and the modules as plain text: a tree, or with ``sort`` a ranking by own figures.

        >>> import torch
        >>> from analyzer import profile
        >>> print(profile(torch.nn.Linear(7, 5), torch.ones(3, 7)).table(sort="time").splitlines()[0])
        Linear, forward pass on float32[3, 7]; train mode, cpu

        Args:
            sort: ``"time"`` (or True), ``"flops"`` or ``"bytes"``, most first; ``"tops"`` or ``"roof"``, least first.
            top: the number of rows of a ranking. By itself it ranks by time.
            max_depth: the levels of a tree.
            width: the number of terminal columns to fit. No name or number is cut.
        """
        view = ProfileView(sort, top, max_depth)
        return TableText(profile_text(self.report, self.timings, view, limit("width", width, 1)))

    def to_pandas(self, *, sort: str | bool | None = None, top: int | None = None, max_depth: int | None = None) -> Any:
        """A DataFrame with the CSV's columns and a row for each module that ran. The options are those of ``table``.

        >>> import torch
        >>> from analyzer import profile
        >>> frame = profile(torch.nn.Sequential(torch.nn.Linear(7, 5)), torch.ones(3, 7)).to_pandas()
        >>> frame["module"].tolist(), frame["macs"].tolist(), frame["own_macs"].tolist()
        (['', '0'], [105, 105], [0, 105])
        """
        return data_frame(COLUMNS, profile_rows(self.report, self.timings, ProfileView(sort, top, max_depth)))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """The roofline and the time per layer as a matplotlib figure, also written to a .png, .svg or .pdf ``path``.

        >>> import torch
        >>> from analyzer import profile
        >>> len(profile(torch.nn.Linear(7, 5), torch.ones(3, 7)).plot().axes)
        2
        """
        extension = None if path is None else format_among(path, IMAGES)
        drawn = profile_figure(self.report, self.timings)
        if path is not None and extension is not None:
            write_atomically(path, as_image(drawn, extension))
        return drawn

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        sort: str | bool | None = None,
        top: int | None = None,
        max_depth: int | None = None,
    ) -> None:
        """Write a .json, .txt, .csv, .md, .tex, .html, .png, .svg or .pdf file. If that fails, an old file stays whole.

        The options are those of ``table``. JSON, the page and the plots hold everything, whatever the options.

        >>> import tempfile, torch
        >>> from analyzer import profile
        >>> result = profile(torch.nn.Linear(7, 5), torch.ones(3, 7))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/linear.json")
        ...     Profile.load(f"{folder}/linear.json").timings == result.timings
        True
        """
        extension, view = format_among(path, FORMATS), ProfileView(sort, top, max_depth)
        if extension in IMAGES:
            self.plot(path)
        else:
            write_atomically(path, _WRITERS[extension](self.report, self.timings, view))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        """The profile that ``save`` wrote as JSON. It has no model, so ``module_list`` holds None for each module.

        >>> Profile.load("absent.json")
        Traceback (most recent call last):
        analyzer.errors.AnalysisError: cannot read 'absent.json': No such file or directory
        """
        return cls(*read_result(path, profile_json.decode, "a profile", FORMATS))

    def __missing__(self, key: Any) -> NoReturn:
        """Scripts for thop take its count as ``profile(model, inputs)[0]``."""
        if type(key) is int:
            raise KeyError(THOP.explain("profile", f"returns a dict, which has no item {key}"))
        raise KeyError(key)

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return framed(page(self.report, self.timings), self.table())


def _as_torchtops(counts: Counts, timings: Timings, modules: Sequence[nn.Module] | None) -> dict[str, Any]:
    owners = {row.parent for row in counts.modules}
    leaves = [layer for layer in timings.layers(counts, own=True) if layer.fvcore and layer.module not in owners]
    leaves.sort(key=lambda layer: timings.modules[layer.module].order)
    times = [timings.modules[layer.module] for layer in leaves]
    elements = [time.read + time.written + time.params for time in times]
    lists: dict[str, list] = {
        "latency_list": [layer.ms for layer in leaves],
        "flops_list": [layer.fvcore for layer in leaves],
        "tops_list": [layer.tops or 0.0 for layer in leaves],
        "arithmetric_intensity_list": [layer.fvcore / max(n, 1) for layer, n in zip(leaves, elements)],
        "params_list": [time.params for time in times],
        "read_counts_list": [time.read for time in times],
        "write_counts_list": [time.written for time in times],
        "layer_name_list": [layer.name for layer in leaves],
        "module_list": [modules[layer.module] if modules else None for layer in leaves],
        "input_shape_list": [_as_lists(time.input_shapes) for time in times],
    }
    return lists | {f"total_{name}": sum(lists[f"{name}_list"]) for name in _SUMMED}


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, tuple) else value
