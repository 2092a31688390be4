import sys

import pytest

from analyzer import AnalysisError
from analyzer.render.frames import data_frame


@pytest.mark.parametrize(
    "cells", [[1, 2], [2**53 + 1, None], [2**62, 2**62], [2**63 + 1, 1], [10**30 + 1, None], [-(2**63), -1]]
)
def test_integers_and_their_sums_are_exact(cells):
    column = data_frame(["n"], ([cell] for cell in cells))["n"]
    present = [cell for cell in cells if cell is not None]
    assert list(map(int, column.dropna())) == present
    assert int(column.sum()) == sum(present)


def test_ordinary_columns_have_ordinary_types():
    frame = data_frame(["n", "ms", "absent"], [[1, 0.5, None], [2, None, None]])
    assert list(map(str, frame.dtypes)) == ["int64", "float64", "float64"]


def test_no_rows_and_repeated_names_lose_no_column():
    assert list(data_frame(["a", "b"], [])) == ["a", "b"]
    assert data_frame(["a", "a"], [[1, 2]]).values.tolist() == [[1, 2]]


def test_without_pandas_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(AnalysisError, match="pip install pandas"):
        data_frame(["a"], [])
