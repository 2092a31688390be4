"""Rows of text as an ASCII box or a Markdown pipe table.

rich supplies the box and the widths of characters. Its Table lays out every cell as a paragraph, which for thousands
of rows takes longer than tracing the model, so the rows are joined here.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from rich.box import ASCII2
from rich.cells import cell_len
from rich.text import Text

from analyzer.render.text import printable, to_string

_NUMBER = re.compile(r" *-?\d+(\.\d+)?")
_PIPE = re.compile(r"(\\*)\|")


def box_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, title: str = "") -> str:
    """What rich's Table draws with the ASCII2 box when it has all the room it wants."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    padded = [width + 2 for width in widths]
    head, *body = (_line(row, widths, [False] * len(widths)) for row in cells)
    top = ASCII2.get_top(padded)
    heading = to_string(Text(printable(title), justify="center"), width=len(top)) if title else ""
    return heading + "\n".join([top, head, ASCII2.get_row(padded, "head"), *body, ASCII2.get_bottom(padded), ""])


def pipe_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, spaced like fvcore's: two spare places in each heading, and plain numbers to the right."""
    cells = [[_escape_pipes(printable(cell)) for cell in row] for row in (header, *rows)]
    widths, right = [], []
    for heading, *column in zip(*cells):
        widths.append(max(cell_len(heading) + 2, *map(cell_len, column)))
        right.append(any(column) and all(_NUMBER.fullmatch(cell) for cell in column if cell))
    rules = ("-" * (width + 1) + ":" if flush else ":" + "-" * (width + 1) for width, flush in zip(widths, right))
    head, *body = (_line(row, widths, right) for row in cells)
    return "\n".join([head, f"|{'|'.join(rules)}|", *body])


def _escape_pipes(cell: str) -> str:
    # Backslashes just before a pipe are doubled, or they would undo its escape.
    return _PIPE.sub(r"\1\1\\|", cell) if "|" in cell else cell


def _line(row: Sequence[str], widths: Sequence[int], right: Sequence[bool]) -> str:
    cells = []
    for cell, width, flush in zip(row, widths, right):
        room = " " * (width - cell_len(cell))
        cells.append(room + cell if flush else cell + room)
    return f"| {' | '.join(cells)} |"
