"""The JSON form of a GPU: a small file that a person types, and the record inside an estimate's file."""

from __future__ import annotations

import difflib
from dataclasses import fields, replace
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.files.document import Field, open_document
from analyzer.predict.catalog import find_gpu
from analyzer.predict.gpu import Gpu, arguments_of

FORMAT = "flop-analyzer GPU"
VERSION = 1
EXAMPLE = '{"name": "my card", "memory": "24GiB"}'

_FIGURES = tuple(field.name for field in fields(Gpu))
_FIELDS = (*_FIGURES, "like", "format", "version")


def encode(gpu: Gpu) -> dict[str, Any]:
    """A whole file."""
    return {"format": FORMAT, "version": VERSION, **encode_record(gpu)}


def decode(data: Any) -> Gpu:
    """The GPU of a file. A field that is not known is refused, since a misspelt figure would go unused in silence."""
    if not isinstance(data, dict):
        raise AnalysisError(f"a GPU's file holds one object, such as {EXAMPLE}")
    given = {name: value for name, value in data.items() if value is not None}
    if given.get("version") == str(VERSION):  # most values in a typed file are quoted, and so this one may be
        given["version"] = VERSION
    open_document({"format": FORMAT, "version": 1} | given, FORMAT, VERSION)
    for name in data:
        if name not in _FIELDS:
            near = difflib.get_close_matches(name.lower(), _FIELDS, n=1, cutoff=0.5)
            hint = f"did you mean {near[0]!r}?" if near else f"the fields are {', '.join(_FIELDS)}"
            raise AnalysisError(f"a GPU has no field named {name!r}; {hint}")
    for name in ("name",) if "like" in given else ("name", "memory"):
        if name not in given:
            raise AnalysisError(f'the field "{name}" is missing; a GPU\'s file is like {EXAMPLE}')
    figures = {name: given[name] for name in _FIGURES if name in given}
    if "like" not in given:
        return Gpu(**figures)
    if not isinstance(given["like"], str):
        raise AnalysisError(f'"like" must be the name of a built-in GPU, such as "rtx4090", not {given["like"]!r}')
    base = find_gpu(given["like"])
    changed = replace(base, **figures)
    peaks, shares = {**base.peak_flops, **changed.peak_flops}, {**base.efficiency, **changed.efficiency}
    return replace(changed, peak_flops=peaks, efficiency=shares)


def encode_record(gpu: Gpu) -> dict[str, Any]:
    """Every figure, and not just a name, so that the record means the same when a built-in GPU is corrected."""
    return arguments_of(gpu) | {"capability": "{}.{}".format(*gpu.capability)}


def decode_record(item: Field) -> Gpu:
    """The inverse of ``encode_record``. Fields of a later release are ignored."""
    figures: dict[str, Any] = {name: field.value for name in _FIGURES if (field := item.get(name))}
    figures |= {"name": item["name"].text(), "capability": item["capability"].text()}
    figures |= {"memory": item["memory"].integer(), "context": item["context"].integer()}
    try:
        return Gpu(**figures)
    except AnalysisError as error:
        raise AnalysisError(f"it is damaged: {error}") from None
