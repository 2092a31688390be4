"""Rows as a pandas DataFrame. pandas is an extra, and is imported only here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from analyzer.errors import AnalysisError

_INT64 = 2**63


def data_frame(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Any:
    """A frame of what ``csv_text`` would write, with text as it is and integers exact. None is a missing value.

    >>> frame = data_frame(["module", "macs"], [["=stem", 2**70 + 1], ["head", None]])
    >>> frame["module"][0], frame["macs"][0] - 2**70, int(frame["macs"].isna().sum())
    ('=stem', 1, 1)
    """
    try:
        import pandas
    except ImportError as error:
        raise AnalysisError("to_pandas() needs the 'pandas' extra: pip install pandas") from error

    columns = list(zip(*rows)) or [()] * len(header)
    frame = pandas.DataFrame({at: pandas.Series(cells, dtype=_dtype(cells)) for at, cells in enumerate(columns)})
    frame.columns = list(header)
    return frame


def _dtype(cells: Sequence[Any]) -> str | None:
    """None leaves the choice to pandas, which would round integers to floats if one were missing."""
    present = [cell for cell in cells if cell is not None]
    if not present:
        return "float64"
    if not all(type(cell) is int for cell in present):
        return None
    if sum(map(abs, present)) >= _INT64:  # the sum of an int64 column wraps around without a word
        return "object"
    return "int64" if len(present) == len(cells) else "Int64"
