"""Read a result that may have been saved in a format which cannot be read back."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from analyzer.errors import AnalysisError
from analyzer.files import document

T = TypeVar("T")


def read_result(path: str | os.PathLike[str], decode: Callable[[Any], T], what: str, formats: Collection[str]) -> T:
    """``formats`` are all that ``what`` is saved in. The file is tried first, since JSON may be renamed to .txt."""
    try:
        return document.read(path, decode)
    except AnalysisError:
        name = os.fspath(path)
        if name.lower().endswith(tuple(set(formats) - {".json"})):
            raise AnalysisError(f"cannot read {name!r}: only {what} saved as .json can be loaded") from None
        raise
