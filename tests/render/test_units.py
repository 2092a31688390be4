import pytest

from analyzer.render.units import format_bytes, format_count


@pytest.mark.parametrize(
    ("value", "options", "text"),
    [
        (0, {}, "0"),
        (999, {}, "999"),
        (1000, {}, "1K"),
        (100_000, {}, "100K"),
        (100_000, {"decimals": 0}, "100K"),
        (999_999, {}, "999.999K"),
        (999_999, {"decimals": 2}, "1M"),
        (-1_500_000, {}, "-1.5M"),
        (2.5, {}, "2.5"),
        (306_669_254_868_992, {}, "306.669T"),
        (2**70, {}, "1180591.621P"),
        (2000, {"decimals": 1, "trim": False}, "2.0K"),
        (175 * 10**10, {"units": "KMG"}, "1750G"),
        (100, {"early": True}, "100"),
        (101, {"early": True}, "0.101K"),
    ],
)
def test_counts(value, options, text):
    assert format_count(value, **options) == text


def test_early_units_are_those_of_mmengine():
    reference = pytest.importorskip("mmengine.analysis.print_helper")._format_size
    for value in (base * 10**power + step for base in (1, 5, 1234) for power in range(19) for step in (-1, 0, 1)):
        for decimals in (2, 3):
            assert format_count(value, decimals=decimals, early=True) == reference(value, decimals)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0 B"),
        (1000, "1000 B"),
        (1024, "1 KiB"),
        (2**20 - 1, "1 MiB"),
        (3 * 2**29, "1.5 GiB"),
        (-10 * 2**20, "-10 MiB"),
        (2**72, "4096 EiB"),
    ],
)
def test_bytes(value, text):
    assert format_bytes(value) == text
