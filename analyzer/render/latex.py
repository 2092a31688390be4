"""A table as LaTeX to ``\\input`` into a paper. It is ASCII, and needs only the booktabs package."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterable, Sequence

from analyzer.render.sheet import Sheet
from analyzer.render.table import Table
from analyzer.render.text import printable

PACKAGES_NEEDED = r"% Needs \usepackage{booktabs}. With graphicx too, a table wider than the line is scaled to fit."
_ROWS_PER_TABULAR = 40  # a tabular cannot break across pages
_MINUS = re.compile(r"^-(?=\d)")  # LaTeX would set it as a hyphen
_SIGNS = ("geq", "leq", "approx", "pm", "cdot", "rightarrow", "uparrow", "downarrow")
_GREEK = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi omega
""".split()
_GREEK += "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega".split()  # LaTeX has no name for the others
_SPECIAL = {
    **{char: "\\" + char for char in "#$%&_"},
    "{": r"\textbraceleft{}",
    "}": r"\textbraceright{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",  # the default text font has a curly quote in this place
    "[": "{[}",  # at the start of a row these two would be read as options of the line break before
    "*": "{*}",
    **{char: rf"\{name}{{}}" for char, name in zip("ßøØæÆœŒłŁ", "ss o O ae AE oe OE l L".split())},
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    "\N{NO-BREAK SPACE}": "~",
    "\N{LEFT SINGLE QUOTATION MARK}": r"\textquoteleft{}",
    "\N{RIGHT SINGLE QUOTATION MARK}": r"\textquoteright{}",
    "“": r"\textquotedblleft{}",
    "”": r"\textquotedblright{}",
    "…": r"\dots{}",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MICRO SIGN}": r"$\mu$",
    **{char: rf"$\{name}$" for char, name in zip("≥≤≈±·→↑↓", _SIGNS)},
    **{char: f"$^{power}$" for char, power in zip("¹²³†‡", ("1", "2", "3", r"\dagger", r"\ddagger"))},
    **{html.unescape(f"&{name};"): rf"$\{name}$" for name in _GREEK},  # HTML has the same names for them
}
# Combining marks that every font encoding has.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc"))
# Shrinks a table that is wider than the line, where graphicx is loaded.
_PLACE = (
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\copy0}}\fi\fi"
    r"\noindent\usebox0\par\medskip"
)


def latex_text(text: str) -> str:
    r"""Text that pdflatex prints as it is. A character that its default fonts lack is given by its code point.

    >>> print(latex_text("q_proj 5% é 层"))
    q\_proj 5\% \'{e} {[}U+5C42]
    """
    escaped = "".join(map(_character, unicodedata.normalize("NFC", printable(text))))
    return escaped.replace("--", "-{}-").replace("--", "-{}-")  # twice, for the overlap in "---"


def _character(char: str) -> str:
    if char in _SPECIAL or char.isascii():
        return _SPECIAL.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(char):04X}]"


def as_latex(table: Table) -> str:
    figures = ", ".join(f"{name} {short}" for name, short, _ in table.headline.rows)
    return latex_document([f"{table.title}: {figures}.", table.body], table.remarks)


def latex_document(blocks: Iterable[str | Sheet], remarks: Iterable[str]) -> str:
    """Paragraphs and tables in their order, and then the remarks in small print."""
    lines = [PACKAGES_NEEDED, r"\begingroup\small\raggedright"]
    for block in blocks:
        lines += [rf"\noindent {latex_text(block)}\par\medskip"] if isinstance(block, str) else _tabulars(block)
    lines += [rf"{{\footnotesize\noindent {latex_text(remark)}\par}}" for remark in remarks]
    return "\n".join([*lines, r"\endgroup", ""])


def _tabulars(sheet: Sheet) -> list[str]:
    pages = in_pages(list(map(_row, sheet.rows)))
    return [line for body in pages for line in fitted_tabular(sheet.align, [_row(sheet.header)], body)]


def in_pages(rows: Sequence[str]) -> list[Sequence[str]]:
    return [rows[start : start + _ROWS_PER_TABULAR] for start in range(0, len(rows), _ROWS_PER_TABULAR)]


def fitted_tabular(align: str, header: Sequence[str], body: Sequence[str]) -> list[str]:
    """The lines of one tabular, from rows that are LaTeX already."""
    opening = [r"\sbox0{%", rf"\begin{{tabular}}{{{align}}}", r"\toprule"]
    return [*opening, *header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", _PLACE]


def _row(cells: Sequence[str]) -> str:
    label = cells[0].lstrip(" ")
    indent = (len(cells[0]) - len(label)) // 2
    figures = (_MINUS.sub("$-$", latex_text(cell)) for cell in cells[1:])
    return (rf"\hspace*{{{indent}em}}" if indent else "") + " & ".join([latex_text(label), *figures]) + r" \\"
