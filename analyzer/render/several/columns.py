"""The table's columns of figures: the exact values, the best of them, and one unit for each column."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from analyzer.render.profile_table import figure
from analyzer.render.several.choices import COUNT_UNITS, Choices
from analyzer.render.several.rows import Row
from analyzer.render.speed import rough

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_SMALLEST = 0.01  # a smaller unit is taken rather than have a figure below this
_DECIMALS, _MOST_SHARED_DECIMALS = 2, 3


class Figure(NamedTuple):
    value: int | float
    is_lower_bound: bool = False
    misfits: bool = False  # predicted for a run that does not fit its GPU


class Column(NamedTuple):
    key: str  # its name in a CSV file
    qualifier: str  # such as "Predicted"; LaTeX puts it on a line above the rest of the heading
    heading: str  # with the unit
    figures: Sequence[Figure | None]  # for each row
    write: Callable[[int | float], str]

    def best(self) -> list[int]:
        """The rows with the lowest exact value, among those that are sure. None if these are all equal."""
        sure = {at: f.value for at, f in enumerate(self.figures) if f and not (f.is_lower_bound or f.misfits)}
        lowest = [at for at, value in sure.items() if value == min(sure.values())]
        return lowest if len(lowest) < len(sure) else []


def columns_of(rows: Sequence[Row], choices: Choices) -> list[Column]:
    """A counted, a predicted and a measured figure never share a column. A column that no row has is left out."""
    metric, scaled = choices.metric, partial(_scaled, decimals=choices.decimals)
    params = [Figure(row.report.params, row.lacks_params) if row.report else None for row in rows]
    counts = [Figure(row.report.total(metric), row.lacks_work) if row.report else None for row in rows]
    columns = [
        scaled("params", "", "Params", params, 1000, ("", "K", "M", "B", "T")),
        scaled(metric, "", choices.count_name, counts, 1000, COUNT_UNITS, choices.power),
    ]
    if choices.memory:
        counted, predicted = zip(*map(_peaks, rows))
        columns.append(scaled("peak_memory", "Peak", "memory", counted, 1024, _BYTE_UNITS))
        columns.append(scaled("predicted_peak_memory", "Predicted peak", "memory", predicted, 1024, _BYTE_UNITS))
    columns.append(Column("predicted_ms", "Predicted", "time (ms)", list(map(_predicted_time, rows)), rough))
    latencies = [Figure(row.timings.plain_ms) if row.timings else None for row in rows]
    columns.append(Column("measured_ms", "Measured", "latency (ms)", latencies, figure))
    return columns[:2] + [column for column in columns[2:] if any(column.figures)]


def _peaks(row: Row) -> tuple[Figure | None, Figure | None]:
    """The counted one, or else the predicted one. Either lacks the memory that an unknown operator uses inside."""
    if row.prediction is not None:
        return None, Figure(row.prediction.memory.peak, row.lacks_work, row.misfits)
    return (Figure(row.report.memory.peak, row.lacks_work) if row.report else None), None


def _predicted_time(row: Row) -> Figure | None:
    time = row.prediction.time if row.prediction else None
    return Figure(time.ms, row.lacks_work or bool(time.untimed), row.misfits) if time else None


def _scaled(
    key: str,
    qualifier: str,
    name: str,
    figures: Sequence[Figure | None],
    base: int,
    units: Sequence[str],
    power: int | None = None,
    *,
    decimals: int | None,
) -> Column:
    values = [item.value for item in figures if item and item.value]
    if power is None:
        suitable = (n for n in range(len(units)) if max(values) >= base**n and min(values) >= _SMALLEST * base**n)
        power = max(suitable) if values else 0
    size = base**power
    shared = min(max((_decimals(value / size) for value in values), default=_DECIMALS), _MOST_SHARED_DECIMALS)

    def write(value: int | float) -> str:
        if not power or not value:
            return f"{value:,}"
        amount = Decimal(value) / size
        if decimals is not None and round(amount, decimals):  # a figure that would read as zero keeps its digits
            return f"{amount:,.{decimals}f}"
        return f"{amount:,.{max(shared, _decimals(value / size))}f}"

    return Column(key, qualifier, f"{name} ({units[power]})" if units[power] else name, figures, write)


def _decimals(amount: float) -> int:
    """Enough for two significant digits, so that a small model does not read as 0.00."""
    return max(_DECIMALS, 1 - Decimal(f"{amount:.2g}").adjusted())
