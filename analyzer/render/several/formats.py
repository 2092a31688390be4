"""The table as plain text, Markdown, LaTeX and HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence

from analyzer.render.latex import PACKAGES_NEEDED, fitted_tabular, in_pages, latex_text
from analyzer.render.several.choices import Choices
from analyzer.render.several.layout import Cell, Layout, Signs, lay_out
from analyzer.render.several.rows import Row
from analyzer.render.sheet import (
    Sheet,
    markdown_inline,
    markdown_pipes,
    markdown_text,
    natural_width,
    text_paragraph,
    text_sheet,
)
from analyzer.render.text import printable

_FEW_COLUMNS = 4
_TYPESET = Signs("\N{MULTIPLICATION SIGN}", "\N{GREATER-THAN OR EQUAL TO}", "Bold")


def _marked(cell: Cell) -> str:
    return f"{cell.text} [{cell.marks}]" if cell.marks else cell.text


def _plain_notes(layout: Layout) -> list[str]:
    return [f"[{letter}] {text}" if letter else text for letter, text in layout.notes]


def as_text(rows: Sequence[Row], choices: Choices, width: int | None) -> str:
    layout = lay_out(rows, choices, Signs("x", ">=", "A star"))
    columns = []
    for cells in zip(*layout.rows):
        room = " " * any(cell.is_best for cell in cells)  # so that the digits line up beside a star
        columns.append([_marked(cell) + ("*" if cell.is_best else room) for cell in cells])
    sheet = Sheet(layout.headings, list(zip(*columns)), layout.align)
    header = [layout.headings] if width is None or natural_width(sheet) <= width else layout.header_lines
    sheet = sheet._replace(header=header[0], rows=[*header[1:], *sheet.rows])
    table = text_sheet(sheet, width=width, header_lines=len(header))
    notes = "\n".join(text_paragraph(note, width=width) for note in _plain_notes(layout))
    return "\n\n".join(filter(None, [table, text_paragraph(layout.caption, width=width), notes]))


def as_markdown(rows: Sequence[Row], choices: Choices) -> str:
    layout = lay_out(rows, choices, _TYPESET._replace(times="x"))
    cells = [[f"**{c.text}**" if c.is_best else markdown_inline(_marked(c)) for c in row] for row in layout.rows]
    table = markdown_pipes(Sheet(layout.headings, cells, layout.align))
    return "\n\n".join([table, *map(markdown_text, [layout.caption, *_plain_notes(layout)])]) + "\n"


def as_latex(rows: Sequence[Row], choices: Choices) -> str:
    """A float with its caption and label. A float cannot break across pages, so a long table becomes several."""
    layout = lay_out(rows, choices, _TYPESET)
    header = [" & ".join(map(latex_text, line)) + r" \\" for line in layout.header_lines]
    pages = in_pages([" & ".join(map(_latex_cell, row)) + r" \\" for row in layout.rows])
    notes = [rf"\noindent {_superscript(letter)}{latex_text(text)}\par" for letter, text in layout.notes]
    narrower = r"\setlength{\tabcolsep}{4pt}" if len(layout.align) > _FEW_COLUMNS else ""
    lines = [PACKAGES_NEEDED]
    for number, body in enumerate(pages, 1):
        lines += [r"\begin{table}[htbp]", r"\centering"]
        if number == 1:
            lines += [rf"\caption{{{latex_text(layout.caption)}}}", rf"\label{{{choices.label or 'tab:models'}}}"]
        else:
            lines.append(r"\tablename~\thetable, continued.\par")
        lines += [r"\medskip\small" + narrower, *fitted_tabular(layout.align, header, body)]
        if notes and number == len(pages):
            lines += [r"\footnotesize\raggedright", *notes]
        lines.append(r"\end{table}")
    return "\n".join([*lines, ""])


def _latex_cell(cell: Cell) -> str:
    text = "--" if cell.text == "-" else latex_text(cell.text)
    return (rf"\textbf{{{text}}}" if cell.is_best else text) + _superscript(cell.marks)


def _superscript(letters: str) -> str:
    return rf"\textsuperscript{{{letters}}}" if letters else ""


def as_html(rows: Sequence[Row], choices: Choices) -> str:
    layout = lay_out(rows, choices, _TYPESET)

    def line(tag: str, cells: Sequence[Cell]) -> str:
        sides = ("left" if side == "l" else "right" for side in layout.align)
        inner = (f'<{tag} style="text-align: {side}">{_html_cell(cell)}</{tag}>' for side, cell in zip(sides, cells))
        return f"<tr>{''.join(inner)}</tr>"

    notes = [f"{f'<sup>{letter}</sup> ' if letter else ''}{_html_text(text)}" for letter, text in layout.notes]
    return "\n".join(
        [
            # These classes keep a notebook from reading the text between two dollar signs as mathematics.
            '<div class="tex2jax_ignore mathjax_ignore"><table>',
            f"<thead>{line('th', [Cell(heading) for heading in layout.headings])}</thead>",
            "<tbody>",
            *(line("td", row) for row in layout.rows),
            "</tbody></table>",
            f"<p>{'<br>'.join([_html_text(layout.caption), *notes])}</p></div>",
        ]
    )


def _html_cell(cell: Cell) -> str:
    text = _html_text(cell.text)
    return (f"<b>{text}</b>" if cell.is_best else text) + (f"<sup>{cell.marks}</sup>" if cell.marks else "")


def _html_text(text: str) -> str:
    return html.escape(printable(text))
