"""What a budget or a baseline says when it fails: how far off, and which modules are responsible."""

from __future__ import annotations

from collections.abc import Sequence

from analyzer.analysis.changes import Change, compared, parts
from analyzer.analysis.counts import Counts
from analyzer.analysis.quantities import IN_BYTES, measured
from analyzer.render.changes import NAMES, amount_cell, fold, fold_changes, percent_cell
from analyzer.render.summary import memory_sentences, subject, title
from analyzer.render.table import count_cell, share_cell
from analyzer.render.text import printable
from analyzer.render.units import format_bytes

_HEAVIEST, _MOVED = 5, 15


def standing(counts: Counts, metric: str, limit: int, module: str) -> str:
    amount = measured(counts, metric, module)
    verdict = "over" if amount > limit else "within"
    where = f" of {printable(module)}" if module else ""
    figure, budget = (f"{amount_cell(metric, n)} ({n:,})" for n in (amount, limit))
    return f"{NAMES[metric]}{where} {figure} is {verdict} the budget of {budget}"


def overrun(counts: Counts, metric: str, limit: int, module: str) -> str:
    amount = measured(counts, metric, module)
    lines = [f"{standing(counts, metric, limit, module)} by {amount_cell(metric, amount - limit)}."]
    if metric == "cache":
        lines += memory_sentences(counts)
    elif metric == "peak_memory":
        lines += memory_sentences(counts)
        lines += _heaviest("Most parameters", _own(counts, "params", ""), counts.params)
        if counts.memory.saved:
            lines += _heaviest("Most saved for backward", _own(counts, "saved_bytes", ""), None)
        else:
            parents = {row.parent for row in counts.modules}
            outputs = {row.name: row.output_bytes for at, row in enumerate(counts.modules) if at not in parents}
            lines += _heaviest("Largest outputs", outputs, None)
    else:
        whole = None if metric in IN_BYTES else amount
        totals, own = counts.by_module(metric), _own(counts, metric, module)
        children = {
            row.name: totals[row.name] for row in counts.modules[1:] if counts.modules[row.parent].name == module
        }
        if any(own[name] != total for name, total in children.items()):
            lines += _heaviest("Largest parts", children, whole)
        lines += _heaviest("Largest modules, less their children", own, whole)
    return "\n  ".join(map(printable, lines))


def _own(counts: Counts, metric: str, module: str) -> dict[str, int]:
    inside = {module}
    for row in counts.modules[1:]:
        if counts.modules[row.parent].name in inside:
            inside.add(row.name)
    return {name: amounts[metric] for name, amounts in parts(counts, [metric]).items() if name in inside}


def _heaviest(heading: str, amounts: dict[str, int], whole: int | None) -> list[str]:
    """Counts with their shares of ``whole``; without one, bytes."""
    runs = [(run.label, amounts[run.first] * run.length) for run in fold(amounts.items()) if amounts[run.first]]
    runs.sort(key=lambda run: -run[1])
    lines = [
        f"  {label}: " + (format_bytes(n) if whole is None else f"{count_cell(n)} ({share_cell(n, whole)})")
        for label, n in runs[:_HEAVIEST]
    ]
    return [f"{heading}:", *lines] if lines else []


def drift(baseline: Counts, counts: Counts, changes: Sequence[Change]) -> str:
    """The totals, and each module that moved with its exact counts."""
    differs = subject(baseline) != subject(counts) or baseline.mode not in ("", counts.mode)
    lines = [f"The baseline is {title(baseline)}; this is {title(counts)}."] if differs else []
    metrics = compared(baseline, counts)
    before, after = ({metric: side.total(metric) for metric in metrics} for side in (baseline, counts))
    lines.append(f"Totals: {_moves(before, after) or 'the same'}")
    rows = fold_changes(changes, "macs")
    lines += [f"{row.module} {row.status}: {_moves(row.before, row.after)}" for row in rows[:_MOVED]]
    lines += [f"and {len(rows) - _MOVED} more"] if len(rows) > _MOVED else []
    return "\n".join(f"  {printable(line)}" for line in lines)


def _moves(before: dict[str, int], after: dict[str, int]) -> str:
    """Metrics that moved alike share one mention."""
    alike: dict[tuple[int, int], list[str]] = {}
    for metric in before:
        if before[metric] != after[metric]:
            alike.setdefault((before[metric], after[metric]), []).append(metric)
    return "; ".join(
        f"{', '.join(metrics)} {old:,} -> {new:,}" + (f" ({percent_cell(old, new)})" if old else "")
        for (old, new), metrics in alike.items()
    )
