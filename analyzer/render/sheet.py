"""A table of ready-made cells, drawn as plain text or as Markdown. Cells may hold users' text; it stays text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from analyzer.render.text import printable

_GAP = "  "
_NARROWEST_LABEL = 24
# An underscore between two letters or digits has no meaning in Markdown, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/(?=/)|(?<=www)\.")
_BEFORE_UNIT = re.compile(
    r"(?<=\d) (?=(?:[KMGTPE]i)?B\b|[mu]?s\b|[KMGTP]?FLOP/s)|(?<=\d,) (?=\d+[],])"
)  # or within a shape
_LIST_MARK = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)])(?=[-+= ]|$)")


class Sheet(NamedTuple):
    """The first column names the rows; leading spaces in it show nesting."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # "l" or "r" for each column
    spare: Sequence[int] = ()  # columns that a narrow terminal can do without, the least useful first


def text_sheet(sheet: Sheet, *, width: int | None = None, header_lines: int = 1) -> str:
    """Aligned columns under a rule, in ASCII; with a blank header, the rows alone.

    >>> print(text_sheet(Sheet(["Module", "MACs"], [["stem", "118M"], ["  conv", "7"]], "lr")))
    Module  MACs
    ------------
    stem    118M
      conv     7

    Nothing is ever cut to fit ``width``. Spare columns are dropped; then a long name gets a line to itself; then the
    columns that are left over go into another table below. ``header_lines`` rows stand above the rule.
    """
    cells = [list(map(printable, column)) for column in zip(sheet.header, *sheet.rows)]
    widths = [max(map(cell_len, column)) for column in cells]
    blocks = [list(range(1, len(cells)))]
    if width is not None:
        for spare in sheet.spare:
            if widths[0] + _span(blocks[0], widths) > width:
                blocks[0].remove(spare)
        blocks = _split(blocks[0], widths, width - min(widths[0], _NARROWEST_LABEL))
        room = width - max(_span(block, widths) for block in blocks)
        widths[0] = min(widths[0], max(room, cell_len(cells[0][0])))
    drawn = []
    for block in blocks:
        padded = [_pad(cells[column], widths[column], sheet.align[column]) for column in (0, *block)]
        lines = [_text_line(row, widths[0]) for row in zip(*padded)]
        head, body = lines[:header_lines], lines[header_lines:]
        rule = "-" * (widths[0] + _span(block, widths))
        drawn.append("\n".join([*head, rule, *body] if any(sheet.header) else body))
    return "\n\n".join(drawn)


def natural_width(sheet: Sheet) -> int:
    """The width that ``text_sheet`` needs for the columns that are not spare, with no name on a line to itself."""
    columns = enumerate(zip(sheet.header, *sheet.rows))
    widths = [max(cell_len(printable(cell)) for cell in cells) for at, cells in columns if at not in sheet.spare]
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def text_paragraph(text: str, *, width: int | None = None) -> str:
    """A note that goes with a table, wrapped between words only."""
    if width is None:
        return printable(text)
    tied = _BEFORE_UNIT.sub("\0", printable(text))
    lines = textwrap.fill(tied, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def _span(columns: Iterable[int], widths: Sequence[int]) -> int:
    return sum(len(_GAP) + widths[column] for column in columns)


def _split(columns: Sequence[int], widths: Sequence[int], room: int) -> list[list[int]]:
    blocks: list[list[int]] = [[]]
    for column in columns:
        if blocks[-1] and _span([*blocks[-1], column], widths) > room:
            blocks.append([])
        blocks[-1].append(column)
    return blocks


def _pad(column: Iterable[str], width: int, align: str) -> list[str]:
    if align == "r":
        return [" " * (width - cell_len(cell)) + cell for cell in column]
    return [cell + " " * (width - cell_len(cell)) for cell in column]


def _text_line(row: Sequence[str], label_width: int) -> str:
    if cell_len(row[0]) > label_width:
        return f"{row[0]}\n{_GAP.join([' ' * label_width, *row[1:]])}".rstrip()
    return _GAP.join(row).rstrip()


def markdown_sheet(sheet: Sheet) -> str:
    r"""A pipe table.

    >>> print(markdown_sheet(Sheet(["Module", "MACs"], [["a|b", "118M"]], "lr")))
    | Module | MACs |
    |:-------|-----:|
    | a\|b   | 118M |
    """
    escapes = [_markdown_cell if align == "l" else markdown_inline for align in sheet.align]
    header, *rows = ([escape(cell) for escape, cell in zip(escapes, row)] for row in (sheet.header, *sheet.rows))
    return markdown_pipes(Sheet(header, rows, sheet.align))


def markdown_pipes(sheet: Sheet) -> str:
    """A pipe table of cells that are Markdown already."""
    padded, rules = [], []
    for align, cells in zip(sheet.align, zip(sheet.header, *sheet.rows)):
        width = max(1, *map(cell_len, cells))
        padded.append(_pad(cells, width, align))
        rules.append("-" * (width + 1) + ":" if align == "r" else ":" + "-" * (width + 1))
    head, *body = (f"| {' | '.join(row)} |" for row in zip(*padded))
    return "\n".join([head, f"|{'|'.join(rules)}|", *body])


def markdown_text(text: str) -> str:
    r"""Text that Markdown shows as it is, on one line.

    >>> print(markdown_text("q_proj in <b>*x*"))
    q_proj in \<b\>\*x\*
    """
    return _LIST_MARK.sub(r"\1\\\2", markdown_inline(text.strip(" ")))


def markdown_inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _markdown_cell(cell: str) -> str:
    text = cell.lstrip(" ")
    return "&emsp;" * ((len(cell) - len(text) + 1) // 2) + markdown_inline(text)
