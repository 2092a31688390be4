"""A predicted time as tables: by phase, by operator and by module, each row with what bounds it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import roll_up
from analyzer.predict.records import LOOP_PHASES
from analyzer.predict.times import BOUNDS, Time, TimeEntry
from analyzer.render.rows import OWN, TOTAL, Amounts, Measure, Row, module_totals, tree_rows
from analyzer.render.sheet import Sheet
from analyzer.render.table import share_cell

AUTO = "auto"  # for a depth: as deep as gives a short table
OPTIMIZER = "(optimizer)"
_TICKS_PER_MS = 10**9  # times are summed as integers, so that no rounding error passes for a module's own time
_TOP_OPERATORS, _MOST_MODULE_ROWS, _DEEPEST_AUTO = 8, 16, 4
_LEAST_BOUND_SHARE = 0.05
# Blocks fold by their counts. Their times may differ, as when the first needs no gradient for its input.
_ALIKE_IN: list[Measure] = [("flops", "forward"), ("flops", "recompute"), ("params", None), ("trainable_params", None)]


def ticks(entry: TimeEntry) -> Amounts:
    """Its time under each of BOUNDS."""
    return tuple(
        round(ms * _TICKS_PER_MS) for ms in (entry.compute_ms, entry.memory_ms, entry.host_ms, entry.waiting_ms)
    )


def milliseconds(amounts: Amounts) -> float:
    return sum(amounts) / _TICKS_PER_MS


def added(parts: Iterable[Amounts]) -> Amounts:
    return tuple(map(sum, zip((0,) * len(BOUNDS), *parts)))


def own_ticks(counts: Counts, entries: Iterable[TimeEntry]) -> list[Amounts]:
    """Each module's time, without its children's."""
    parts: list[list[Amounts]] = [[] for _ in counts.modules]
    for entry in entries:
        parts[entry.module].append(ticks(entry))
    return list(map(added, parts))


def rolled_up(counts: Counts, own: Sequence[Amounts]) -> list[Amounts]:
    parents = [row.parent for row in counts.modules]
    return list(zip(*(roll_up(parents, enumerate(column)) for column in zip(*own))))


def phase_rows(time: Time) -> list[Row]:
    rows = _grouped(time, "phase")
    return _with_total(sorted(rows, key=lambda row: LOOP_PHASES.index(row.label)))


def operator_rows(time: Time) -> list[Row]:
    """The slowest operators, and the rest in one row."""
    rows = sorted(_grouped(time, "operator"), key=lambda row: (-sum(row.amounts), row.label))
    return _with_total(_slowest(rows, _TOP_OPERATORS + 1))


def module_time_rows(counts: Counts, time: Time, max_depth: int | str | None) -> list[Row]:
    """The tree, less the modules that take no time. The optimizer is no module's, and has a row of its own."""
    totals = rolled_up(counts, own_ticks(counts, (entry for entry in time.entries if entry.phase != "optimizer")))
    alike_in = module_totals(counts, _ALIKE_IN)

    def down_to(depth: int | None) -> list[Row]:
        rows = tree_rows(counts, totals, alike_in=alike_in, max_depth=depth)
        return [row for row in rows[1:] if any(row.amounts)]

    if not isinstance(max_depth, str):
        rows = down_to(max_depth)
    else:
        short = (table for table in map(down_to, range(_DEEPEST_AUTO, 1, -1)) if len(table) <= _MOST_MODULE_ROWS)
        rows = next(short, []) or _shortened(down_to(1))
    step = added(ticks(entry) for entry in time.entries if entry.phase == "optimizer")
    if any(step) and max_depth != 0:
        # A model of one module has no rows of its own, and the optimizer's alone would not add up to the total.
        rows = [*(rows or [Row(counts.modules[0].kind, 1, totals[0], 0)]), Row(OPTIMIZER, 1, step)]
    return [Row(TOTAL, 0, added([totals[0], step]), 0), *rows]


def _grouped(time: Time, field: str) -> list[Row]:
    groups: dict[str, list[Amounts]] = defaultdict(list)
    for entry in time.entries:
        groups[getattr(entry, field)].append(ticks(entry))
    return [row for name, parts in groups.items() if any((row := Row(name, 1, added(parts))).amounts)]


def _with_total(rows: list[Row]) -> list[Row]:
    return [Row(TOTAL, 0, added(row.amounts for row in rows)), *rows]


def _slowest(siblings: list[Row], most: int) -> list[Row]:
    """At most so many rows, in their order. The last stands for all that are left out."""
    if len(siblings) <= most:
        return siblings
    ranked = sorted(range(len(siblings)), key=lambda at: -sum(siblings[at].amounts))
    rest = [siblings[at] for at in ranked[most - 1 :]]
    others = Row(f"({sum(row.repeat for row in rest)} others)", rest[0].depth, added(row.amounts for row in rest))
    return [*(siblings[at] for at in sorted(ranked[: most - 1])), others]


def _shortened(rows: list[Row]) -> list[Row]:
    """For the rows of one level: the deepest are siblings, and any others belong to the wrappers around them."""
    if not rows:
        return rows
    deepest = max(row.depth for row in rows)
    places = [at for at, row in enumerate(rows) if row.depth == deepest]
    first, stop = places[0], places[-1] + 1
    return [*rows[:first], *_slowest(rows[first:stop], _MOST_MODULE_ROWS), *rows[stop:]]


def bound_cell(amounts: Amounts) -> str:
    """What bounds the kernels of a row, with the shares of its time if that is not one thing alone.

    >>> bound_cell((99, 1, 0)), bound_cell((30, 68, 2))
    ('compute', 'memory 68%, compute 30%')
    """
    shares = [(bound, amount / sum(amounts)) for bound, amount in zip(BOUNDS, amounts) if amount]
    shown = sorted((pair for pair in shares if pair[1] >= _LEAST_BOUND_SHARE), key=lambda pair: -pair[1])
    return shown[0][0] if len(shown) == 1 else ", ".join(f"{bound} {share:.0%}" for bound, share in shown)


def time_sheet(by: str, rows: Sequence[Row]) -> Sheet:
    """The total has four digits, and the other rows the same decimals, so that the points line up."""
    whole = rows[0].amounts
    decimals = max(0, 3 - math.floor(math.log10(milliseconds(whole))))
    cells = [
        [
            "  " * row.depth + row.label + (f" x{row.repeat}" if row.repeat > 1 else ""),
            _ms_cell(milliseconds(row.amounts), decimals),
            share_cell(sum(row.amounts), sum(whole)),
            bound_cell(row.amounts),
        ]
        for row in rows
    ]
    return Sheet([f"Predicted time by {by}", "ms", "Share", "Bound by"], cells, "lrrl")


def _ms_cell(ms: float, decimals: int) -> str:
    return f"{ms:,.{decimals}f}" if round(ms, decimals) or not ms else f"<{10**-decimals:.{decimals}f}"


def time_tables(counts: Counts, time: Time, max_depth: int | str | None) -> list[Sheet | list[str]]:
    """The tables that divide the time, and then their legend."""
    phases, modules = phase_rows(time), module_time_rows(counts, time, max_depth)
    if not any(phases[0].amounts):
        return []
    tables = {"phase": phases if len(phases) > 2 else [], "operator": operator_rows(time), "module": modules}
    legend = ["Bound by: the GPU's arithmetic (compute), its bandwidth (memory), or kernel launches (host)."]
    if any(entry.waiting_ms for entry in time.entries):
        legend.append("waiting: for other GPUs, or for the links to them.")
    if any(row.repeat > 1 for row in modules):
        legend.append("xN: N blocks that are alike. The row and those under it are totals of N.")
    if any(row.label == OWN and row.module is None for row in modules):
        legend.append(f"{OWN}: the part of a module that is in none of its children.")
    return [*(time_sheet(by, rows) for by, rows in tables.items() if len(rows) > 1), legend]
