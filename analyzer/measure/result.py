"""The result of ``profile``. A saved one is loaded and shown without torch."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import Layer, Timings
from analyzer.files import document, profile_json
from analyzer.files.atomic import write_atomically
from analyzer.render.formats import format_among
from analyzer.render.page import page
from analyzer.render.plot import IMAGES, as_image
from analyzer.render.profile_plot import profile_figure
from analyzer.render.profile_table import profile_table
from analyzer.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

FORMATS = (".json", ".html", *IMAGES)
_SUMMED = ("latency", "flops", "tops", "arithmetric_intensity", "params", "read_counts", "write_counts")


class Profile(dict[str, Any]):
    """Each module's time beside its counts. It prints as its table, and is a dict with the keys of torchtops.

    >>> import torch
    >>> from analyzer import profile
    >>> result = profile(torch.nn.Linear(7, 5), torch.ones(3, 7), peak_flops=1e11, bandwidth=1e10)
    >>> result.report.macs, result["total_flops"], result.layers()[0].bound
    (105, 105, 'memory')

    ``report`` has the counts of the whole model. ``timings`` has ``plain_ms``, ``total_ms``, ``roof`` and ``notes``.
    """

    report: Report
    timings: Timings

    def __init__(self, counts: Counts, timings: Timings, modules: Sequence[nn.Module] | None = None) -> None:
        super().__init__(_as_torchtops(counts, timings, modules))
        self.report = Report(**{name: getattr(counts, name) for name in Counts.__dataclass_fields__})
        self.timings = timings
        self._modules = modules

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
        """The latency, the roof and the modules as plain text: a tree, or with ``sort`` a ranking by own figures.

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
        return profile_table(self.report, self.timings, sort=sort, top=top, max_depth=max_depth, width=width)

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .json, .html, .png, .svg or .pdf file, by the extension. If that fails, an old file stays whole.

        >>> import tempfile, torch
        >>> from analyzer import profile
        >>> result = profile(torch.nn.Linear(7, 5), torch.ones(3, 7))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/linear.json")
        ...     Profile.load(f"{folder}/linear.json").timings == result.timings
        True
        """
        extension = format_among(path, FORMATS)
        if extension in IMAGES:
            self.plot(path)
        elif extension == ".html":
            write_atomically(path, page(self.report, self.timings))
        else:
            write_atomically(path, document.dumps(profile_json.encode(self.report, self.timings)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        """The profile that ``save`` wrote as JSON. It has no model, so ``module_list`` holds None for each module.

        >>> Profile.load("absent.json")
        Traceback (most recent call last):
        analyzer.errors.AnalysisError: cannot read 'absent.json': No such file or directory
        """
        return cls(*document.read(path, profile_json.decode))

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.table())}</pre>"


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
