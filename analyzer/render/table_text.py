"""The string that every ``table()`` returns."""

from __future__ import annotations

import codecs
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
        # A checkpoint may hold a table, so it is pickled as a plain string. torch.load refuses a call of str by
        # default but allows codecs.encode, and rot13 undoes itself.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def preformatted(text: str) -> str:
    """Text as HTML with its columns aligned. Notebooks wrap long lines by default, which would break the rows."""
    return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(text)}</pre>'
