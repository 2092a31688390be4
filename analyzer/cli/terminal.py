"""What the subcommands share about the terminal: exit statuses, and one-line messages."""

from __future__ import annotations

import shutil
import sys

from analyzer.render.text import printable

PROGRAM = "flop-analyzer"
FAILED, BAD_INPUT = 1, 2
_LONGEST_MESSAGE = 900


def tell(message: str) -> None:
    print(f"{PROGRAM}: {printable(one_line(message))}", file=sys.stderr)


def one_line(message: str) -> str:
    """Libraries raise whole pages at times; the start has the cause, and our advice is last."""
    line = " ".join(filter(None, (part.strip() for part in message.splitlines())))
    if len(line) > _LONGEST_MESSAGE:
        line = f"{line[: _LONGEST_MESSAGE * 2 // 3]} ... {line[-_LONGEST_MESSAGE // 3 :]}"
    return line


def exit_cause(error: SystemExit) -> str:
    return f"the model's code called sys.exit({'' if error.code is None else repr(error.code)})"


def width() -> int:
    """The room for a table: COLUMNS, or the terminal's, or what a Report prints at by default."""
    return shutil.get_terminal_size((100, 24)).columns
