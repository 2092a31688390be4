"""Versioned JSON documents: an object with a ``format`` name and a ``version``, whose fields are read by type."""

from __future__ import annotations

import json
import math
import os
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from analyzer.errors import AnalysisError

MAX_BYTES = 256 * 2**20
_INTEGER_BITS = 128
_EXACT_FLOAT = 2**53

T = TypeVar("T")


def dumps(document: Mapping[str, Any]) -> str:
    """ASCII JSON with one record on each line, so that a change reads well in a diff."""
    text = _lay_out(document, "") + "\n"
    if len(text) > MAX_BYTES:
        raise AnalysisError(f"the JSON would be {_too_large(len(text))}")
    return text


def _lay_out(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, Mapping) and value:
        ends, lines = "{}", [f"{json.dumps(key)}: {_lay_out(item, inner)}" for key, item in value.items()]
    elif isinstance(value, (list, tuple)) and value:
        ends, lines = "[]", list(map(json.JSONEncoder(allow_nan=False).encode, value))
    else:
        return json.dumps(value, allow_nan=False)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def read(path: str | os.PathLike[str], decode: Callable[[Any], T]) -> T:
    """What ``decode`` makes of a file's JSON. Any failure is an AnalysisError with the file's name and the cause."""
    name = os.fspath(path)
    try:
        return decode(_parse(_contents(name)))
    except AnalysisError as error:
        raise AnalysisError(f"cannot read {name!r}: {error}") from error.__cause__


def _contents(name: str) -> bytes:
    try:
        with open(os.path.expanduser(name), "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            data = b"" if size > MAX_BYTES else stream.read(size or MAX_BYTES + 1)  # a pipe has no size
    except (OSError, ValueError) as error:
        raise AnalysisError(getattr(error, "strerror", None) or str(error)) from error
    if max(size, len(data)) > MAX_BYTES:
        raise AnalysisError(f"it is {_too_large(max(size, len(data)))}")
    return data


def _too_large(size: int) -> str:
    return f"too large: {size:,} bytes, and the limit is {MAX_BYTES:,}"


def _parse(data: bytes) -> Any:
    if not data.strip():
        raise AnalysisError("the file is empty")
    try:
        return json.loads(data, object_pairs_hook=_object)  # given bytes, json knows UTF-8, -16 and -32 and their BOMs
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise AnalysisError(f"it is damaged, or is not JSON ({cause})") from None
    except UnicodeDecodeError as error:
        raise AnalysisError(f"it is damaged, or is not JSON (byte {error.start} is not {error.encoding})") from None
    except ValueError:
        raise AnalysisError("it is damaged: a number has too many digits") from None
    except RecursionError:
        raise AnalysisError("it is damaged: its JSON is nested too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise AnalysisError(f"it is damaged: an object has the field {reprlib.repr(key)} twice")
        found[key] = value
    return found


def open_document(data: Any, format_name: str, newest: int) -> Field:
    """The document's top level, once it is known to be of this format and of a version from 1 to ``newest``."""
    found = data.get("format") if isinstance(data, dict) else None
    if found != format_name:
        actual = 'it has no "format" field' if found is None else f"its format is {_shown(found)}"
        raise AnalysisError(f"it is not a {format_name}: {actual}")
    document = Field(data)
    version = document["version"].integer()
    if version > newest:
        raise AnalysisError(
            f"it has format version {version}, newer than version {newest} that this release reads; "
            "upgrade flop-analyzer"
        )
    if version < 1:
        raise document["version"].wrong("1 or more")
    return document


def _shown(value: Any) -> str:
    if isinstance(value, (dict, list)):
        return "an object" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return reprlib.repr(value) if not isinstance(value, str) or len(value) > 80 else repr(value)


class Field:
    """A JSON value that knows where it stands, so that an error can say so. Fields that nobody asks for are ignored.

    >>> document = Field({"rows": [{"calls": 3}, {"calls": True}]})
    >>> [row["calls"].integer() for row in document["rows"]]
    Traceback (most recent call last):
    analyzer.errors.AnalysisError: it is damaged: rows[1].calls must be a whole number, zero or more, not true
    """

    __slots__ = ("_key", "_owner", "value")

    def __init__(self, value: Any, owner: Field | None = None, key: str | int = "") -> None:
        self.value, self._owner, self._key = value, owner, key

    def __getitem__(self, key: str) -> Field:
        found = self.get(key)
        if found is None:
            absent = Field(None, self, key)
            if key not in self.value:
                raise absent.damaged("is missing")
            return absent
        return found

    def get(self, key: str) -> Field | None:
        """A field of an object; None where it is absent or null."""
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        value = self.value.get(key)
        return None if value is None else Field(value, self, key)

    def __iter__(self) -> Iterator[Field]:
        if not isinstance(self.value, (list, tuple)):
            raise self.wrong("a list")
        return (Field(item, self, index) for index, item in enumerate(self.value))

    def integer(self, *, below: int | None = None) -> int:
        """A whole number, zero or more. ``3.0`` passes, unless it is so large that it may have been rounded."""
        value = self.value
        if type(value) is float and value.is_integer():
            if value >= _EXACT_FLOAT:
                raise self.wrong("written out in digits")
            value = int(value)
        if type(value) is not int or value < 0:
            raise self.wrong("a whole number, zero or more")
        if value >> _INTEGER_BITS or (below is not None and value >= below):
            raise self.wrong(f"below 2**{_INTEGER_BITS}" if below is None else f"below {below}")
        return value

    def number(self) -> float:
        """A finite number, zero or more."""
        if type(self.value) is int:
            return float(self.integer())
        if type(self.value) is not float or not 0 <= self.value < math.inf:
            raise self.wrong("a finite number, zero or more")
        return self.value

    def text(self, choices: Collection[str] | None = None) -> str:
        if not isinstance(self.value, str):
            raise self.wrong("a string")
        if choices is not None and self.value not in choices:
            raise self.wrong(f"one of {', '.join(choices)}")
        return self.value

    def boolean(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.wrong("true or false")
        return self.value

    def wrong(self, expected: str) -> AnalysisError:
        return self.damaged(f"must be {expected}, not {_shown(self.value)}")

    def damaged(self, complaint: str) -> AnalysisError:
        return AnalysisError(f"it is damaged: {self._place().lstrip('.') or 'the document'} {complaint}")

    def _place(self) -> str:
        if self._owner is None:
            return ""
        return self._owner._place() + (f"[{self._key}]" if isinstance(self._key, int) else f".{self._key}")
