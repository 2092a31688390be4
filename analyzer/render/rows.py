"""A report's numbers as rows of integers: the module tree cut to a depth and folded, or the split by operator."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from analyzer.analysis.counts import Counts

OWN, TOTAL = "(own)", "(total)"
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)

Measure = tuple[str, str | None]  # a metric, and a phase or None for all
Amounts = tuple[int, ...]


class Row(NamedTuple):
    """One line of a table. Its amounts are the sums of those in the rows that are nested directly under it."""

    label: str
    depth: int
    amounts: Amounts  # one for each measure asked for
    module: int | None = None  # the first of the modules that it stands for; None for own work and for operators
    repeat: int = 1  # the length of the run of identical blocks that was folded into it


def short_name(counts: Counts, module: int) -> str:
    """A module's name less its parent's."""
    row = counts.modules[module]
    return row.name.removeprefix(counts.modules[row.parent].name + ".") if row.parent > 0 else row.name


def wrappers(counts: Counts) -> set[int]:
    """The containers that are their parent's only child. They divide nothing, so they use up no level of a depth."""
    sizes = Counter(row.parent for row in counts.modules)
    return {at for at, row in enumerate(counts.modules) if at and sizes[row.parent] == 1 and sizes[at]}


def module_rows(
    counts: Counts, measures: Sequence[Measure], *, max_depth: int | None = None, fold: bool = True
) -> list[Row]:
    """The tree from the root down. A module whose children are shown has its own part, if any, in a row after them."""
    totals = module_totals(counts, measures)
    return tree_rows(counts, totals, alike_in=totals if fold else None, max_depth=max_depth)


def module_totals(counts: Counts, measures: Sequence[Measure]) -> list[Amounts]:
    """Each module's amounts, its children's included."""
    return list(zip(*(counts.by_module(metric, phase=phase).values() for metric, phase in measures)))


def tree_rows(
    counts: Counts, totals: Sequence[Amounts], *, alike_in: Sequence[Amounts] | None, max_depth: int | None
) -> list[Row]:
    """The rows of any ``totals``. Blocks fold if they agree in ``alike_in``, and their row has the sum of theirs."""
    keys = [short_name(counts, module) for module in range(len(totals))]
    children: list[list[int]] = [[] for _ in totals]
    for module, row in enumerate(counts.modules[1:], 1):
        children[row.parent].append(module)
    likeness = range(len(totals)) if alike_in is None else _likeness(counts, children, keys, alike_in)

    # Blocks that fold have the same structure, so a module's copies lie at fixed offsets from it.
    def summed(modules: Sequence[int], offsets: Sequence[int]) -> Amounts:
        return tuple(map(sum, zip(*(totals[module + offset] for module in modules for offset in offsets))))

    def widened(offsets: Sequence[int], run: Sequence[int]) -> list[int]:
        return [offset + member - run[0] for offset in offsets for member in run]

    rows, free = [], wrappers(counts)
    pending = [(Row(TOTAL, 0, totals[0], 0), [0], 0)]  # with the offsets of the copies that the row sums, and its level
    while pending:
        line, offsets, level = pending.pop()
        if line.module is None or not children[line.module] or level == max_depth:
            rows.append(line)
            continue
        module, depth = line.module, line.depth + 1
        rest = tuple(total - inside for total, inside in zip(line.amounts, summed(children[module], offsets)))
        runs = list(_runs(children[module], keys, likeness))
        if module and line.repeat == 1 and len(runs) == 1 and len(runs[0]) > 1 and not any(rest):
            # A list that is nothing but one run shares its row.
            run = runs[0]
            merged = line._replace(label=f"{line.label}.{_span(run, keys)}", module=run[0], repeat=len(run))
            pending.append((merged, widened(offsets, run), level))
            continue
        rows.append(line)
        if any(rest):
            pending.append((Row(OWN, depth, rest), offsets, level + 1))
        for run in reversed(runs):
            label = _span(run, keys)
            if keys[run[0]].isdigit() and module and not keys[module].isdigit():
                label = f"{keys[module]}.{label}"
            child = Row(label, depth, summed(run, offsets), run[0], len(run))
            pending.append((child, widened(offsets, run), level + (run[0] not in free)))
    return rows


def _likeness(
    counts: Counts, children: Sequence[Sequence[int]], keys: Sequence[str], totals: Sequence[Amounts]
) -> list[int]:
    """A number for each module, equal for those with the same structure and the same amounts all the way down."""
    unknown: list[set[tuple]] = [set() for _ in children]
    for item in counts.unknown:
        unknown[item.module].add(item[1:])
    seen: dict[tuple, int] = {}
    numbers = [0] * len(children)
    for module in range(len(children) - 1, -1, -1):
        row = counts.modules[module]
        itself = (row.kind, row.calls, row.output_shapes, row.output_bytes, frozenset(unknown[module]))
        inside = tuple((keys[child], numbers[child]) for child in children[module])
        numbers[module] = seen.setdefault((itself, totals[module], inside), len(seen))
    return numbers


def _runs(siblings: Sequence[int], keys: Sequence[str], likeness: Sequence[int]) -> Iterator[Sequence[int]]:
    """Siblings in groups: identical ones whose names count upward by one, and the others each alone."""
    start = 0
    for stop in range(1, len(siblings) + 1):
        if stop < len(siblings):
            last, this = siblings[stop - 1], siblings[stop]
            if likeness[last] == likeness[this] and _follows(keys[last], keys[this]):
                continue
        run, start = siblings[start:stop], stop
        if len(run) == 2 and not keys[run[0]].isdigit():  # norm1 and norm2 are two roles, not a stack
            yield from (run[:1], run[1:])
        else:
            yield run


def _follows(first: str, second: str) -> bool:
    a, b = _NUMBERED.fullmatch(first), _NUMBERED.fullmatch(second)
    return bool(a and b and a[1] == b[1] and int(a[2]) + 1 == int(b[2]))


def _span(run: Sequence[int], keys: Sequence[str]) -> str:
    last = _NUMBERED.fullmatch(keys[run[-1]]) if len(run) > 1 else None
    return f"{keys[run[0]]}-{last[2]}" if last else keys[run[0]]


def split_rows(counts: Counts, by: str, measures: Sequence[Measure]) -> list[Row]:
    """The total, then each operator or category that has an amount, largest first in the order of the measures."""
    split = counts.by_operator if by == "operator" else counts.by_category
    parts = [split(metric, phase=phase) for metric, phase in measures]
    rows = [Row(name, 1, tuple(part.get(name, 0) for part in parts)) for name in sorted(set().union(*parts))]
    rows.sort(key=lambda row: row.amounts, reverse=True)
    return [Row(TOTAL, 0, tuple(sum(part.values()) for part in parts)), *rows]
