import pytest
from rich import box
from rich.table import Table

from analyzer.render.grid import box_table, pipe_table
from analyzer.render.text import to_string


@pytest.mark.parametrize("title", ["", "short", "a title that is much wider than the table is"])
def test_box_is_what_rich_draws(title):
    header, rows = ["name", "n"], [["卷积层", "1"], ["  [bold]x", ""], [":smile:", " 0.5K"]]
    table = Table(*header, box=box.ASCII2, title=title)
    for row in rows:
        table.add_row(*row)
    assert box_table(header, rows, title=title) == to_string(table)


def test_pipes_and_line_breaks_stay_in_their_cell():
    assert pipe_table(["name", "n"], [["a|b", "12"], ["a\\|b", ""], ["a\nb", "3"]]).splitlines() == [
        r"| name   |   n |",
        r"|:-------|----:|",
        r"| a\|b   |  12 |",
        r"| a\\\|b |     |",
        r"| a\nb   |   3 |",
    ]
