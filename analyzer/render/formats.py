"""A file's format is chosen by its extension."""

from __future__ import annotations

import os
from collections.abc import Collection

from analyzer.errors import AnalysisError


def format_among(path: str | os.PathLike[str], formats: Collection[str]) -> str:
    """The one of ``formats`` that ``path`` ends in, so that a wrong one can be refused before any work is done."""
    name = os.fspath(path)
    for extension in formats:
        if name.lower().endswith(extension):
            return extension
    *others, last = formats
    choices = f"{', '.join(others)} or {last}" if others else last
    raise AnalysisError(f"cannot use {name!r}: the extension chooses the format; use {choices}")
