"""The one number formatter: counts in powers of 1000, bytes in powers of 1024."""

from __future__ import annotations

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def format_count(
    value: float, *, decimals: int = 3, early: bool = False, trim: bool = True, units: str = "KMGTP"
) -> str:
    """A count with the largest of ``units`` that it reaches.

    >>> format_count(4_089_184_256), format_count(128), format_count(128, early=True)
    ('4.089G', '128', '0.128K')

    With ``early`` a unit takes over above a tenth of it, as in the tables of mmengine and fvcore. ``trim`` drops
    trailing zeros.
    """
    size = abs(value)
    for power in range(len(units), 0, -1):
        unit = 1000**power
        # Rounding decides, so that 999,999.9 reads 1M and not 1000K.
        reached = size > unit // 10 if early else round(size / (unit // 1000), decimals) >= 1000
        if reached:
            return _fixed(value / unit, decimals, trim) + units[power - 1]
    return str(value) if isinstance(value, int) else _fixed(value, decimals, trim)


def format_bytes(value: float, *, decimals: int = 1) -> str:
    """A size in binary units.

    >>> format_bytes(3 * 2**29), format_bytes(2048), format_bytes(512)
    ('1.5 GiB', '2 KiB', '512 B')
    """
    power = 0
    while power + 1 < len(_BYTE_UNITS) and round(abs(value) / 1024**power, decimals) >= 1024:
        power += 1
    return f"{_fixed(value / 1024**power, decimals, trim=True)} {_BYTE_UNITS[power]}"


def _fixed(value: float, decimals: int, trim: bool) -> str:
    text = f"{value:.{decimals}f}"
    return text.rstrip("0").rstrip(".") if trim and decimals else text
