from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyzer import AnalysisError
from analyzer.analysis.quantities import BUDGETS, parse_quantity, parse_rate, parse_tolerance

PIECES = [*"0149.,_ eE+-%kMGbBi٣\n", "000", "GiB", "MACs", "e99", "9" * 30, "nan", "inf"]
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


@pytest.mark.parametrize(
    ("metric", "expected", "spellings"),
    [
        ("macs", 41 * 10**8, ["4.1G", " 4.1 g ", "4100M", "4.1e9", "4.1 GMACs", "4.1B", "4,100,000,000", 4.1e9]),
        ("flops", 8200, ["8.2k", "8.2 KFLOPs", "8_200", "8,200", ".0082M", "8.2\u00a0K", 8200, 8200.9]),
        ("params", 2**53 + 1, ["9.007199254740993P", "9007199254740993 params", 2**53 + 1]),
        ("peak_memory", 3 * 2**29, ["1.5GiB", "1.5 gib", "1536Mi", "1610612736 B", "1610612736 bytes", 3 * 2**29]),
        ("peak_memory", 15 * 10**8, ["1.5GB", "1.5 gb", "1500MB"]),
    ],
)
def test_spellings_agree_exactly(metric, expected, spellings):
    assert [parse_quantity(text, metric) for text in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("metric", "values"),
    [
        ("macs", ["", "G", "4.2", "4,2G", "4,200G", "4.2GFLOPs", "2GiB", "2GB", "-1", "1e999", "4.2GG", "5%"]),
        ("macs", [-1, True, float("nan"), float("inf"), [1], b"1", Decimal("sNaN"), "4G/s"]),
        ("flops", ["4GMACs"]),
        ("peak_memory", ["2G", "2Gb", "512M", "2iB", "1.5"]),
    ],
)
def test_what_is_ambiguous_is_refused(metric, values):
    for value in values:
        with pytest.raises(AnalysisError, match=f"not a clear budget for {metric}; write it like"):
            parse_quantity(value, metric)


@pytest.mark.parametrize(
    ("name", "expected", "spellings", "refused"),
    [
        ("peak_flops", 19.5e12, ["19.5T", "19.5e12", "19.5 TFLOPS", "19.5TFLOP/s"], ["19.5GB/s", "19.5TMACs", "0"]),
        ("bandwidth", 900e9, ["900G", "900 GB/s", "900GB", "0.9tb/s"], ["900Gb/s", "900GFLOPS", "1e99", "fast", ""]),
        ("bandwidth", 3 * 2**29, ["1.5GiB/s", "1610612736 B/s"], ["1,5G", "-1"]),
    ],
)
def test_rates(name, expected, spellings, refused):
    assert [parse_rate(text, name) for text in spellings] == [expected] * len(spellings)
    for text in refused:
        with pytest.raises(AnalysisError, match="cannot read the rate"):
            parse_rate(text, name)


def test_a_tolerance_is_as_it_was_written():
    assert parse_tolerance(0.3) == parse_tolerance("30 %") == parse_tolerance("3e-1") == Fraction(3, 10)


@seeded
@given(st.text(max_size=12) | st.lists(st.sampled_from(PIECES), max_size=7).map("".join) | st.floats() | st.integers())
def test_any_value_gives_a_result_or_a_clear_error(value):
    for metric in (*BUDGETS, None):
        try:
            result = parse_quantity(value, metric) if metric else parse_tolerance(value)
        except AnalysisError as error:
            assert repr(value) in str(error)
        else:
            assert result >= 0 and type(result) is (int if metric else Fraction)


@seeded
@given(st.integers(0, 10**20))
def test_a_count_written_in_giga_loses_no_digit(count):
    assert parse_quantity(f"{count // 10**9}.{count % 10**9:09}G", "macs") == count
