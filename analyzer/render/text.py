"""Text that is the same on every terminal, and harmless on all of them."""

from __future__ import annotations

import io
import unicodedata

from rich.console import Console, Group, RenderableType

_UNLIMITED = 1_000_000
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})  # controls, direction overrides, surrogates, line separators
_JOINERS = "\u200c\u200d"  # invisible too, but part of ordinary words and emoji


def printable(text: str) -> str:
    r"""A user's text on one line, with each character that a terminal would act on spelt as its escape.

    >>> print(printable("a\x1b[31m\nb"))
    a\x1b[31m\nb
    """
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in _UNSAFE and char not in _JOINERS
        else char
        for char in text
    )


def to_string(renderable: RenderableType, *, width: int = _UNLIMITED) -> str:
    r"""What rich draws, with no colour, markup or emoji codes, whatever the terminal and the environment are.

    >>> to_string("[bold]x :smile:")
    '[bold]x :smile:\n'
    """
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=width,
        height=1,  # with a width alone, rich still asks the terminal for its size
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        force_interactive=False,
        legacy_windows=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    console.print(Group(renderable))  # a bare Text would lose its justification
    return buffer.getvalue()
