"""The report as one HTML file that needs nothing else. All sums are made here; the scripts only draw."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from analyzer.analysis.counts import OPERATOR_METRICS, Counts, Memory, figures_that_differ
from analyzer.analysis.rollup import roll_up
from analyzer.analysis.timings import Timings
from analyzer.render.profile_table import figure, profile_caveats, rate, setting
from analyzer.render.summary import (
    FIGURES,
    LABELS,
    caveats,
    headline,
    left_out_sentence,
    memory_parts,
    parts_of,
    phases_of,
    title,
)
from analyzer.render.table import count_cell, shapes_cell
from analyzer.render.text import printable
from analyzer.render.units import format_bytes
from handles.records import CATEGORIES

_SCRIPTS = ("core.js", "icicle.js", "charts.js", "predicted.js", "table.js", "start.js")
_EXACT_DOUBLE = 2**53


def page(counts: Counts, timings: Timings | None = None, *, convention: str = "macs") -> str:
    """The page of a report, or with ``timings`` of a profile. It opens on time, or else on ``convention``."""
    return fill_template(
        "page.html",
        counts,
        data=script_data(counts, timings, convention),
        tiles=_tiles(counts, timings, convention),
        caveats=_timing_caveats(counts, timings) if timings else caveats(counts),
        memory=counts.memory,
        memory_parts=[(name, format_bytes(size), size) for name, size in memory_parts(counts)],
        left_out=left_out_sentence(counts),
        timings=timings,
        setting=setting(timings) if timings else "",
        roof=_describe_roof(timings) if timings else "",
    )


def fill_template(template: str, counts: Counts, **values: Any) -> str:
    """page.html, or a template that extends it, with the style, the scripts and the heading that all pages have."""
    import jinja2  # here, because most uses of a Report never make a page

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    kind = counts.modules[0].kind
    return environment.get_template(template).render(
        kind=kind,
        subtitle=title(counts).removeprefix(f"{kind}, "),
        incomplete=bool(counts.unknown),
        tracer=counts.tracer_used,
        style=_asset("page.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
        **values,
    )


def _asset(name: str) -> str:
    return (resources.files("analyzer.render.assets") / name).read_text(encoding="utf-8")


def count_tiles(counts: Counts, convention: str) -> list[tuple[str, str, str]]:
    return [(name, count_cell(amount), f"{amount:,}") for name, amount in headline(counts, convention)]


def _tiles(counts: Counts, timings: Timings | None, convention: str) -> list[tuple[str, str, str]]:
    tiles = count_tiles(counts, convention)
    tiles.append(("Peak memory", format_bytes(counts.memory.peak), f"{counts.memory.peak:,} bytes"))
    if cache := counts.memory.cache:
        tiles.append(("Cache", format_bytes(cache), f"{cache:,} bytes"))
    if timings:
        spread = f"interquartile range {figure(timings.plain_spread_ms)} ms"
        tiles.insert(0, ("Latency", f"{figure(timings.plain_ms)} ms", spread))
    return tiles


def _timing_caveats(counts: Counts, timings: Timings) -> list[str]:
    notes = profile_caveats(counts, timings)
    return notes if timings.kept is None else [*notes, "Times are those of the modules that a filter kept."]


def _describe_roof(timings: Timings) -> str:
    roof = timings.roof
    compute, memory = ("measured" if name in roof.measured else "given" for name in ("peak_flops", "bandwidth"))
    return f"{rate(roof.peak_flops, 'FLOP/s')} in {roof.dtype} ({compute}), {rate(roof.bandwidth, 'B/s')} ({memory})"


def script_data(counts: Counts, timings: Timings | None, convention: str) -> dict[str, Any]:
    """What the page's scripts draw."""
    modules, entries, uncalled = counts.modules, counts.entries, counts.uncalled_modules
    parents = [row.parent for row in modules]
    operators = {name: at for at, name in enumerate(dict.fromkeys(entry.operator for entry in entries))}
    flops = [[0] * len(modules) for _ in CATEGORIES]
    for entry in entries:
        flops[CATEGORIES.index(entry.category)][entry.module] += entry.flops
    work, metrics = _work_metrics(counts, convention), _metrics(counts, parents, convention)
    if timings:
        own = [0.0] * len(modules)
        for layer in timings.layers(counts, own=True):
            own[layer.module] = layer.ms
        metrics.insert(0, metric_data("time", "Time", "ms", roll_up(parents, enumerate(own)), own))
    return {
        "start": "time" if timings else convention,
        "categories": CATEGORIES,
        "operators": list(map(printable, operators)),
        "metrics": metrics,
        "modules": {
            "name": [printable(row.name) for row in modules],
            "parent": parents,
            "kind": [printable(row.kind) for row in modules],
            "uncalled": [int(row.name in uncalled) for row in modules],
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
        "profile": _profile(counts, timings) if timings else None,
    }


def timeline_data(memory: Memory, *, predicted: bool) -> dict[str, Any]:
    moments = [[*_exact([moment.bytes]), moment.module, moment.phase] for moment in memory.timeline]
    return {"moments": moments, "predicted": predicted}


def _work_metrics(counts: Counts, convention: str) -> list[str]:
    shown = [metric for metric in OPERATOR_METRICS if metric not in LABELS or metric in ("macs", "flops", convention)]
    shown += ["comm_bytes"] if counts.total("comm_bytes") else []
    return [shown[0], "effective_macs", *shown[1:]] if "effective_macs" in figures_that_differ(counts) else shown


def _metrics(counts: Counts, parents: Sequence[int], convention: str) -> list[dict[str, Any]]:
    labels = {**LABELS, **FIGURES, "activations": "Activations", "bytes": "Bytes moved", "comm_bytes": "Comm bytes"}
    work = _work_metrics(counts, convention)
    wanted: list[tuple[str, str, str | None]] = [(labels[key], key, None) for key in work]
    wanted += [(phase.capitalize(), convention, phase) for phase in parts_of(counts)]
    wanted.append(("Params", "params", None))
    wanted += [(labels[key], key, None) for key in figures_that_differ(counts) if key not in work]
    wanted += [("Trainable", "trainable_params", None)] if counts.trainable_params != counts.params else []
    wanted += [("Saved", "saved_bytes", None)] if phases_of(counts) else []
    metrics = []
    for label, key, phase in wanted:
        totals = list(counts.by_module(key, phase=phase).values())
        own = totals.copy()
        for module in range(1, len(totals)):
            own[parents[module]] -= totals[module]
        unit = "bytes" if key.endswith("bytes") else "count"
        metrics.append(metric_data(phase or key, label, unit, _exact(totals), _exact(own)) | {"phase": bool(phase)})
    return metrics


def metric_data(key: str, label: str, unit: str, totals: Sequence[Any], own: Sequence[Any]) -> dict[str, Any]:
    return {"key": key, "label": label, "unit": unit, "totals": totals, "own": own}


def _main_categories(by_category: Iterable[Sequence[int]]) -> list[int]:
    """For each module, the category with the most FLOPs in it; "other" where there are none."""
    return [flops.index(max(flops)) if any(flops) else CATEGORIES.index("other") for flops in zip(*by_category)]


def _profile(counts: Counts, timings: Timings) -> dict[str, Any]:
    return {
        "peak": timings.roof.peak_flops,
        "bandwidth": timings.roof.bandwidth,
        "layers": [
            {
                "module": layer.module,
                "ms": layer.ms,
                "spread": layer.spread_ms,
                "rate": layer.flops_per_second,
                "intensity": layer.intensity,
                "bound": layer.bound,
                "roofShare": layer.roof_share,
            }
            for layer in timings.layers(counts, own=True)
        ],
    }


def _exact(amounts: Iterable[int]) -> list[int | str]:
    """JavaScript's numbers would round the largest integers, so those travel as strings."""
    return [amount if amount < _EXACT_DOUBLE else str(amount) for amount in amounts]
