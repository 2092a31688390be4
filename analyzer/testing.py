"""Assertions that hold a model to a budget or to a baseline, for any test runner."""

from __future__ import annotations

import os
from fractions import Fraction
from pathlib import Path

from analyzer.analysis.changes import changes_between, compared
from analyzer.analysis.quantities import measured, parse_quantity, parse_tolerance
from analyzer.comparison import as_report
from analyzer.errors import AnalysisError
from analyzer.render.budget import drift, overrun
from analyzer.render.formats import format_among
from analyzer.render.summary import caveats
from analyzer.render.text import printable
from analyzer.report import Report

__all__ = ["assert_budget", "assert_unchanged"]

_UPDATE = "FLOP_ANALYZER_UPDATE"
_HOW_TO_UPDATE = f"run once with {_UPDATE}=1 or update=True (flop-analyzer check: --update), and commit the file"

Limit = int | float | str | None


def assert_budget(
    report: Report,
    *,
    macs: Limit = None,
    flops: Limit = None,
    fvcore: Limit = None,
    thop: Limit = None,
    activations: Limit = None,
    params: Limit = None,
    trainable_params: Limit = None,
    peak_memory: Limit = None,
    module: str = "",
    effective_macs: Limit = None,
    active_params: Limit = None,
    cache: Limit = None,
    comm_bytes: Limit = None,
) -> None:
    """Raise an AssertionError, naming the largest modules, if a figure is over its limit or an operator is unknown.

    >>> import torch
    >>> from analyzer import analyze
    >>> report = analyze(torch.nn.Linear(70, 50), torch.ones(3, 70))
    >>> assert_budget(report, macs="10.5K", params=3550, peak_memory="1MiB")

    A limit is a number, or text such as ``"4.2G"`` or ``"2GiB"``. With ``module``, the limits are for that module.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    given = {
        "macs": macs,
        "flops": flops,
        "fvcore": fvcore,
        "thop": thop,
        "activations": activations,
        "params": params,
        "trainable_params": trainable_params,
        "peak_memory": peak_memory,
        "effective_macs": effective_macs,
        "active_params": active_params,
        "cache": cache,
        "comm_bytes": comm_bytes,
    }
    limits = {metric: parse_quantity(value, metric) for metric, value in given.items() if value is not None}
    if not limits:
        raise AnalysisError('assert_budget was given no limit; pass one such as macs="4.2G"')
    report = as_report(report)
    over = [metric for metric, limit in limits.items() if measured(report, metric, module) > limit]
    if failures := [*_unknown(report), *(overrun(report, metric, limits[metric], module) for metric in over)]:
        raise AssertionError("\n".join(failures))


def assert_unchanged(
    report: Report,
    baseline: Report | str | os.PathLike[str],
    tolerance: float | str | Fraction = 0.0,
    *,
    update: bool | None = None,
) -> None:
    """Raise an AssertionError, which names the modules that moved, if any count of any module is not the baseline's.

    >>> import tempfile, torch
    >>> from analyzer import analyze
    >>> report = analyze(torch.nn.Linear(7, 5), torch.ones(3, 7))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     assert_unchanged(report, f"{folder}/baseline.json", update=True)
    ...     assert_unchanged(report, f"{folder}/baseline.json")

    An unknown operator fails it too, and so does a baseline that does not exist.

    Args:
        baseline: a report, or the path of a saved one.
        tolerance: how far each count of each module may move, up or down, as a fraction of the baseline's.
        update: write the baseline in place of comparing. By default, whether FLOP_ANALYZER_UPDATE is set to 1.
    """
    __tracebackhide__ = True
    report, allowed = as_report(report), parse_tolerance(tolerance)
    if failures := _unknown(report):
        raise AssertionError(failures[0])
    name, advice = "the baseline", ""
    if isinstance(baseline, (str, os.PathLike)):
        format_among(baseline, [".json"])
        path = Path(baseline).expanduser()
        if update or (update is None and os.environ.get(_UPDATE, "").lower() in ("1", "true", "yes")):
            path.parent.mkdir(parents=True, exist_ok=True)
            report.save(path)
            return
        name, advice = f"the baseline {os.fspath(baseline)!r}", f"\nIf this is intended, {_HOW_TO_UPDATE}."
        if not path.exists():
            raise AssertionError(f"There is no file for {name}. To make it, {_HOW_TO_UPDATE}.")
    elif update:
        raise AnalysisError("update=True needs the path of the baseline")
    old = as_report(baseline)
    moved = set()
    for metric in compared(old, report):
        before, after = old.by_module(metric), report.by_module(metric)
        moved |= {m for m in before | after if abs(after.get(m, 0) - before.get(m, 0)) > allowed * before.get(m, 0)}
    if moved:
        changes = [change for change in changes_between(old, report) if change.module in moved]
        by = f" by more than {float(allowed * 100):g}%" if allowed else ""
        raise AssertionError(f"Counts differ from {name}{by}:\n{drift(old, report, changes)}{advice}")


def _unknown(report: Report) -> list[str]:
    return [f"{printable(caveats(report)[0])} Give each a handle to count it."] if report.unknown else []
