"""Read ``--input`` and the other sizes of the command line."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from analyzer.errors import AnalysisError, unknown_name

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
_DTYPES = (*FLOAT_DTYPES, "int64", "int32", "int16", "int8", "uint8", "bool", "complex64", "complex128")
_ALIASES = {
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    **dict.fromkeys(("long", "i64"), "int64"),
    **dict.fromkeys(("int", "i32"), "int32"),
    "bf16": "bfloat16",
}
_MOST_DIMENSIONS = 16
_MOST_ELEMENTS = 2**48
_WHOLE = re.compile(r"0|[1-9](_?[0-9]){0,14}")  # no leading zero: "1,024" is not a shape of 1 by 24
_EXAMPLE = "write it like 1x3x224x224 or input_ids=1x128:int64"


class InputSpec(NamedTuple):
    """One tensor to make. Without a name it is positional; without a dtype it follows its name and the model."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None = None

    def __str__(self) -> str:
        """In the form that ``--input`` reads."""
        shape = "x".join(map(str, self.shape)) or "()"
        return (f"{self.name}=" if self.name else "") + shape + (f":{self.dtype}" if self.dtype else "")


def parse_input(text: str) -> InputSpec:
    """``[NAME=]SHAPE[:DTYPE]``.

    >>> parse_input("input_ids=(1, 128):long")
    InputSpec(name='input_ids', shape=(1, 128), dtype='int64')
    """
    name, named, rest = text.rpartition("=")
    shape, typed, dtype = rest.partition(":")
    if named and not name.strip().isidentifier():
        raise AnalysisError(f"{name.strip()!r} is not the name of an argument; {_EXAMPLE}")
    return InputSpec(name.strip() or None, parse_shape(shape), parse_dtype(dtype) if typed else None)


def parse_shape(text: str) -> tuple[int, ...]:
    """Sizes joined by one kind of separator, in brackets or not. ``()`` is a scalar."""
    body = text.strip()
    if body.startswith("torch.Size(") and body.endswith(")"):
        body = body[len("torch.Size(") : -1].strip()
    if body[:1] + body[-1:] in ("()", "[]"):
        body = body[1:-1].strip()
        if not body:
            return ()
    if "," in body:
        parts = body.removesuffix(",").split(",")
    else:
        parts = re.split("[xX×*]", body) if re.search("[xX×*]", body) else body.split() or [""]
    if not all(_WHOLE.fullmatch(part.strip()) for part in parts):
        raise AnalysisError(f"cannot read the shape {text.strip()!r}; {_EXAMPLE}")
    shape = tuple(int(part.strip()) for part in parts)
    if 0 in shape:
        raise AnalysisError(f"the shape {text.strip()!r} is empty; every size must be at least 1")
    if len(shape) > _MOST_DIMENSIONS or math.prod(shape) > _MOST_ELEMENTS:
        raise AnalysisError(
            f"the shape {text.strip()!r} is too large; the limits are {_MOST_DIMENSIONS} dimensions and 2**48 elements"
        )
    return shape


def parse_dtype(text: str) -> str:
    """torch's name for a dtype, from that name or a usual short form."""
    name = text.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _DTYPES:
        raise unknown_name("dtype", text.strip(), _DTYPES)
    return name


def parse_whole(text: str, least: int = 1) -> int:
    """A whole number, written out."""
    if not _WHOLE.fullmatch(text.strip()) or int(text.strip()) < least:
        raise AnalysisError(
            f"{text.strip()!r} is not a whole number of at least {least}, written out in up to 15 digits"
        )
    return int(text.strip())


def parse_seconds(text: str) -> float:
    """A length of time above zero. A whole one is an int."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{0,6})?|\.[0-9]{1,6}) ?s?", text.strip())
    if found is None or not (seconds := float(found[1])):
        raise AnalysisError(f"{text.strip()!r} is not a number of seconds above 0; write it like 30 or 2.5")
    return int(seconds) if seconds.is_integer() else seconds


def parse_limit(text: str) -> int | None:
    """A whole number from zero up, or None for ``all``."""
    return None if text.strip().lower() == "all" else parse_whole(text, least=0)


def parse_resolution(text: str) -> tuple[int, int]:
    """Height and width, from ``224`` or ``480x640``."""
    shape = parse_shape(text)
    if len(shape) not in (1, 2):
        raise AnalysisError(f"cannot read the resolution {text.strip()!r}; write it like 224 or 480x640")
    return shape[0], shape[-1]
