"""The string that every ``table()`` returns."""

from __future__ import annotations

import html
from typing import Any


class TableText(str):
    r"""A table as plain text. A notebook and the Python prompt show it as a table, and not as a quoted string.

    >>> table = TableText("Module  MACs\nstem    118M")
    >>> table
    Module  MACs
    stem    118M
    >>> table == "Module  MACs\nstem    118M"
    True
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return preformatted(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # as a plain string, so that the pickle can be read without this package


def preformatted(text: str) -> str:
    """Text as HTML with its columns aligned. Notebooks wrap long lines by default, which would break the rows."""
    return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(text)}</pre>'
