import html
import re

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from analyzer.render.sheet import Sheet, markdown_sheet, markdown_text, natural_width, text_paragraph, text_sheet
from analyzer.render.text import printable
from tests.render.samples import AWKWARD_NAMES

LONG = "a_name_that_is_forty_characters_long_abc"
SHEET = Sheet(
    ["Name", "Type", "One", "Two"],
    [["x", "Linear", "1,234,567", "89"], [LONG, "Conv2d", "7", "7,654,321"]],
    "llrr",
    spare=[1],
)
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def test_a_narrow_terminal_loses_spare_columns_first():
    assert natural_width(SHEET) == 40 + 2 + 9 + 2 + 9
    assert "Linear" in text_sheet(SHEET, width=62 + 2 + 6)
    assert text_sheet(SHEET, width=69).splitlines()[-1].split() == [LONG, "7", "7,654,321"]


def test_then_a_long_name_gets_its_own_line():
    assert text_sheet(SHEET, width=50).splitlines()[-2:] == [LONG, " " * 38 + "7  7,654,321"]


def test_then_columns_move_to_a_second_table():
    first, second = text_sheet(SHEET, width=40).split("\n\n")
    assert (first.split()[:2], second.split()[:2]) == (["Name", "One"], ["Name", "Two"])


@pytest.mark.parametrize("width", [1, 10, 40, 45, 46, 61, 62, 200])
def test_nothing_is_cut_at_any_width(width):
    text = text_sheet(SHEET, width=width)
    assert {LONG, "1,234,567", "89", "7", "7,654,321"} <= set(text.split())
    assert max(map(len, text.splitlines())) <= max(width, 40)


def test_wide_and_control_characters_keep_columns_straight():
    lines = text_sheet(Sheet(["Name", "N"], [[name, "1"] for name in AWKWARD_NAMES], "lr")).split("\n")
    assert len(lines) == 2 + len(AWKWARD_NAMES)
    assert len(set(map(cell_len, lines))) == 1
    assert all(line.isprintable() for line in lines)


def test_a_paragraph_keeps_a_number_with_its_unit():
    assert text_paragraph("saved 896.9 MiB on int64[1, 128]", width=12) == "saved\n  896.9 MiB\n  on\n  int64[1, 128]"


def test_a_markdown_parser_reads_the_cells_back():
    names = [name.strip() for name in AWKWARD_NAMES] + ["q_proj", "__init__", "~~x~~", "ends\\"]
    parsed = MARKDOWN.render(markdown_sheet(Sheet(["Name", "N"], [[name, "<0.1%"] for name in names], "lr")))
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", parsed)
    assert list(map(html.unescape, cells)) == [cell for name in names for cell in (printable(name), "<0.1%")]


@pytest.mark.parametrize("text", [*AWKWARD_NAMES, "# a", "- a", "1. a", "2) a", "> a", "---", "    code", "1.5 GiB"])
def test_a_markdown_parser_reads_a_paragraph_back(text):
    inside = re.fullmatch(r"<p>([^<]*)</p>\n", MARKDOWN.render(markdown_text(text)))
    assert html.unescape(inside[1]) == printable(text).strip()
