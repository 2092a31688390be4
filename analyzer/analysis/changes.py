"""Which modules account for the difference between two reports."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from analyzer.analysis.counts import Counts, figures_that_differ, knows

COMPARED = ("macs", "flops", "fvcore", "thop", "activations", "params", "trainable_params")


class Change(NamedTuple):
    """One module's part in a difference. The parts do not overlap, so they add up to the difference of the totals."""

    module: str
    status: str  # "changed", "added" or "removed"
    before: dict[str, int]  # by metric
    after: dict[str, int]

    def delta(self, metric: str = "macs") -> int:
        return self.after[metric] - self.before[metric]


def compared(*reports: Counts) -> tuple[str, ...]:
    """The metrics to compare these reports in. A figure that one of them was saved without is left out."""
    return (*COMPARED, *figures_that_differ(*reports))


def communication_if_any(*reports: Counts) -> list[str]:
    """The name of that metric, if all these reports know it and one has a collective."""
    is_known = all(knows(counts, "comm_bytes") for counts in reports)
    return ["comm_bytes"] if is_known and any(counts.total("comm_bytes") for counts in reports) else []


def changes_between(a: Counts, b: Counts, *, first: str = "macs", max_depth: int | None = None) -> list[Change]:
    """Largest first, by the metric ``first`` and then by the others. A subtree that came or went is one change."""
    names_a, names_b = ({row.name for row in counts.modules} for counts in (a, b))
    metrics = list(dict.fromkeys((*compared(a, b), *communication_if_any(a, b), first)))
    before, after = parts(a, metrics, names_b, max_depth), parts(b, metrics, names_a, max_depth)
    nothing = dict.fromkeys(metrics, 0)
    changes = []
    for name in before | after:
        if before.get(name) != after.get(name):
            status = "added" if name not in before else "removed" if name not in after else "changed"
            changes.append(Change(name, status, before.get(name, dict(nothing)), after.get(name, dict(nothing))))
    changes.sort(key=lambda change: [-abs(change.delta(metric)) for metric in (first, *metrics)])
    return changes


def parts(
    counts: Counts, metrics: Sequence[str], shared: Collection[str] | None = None, max_depth: int | None = None
) -> dict[str, dict[str, int]]:
    """Each module's counts, less those of its children that are listed too.

    A module is not listed if it is below ``max_depth``, or if neither it nor its parent is among the ``shared``.
    """
    totals = {metric: counts.by_module(metric) for metric in metrics}
    listed: dict[str, dict[str, int]] = {}
    depths = {-1: -1}
    for index, row in enumerate(counts.modules):
        depth = depths[index] = depths[row.parent] + 1
        parent = counts.modules[row.parent].name
        hidden = shared is not None and row.name not in shared and parent not in shared
        if index and (hidden or parent not in listed or (max_depth is not None and depth > max_depth)):
            continue
        listed[row.name] = {metric: totals[metric][row.name] for metric in metrics}
        for metric in metrics if index else ():
            listed[parent][metric] -= totals[metric][row.name]
    return listed
