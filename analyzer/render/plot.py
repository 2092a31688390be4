"""Lines of cost against a size. matplotlib is imported only here, and pyplot never, so no backend is touched."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.render.text import printable

IMAGES = (".png", ".svg", ".pdf")
_LOG_SPAN = 8  # sizes that span this factor get logarithmic axes, on which a power is a slope
_MOST_TICKS = 12


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise AnalysisError("a plot needs the 'plot' extra: pip install matplotlib")


def draw(
    sizes: Sequence[Any],
    lines: Mapping[str, Sequence[int]],
    *,
    x_label: str,
    y_label: str,
    title: str,
    unit: Callable[[float], str],
) -> Any:
    require_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    numeric = all(isinstance(size, (int, float)) for size in sizes)
    order = sorted(range(len(sizes)), key=sizes.__getitem__) if numeric else range(len(sizes))
    xs: list[Any] = [sizes[at] if numeric else literal(str(sizes[at])) for at in order]
    figure = Figure(figsize=(6.4, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    drawn = [
        axes.plot(xs, [float(values[at]) for at in order], marker="o", markersize=4)[0] for values in lines.values()
    ]
    amounts = [amount for values in lines.values() for amount in values]
    if numeric and 0 < xs[0] * _LOG_SPAN <= xs[-1] and min(amounts) > 0 and max(amounts) >= 3 * min(amounts):
        axes.set(xscale="log", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(amounts) < 1000 * min(amounts) else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    if numeric and len(xs) <= _MOST_TICKS:
        axes.set_xticks(xs, [str(x) for x in xs])
        axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: unit(value)))
    axes.set(xlabel=literal(x_label), ylabel=literal(y_label), title=literal(title))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    if len(lines) > 1:
        axes.legend(drawn, [literal(name) for name in lines], frameon=False)
    return figure


def as_image(figure: Any, extension: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=extension.lstrip("."))
    return buffer.getvalue()


def literal(text: str, longest: int | None = None) -> str:
    """Users' text for matplotlib, shortened in the middle if it is longer than ``longest``."""
    text = printable(text)
    if longest is not None and len(text) > longest:
        text = f"{text[: longest // 3]}…{text[-(longest * 2 // 3 - 1) :]}"
    return text.replace("$", r"\$")  # a pair of them would start a formula
