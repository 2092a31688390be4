"""The JSON form of a profile: its times, with the report of its counts inside. Every version must stay readable."""

from __future__ import annotations

from typing import Any

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import FASTEST, SLOWEST, ModuleTime, Roof, Timings
from analyzer.files import report_json
from analyzer.files.document import Field, open_document

FORMAT = "flop-analyzer profile"
VERSION = 1

# Spelt out, so that a change to the records cannot change the format unnoticed.
_SPREADS = ("own_spread_ms", "spread_ms")
_INTEGERS = ("calls", "order", "params", "read", "written")
_FIELDS = ("own_ms", *_SPREADS, *_INTEGERS, "classes", "input_shapes")
_RATES = ("peak_flops", "bandwidth")
_DEEPEST_SHAPES = 16
_SHORTEST_MS, _LONGEST_MS = 1e-9, 1e12  # no clock reads outside these, and a rate from such a time may overflow


def encode(counts: Counts, timings: Timings) -> dict[str, Any]:
    """Plain data for JSON. Modules are referred to by name."""
    names, roof = [row.name for row in counts.modules], timings.roof
    return {
        "format": FORMAT,
        "version": VERSION,
        "device": timings.device,
        "hardware": timings.hardware,
        "repeats": timings.repeats,
        "warmup": timings.warmup,
        "plain_ms": timings.plain_ms,
        "plain_spread_ms": timings.plain_spread_ms,
        "roof": {**{rate: getattr(roof, rate) for rate in _RATES}, "dtype": roof.dtype, "measured": roof.measured},
        "notes": timings.notes,
        "kept": None if timings.kept is None else [names[index] for index in timings.kept],
        "modules": [
            {"name": name} | {field: getattr(time, field) for field in _FIELDS}
            for name, time in zip(names, timings.modules)
        ],
        "report": report_json.encode(counts),
    }


def decode(data: Any) -> tuple[Counts, Timings]:
    """The inverse of ``encode``. Any other input gives an AnalysisError that names the field at fault."""
    document = open_document(data, FORMAT, VERSION)
    counts = report_json.decode(document["report"].value)
    index = {row.name: at for at, row in enumerate(counts.modules)}
    modules = {_module(item["name"], index): _time(item) for item in document["modules"]}
    if not len(modules) == len(index) == len(document["modules"].value):
        raise document["modules"].damaged("must list each module of the report once")
    if not modules[0].calls:
        raise document["modules"].damaged("says that the model was never called")
    roof, kept = document["roof"], document.get("kept")
    for rate in _RATES:
        if not SLOWEST <= roof[rate].number() <= FASTEST:
            raise roof[rate].wrong(f"from {SLOWEST:g} to {FASTEST:g}")
    measured = tuple(name.text(_RATES) for name in roof["measured"])
    return counts, Timings(
        modules=tuple(modules[at] for at in range(len(index))),
        plain_ms=_ms(document["plain_ms"]),
        plain_spread_ms=_ms(document["plain_spread_ms"], least=0),
        roof=Roof(roof["peak_flops"].number(), roof["bandwidth"].number(), roof["dtype"].text(), measured),
        device=document["device"].text(),
        hardware=document["hardware"].text(),
        repeats=document["repeats"].integer(),
        warmup=document["warmup"].integer(),
        notes=tuple(note.text() for note in document["notes"]),
        kept=None if kept is None else tuple(sorted({_module(name, index) for name in kept})),
    )


def _module(field: Field, index: dict[str, int]) -> int:
    if field.text() not in index:
        raise field.wrong("the name of a module of the report")
    return index[field.value]


def _ms(field: Field, least: float = _SHORTEST_MS) -> float:
    if (ms := field.number()) and not least <= ms <= _LONGEST_MS:
        raise field.wrong(f"zero, or from {least:g} to {_LONGEST_MS:g}")
    return ms


def _time(item: Field) -> ModuleTime:
    numbers: dict[str, Any] = {field: _ms(item[field], least=0) for field in _SPREADS}
    numbers["own_ms"] = _ms(item["own_ms"])
    numbers |= {field: item[field].integer() for field in _INTEGERS}
    classes = tuple(name.text() for name in item["classes"])
    return ModuleTime(**numbers, classes=classes, input_shapes=_shapes(item["input_shapes"], _DEEPEST_SHAPES))


def _shapes(field: Field, depth: int) -> tuple:
    if not depth:
        raise field.damaged("is nested too deeply")
    return tuple(
        _shapes(item, depth - 1) if isinstance(item.value, (list, tuple)) else item.integer() for item in field
    )
