"""A report's counts as the data that the page's scripts draw."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from analyzer.analysis.counts import OPERATOR_METRICS, Counts, Memory, figures_that_differ
from analyzer.analysis.rollup import roll_up
from analyzer.render.summary import FIGURES, LABELS, parts_of, phases_of
from analyzer.render.table import shapes_cell
from analyzer.render.text import printable
from handles.records import CATEGORIES

_EXACT_DOUBLE = 2**53
_LABELS = {
    **LABELS,
    **FIGURES,
    "activations": "Activations",
    "bytes": "Bytes moved",
    "comm_bytes": "Comm bytes",
    "params": "Params",
    "trainable_params": "Trainable",
    "saved_bytes": "Saved",
}


def script_data(counts: Counts, convention: str) -> dict[str, Any]:
    """The data of a report's page. A profile and an estimate add their times to it."""
    modules, entries, uncalled = counts.modules, counts.entries, counts.uncalled_modules
    parents = [row.parent for row in modules]
    operators = {name: at for at, name in enumerate(dict.fromkeys(entry.operator for entry in entries))}
    flops = [[0] * len(modules) for _ in CATEGORIES]
    for entry in entries:
        flops[CATEGORIES.index(entry.category)][entry.module] += entry.flops
    work, tied_to = _work_metrics(counts, convention), _tied_to(counts)
    return {
        "start": convention,
        "convention": convention,
        "categories": CATEGORIES,
        "operators": list(map(printable, operators)),
        "metrics": _metrics(counts, work, tied_to),
        "modules": {
            "name": [printable(row.name) for row in modules],
            "parent": parents,
            "kind": [printable(row.kind) for row in modules],
            "uncalled": [int(row.name in uncalled) for row in modules],
            "tiedTo": tied_to,
            "shape": [shapes_cell(row.output_shapes) for row in modules],
            "outputBytes": _exact(row.output_bytes for row in modules),
            "category": _main_categories(roll_up(parents, enumerate(own)) for own in flops),
            "ownCategory": _main_categories(flops),
        },
        "entries": {
            "module": [entry.module for entry in entries],
            "operator": [operators[entry.operator] for entry in entries],
            "category": [CATEGORIES.index(entry.category) for entry in entries],
            **{metric: _exact(getattr(entry, metric) for entry in entries) for metric in work},
        },
        "unknown": [[item.module, printable(item.operator), item.calls] for item in counts.unknown],
        "timeline": timeline_data(counts.memory, predicted=False),
    }


def timeline_data(memory: Memory, *, predicted: bool) -> dict[str, Any]:
    moments = [[*_exact([moment.bytes]), moment.module, moment.phase] for moment in memory.timeline]
    return {"moments": moments, "predicted": predicted}


def _work_metrics(counts: Counts, convention: str) -> list[str]:
    shown = [metric for metric in OPERATOR_METRICS if metric not in LABELS or metric in ("macs", "flops", convention)]
    shown += ["comm_bytes"] if counts.total("comm_bytes") else []
    return [shown[0], "effective_macs", *shown[1:]] if "effective_macs" in figures_that_differ(counts) else shown


def _tied_to(counts: Counts) -> dict[int, list[str]]:
    """For each module with tied weights, the modules that they are counted in."""
    index = {row.name: at for at, row in enumerate(counts.modules)}
    owners: dict[int, list[str]] = {}
    for tie in counts._ties:
        owners.setdefault(index[tie.module], []).append(printable(tie.counted_in or counts.modules[0].kind))
    return owners


def _metrics(counts: Counts, work: Sequence[str], tied: Collection[int]) -> list[dict[str, Any]]:
    sizes = ["params", *(key for key in figures_that_differ(counts) if key not in work)]
    sizes += ["trainable_params"] if counts.trainable_params != counts.params else []
    sizes += ["saved_bytes"] if phases_of(counts) else []
    metrics, parts = {key: _counted(counts, key) for key in (*work, *sizes)}, parts_of(counts)
    for key in work:
        metrics[key]["phases"] = [_counted(counts, key, phase) for phase in parts]
    words = _tied_words(counts, metrics["params"], tied)
    return [metric | words if key.endswith("params") else metric for key, metric in metrics.items()]


def _tied_words(counts: Counts, params: dict[str, Any], tied: Collection[int]) -> dict[str, dict[int, str]]:
    """A word for each module that shows no parameters only because those within it are counted elsewhere."""
    within = roll_up([row.parent for row in counts.modules], ((module, 1) for module in tied))
    return {
        "words": {module: "tied" for module, ties in enumerate(within) if ties and not params["totals"][module]},
        "ownWords": {module: "tied" for module in tied if not params["own"][module]},
    }


def _counted(counts: Counts, key: str, phase: str | None = None) -> dict[str, Any]:
    totals = list(counts.by_module(key, phase=phase).values())
    own = totals.copy()
    for row, total in zip(counts.modules[1:], totals[1:]):
        own[row.parent] -= total
    label, unit = _LABELS[key], "bytes" if key.endswith("bytes") else "count"
    if phase:
        label = f"{phase.capitalize()} {label if key in LABELS else label[0].lower() + label[1:]}"
    return metric_data(phase or key, label, unit, _exact(totals), _exact(own))


def metric_data(key: str, label: str, unit: str, totals: Sequence[Any], own: Sequence[Any]) -> dict[str, Any]:
    """Each module's amount, with its children's and without.

    A caller may add ``phases``, the metrics that this one splits into; ``whole``, what shares are of if not the root's
    amount; and ``words`` and ``ownWords``, which by module take the place of a zero that would mislead.
    """
    return {"key": key, "label": label, "unit": unit, "totals": totals, "own": own}


def _main_categories(by_category: Iterable[Sequence[int]]) -> list[int]:
    """For each module, the category with the most FLOPs in it; "other" where there are none."""
    return [flops.index(max(flops)) if any(flops) else CATEGORIES.index("other") for flops in zip(*by_category)]


def _exact(amounts: Iterable[int]) -> list[int | str]:
    """JavaScript's numbers would round the largest integers, so those travel as strings."""
    return [amount if amount < _EXACT_DOUBLE else str(amount) for amount in amounts]
