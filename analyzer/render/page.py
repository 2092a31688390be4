"""The report as one HTML file that needs nothing else. All sums are made here; the scripts only draw."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from analyzer.analysis.counts import Counts, Memory
from analyzer.analysis.timings import Timings
from analyzer.render.page_data import script_data
from analyzer.render.profile_page import roof_text, time_caveats, time_tiles, with_times
from analyzer.render.profile_table import setting
from analyzer.render.summary import caveats, headline, left_out_sentence, memory_parts, title
from analyzer.render.table import count_cell, describe_ties
from analyzer.render.text import printable
from analyzer.render.units import format_bytes

_CHARTS = ("icicle.js", "charts.js", "predicted.js")
_TABLE = ("columns.js", "lines.js", "rows.js", "table.js", "copy.js", "print.js")
_SCRIPTS = ("core.js", *_CHARTS, *_TABLE, "start.js")


def page(counts: Counts, timings: Timings | None = None, *, convention: str = "macs") -> str:
    """The page of a report, or with ``timings`` of a profile. It opens on time, or else on ``convention``."""
    data, tiles = script_data(counts, convention), _tiles(counts, convention)
    return fill_template(
        "page.html",
        counts,
        data=with_times(data, counts, timings) if timings else data,
        tiles=time_tiles(counts, timings) + tiles if timings else tiles,
        caveats=time_caveats(counts, timings) if timings else caveats(counts),
        peak=_describe_peak(counts.memory),
        memory_parts=[(name, format_bytes(size), size) for name, size in memory_parts(counts)],
        left_out=left_out_sentence(counts),
        timings=timings,
        setting=setting(timings) if timings else "",
        roof=roof_text(timings) if timings else "",
    )


def fill_template(template: str, counts: Counts, **values: Any) -> str:
    """page.html, or a template that extends it, with the style, the scripts and the heading that all pages have."""
    kind = counts.modules[0].kind
    return (
        _environment()
        .get_template(template)
        .render(
            kind=kind,
            subtitle=title(counts).removeprefix(f"{kind}, "),
            incomplete=bool(counts.unknown),
            tracer=counts.tracer_used,
            ties=describe_ties(counts),
            style=_asset("page.css"),
            script="\n".join(map(_asset, _SCRIPTS)),
            **values,
        )
    )


@functools.cache
def _environment() -> Any:
    import jinja2  # here, because most uses of a Report never make a page

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _asset(name: str) -> str:
    return (resources.files("analyzer.render.assets") / name).read_text(encoding="utf-8")


def count_tiles(counts: Counts, convention: str) -> list[tuple[str, str, str]]:
    return [(name, count_cell(amount), f"{amount:,}") for name, amount in headline(counts, convention)]


def _tiles(counts: Counts, convention: str) -> list[tuple[str, str, str]]:
    tiles = count_tiles(counts, convention)
    tiles.append(("Peak memory", format_bytes(counts.memory.peak), f"{counts.memory.peak:,} bytes"))
    if cache := counts.memory.cache:
        tiles.append(("Cache", format_bytes(cache), f"{cache:,} bytes"))
    return tiles


def _describe_peak(memory: Memory) -> str:
    highest = max(memory.timeline, key=lambda moment: moment.bytes, default=None)
    phase = f"in the {highest.phase} pass, " if highest else ""
    return f"peak {phase}in {memory.peak_module or 'the root module'} · {memory.device} kernels"
