"""Read the rows of ``flop-analyzer table``: each ``[NAME=]MODEL``, with any options of its own."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from analyzer.cli.names import public_name
from analyzer.errors import AnalysisError

_OWN_OPTIONS = re.compile(r"\s+(?=--[a-z])")
_SET_BY_INPUT = ("seq", "resolution", "images", "seconds", "frames")


class Entry(NamedTuple):
    name: str
    model: str
    own: dict[str, Any]  # the options that were given for this row alone

    def options(self, shared: argparse.Namespace) -> argparse.Namespace:
        """The row's own options take the place of the shared ones, and its own ``--input`` that of the shared sizes."""
        values = {**vars(shared), **dict.fromkeys(_SET_BY_INPUT if "input" in self.own else ()), **self.own}
        if "arg" in self.own:
            changed = {setting.name for setting in self.own["arg"]}
            values["arg"] = [
                *(setting for setting in shared.arg or () if setting.name not in changed),
                *self.own["arg"],
            ]
        return argparse.Namespace(**values)


class _OwnOptions(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnalysisError(message)


def read_entries(
    words: Sequence[str], names: Sequence[str] | None, add_options: Callable[[argparse.ArgumentParser], None]
) -> list[Entry]:
    """``names`` are the values of ``--names``, and ``add_options`` declares the options that a row may have."""
    parser = _OwnOptions(add_help=False, allow_abbrev=False)
    add_options(parser)
    entries = [_entry(word, parser) for word in words]
    if names:
        if any(entry.name for entry in entries):
            raise AnalysisError("rows are named both with NAME=MODEL and with --names; keep one")
        return [entry._replace(name=name) for entry, name in zip(entries, _listed(names, len(entries)))]
    models = {entry.model for entry in entries}
    are_distinct = len(set(map(public_name, models))) == len(models)
    return [e._replace(name=e.name or (public_name(e.model) if are_distinct else e.model)) for e in entries]


def _entry(word: str, parser: argparse.ArgumentParser) -> Entry:
    head, *rest = _OWN_OPTIONS.split(word.strip(), maxsplit=1)
    name, model = split_name(head)
    if not model:
        raise AnalysisError(f"{word!r} lacks a MODEL; write a row as MODEL or NAME=MODEL")
    lexer = shlex.shlex(" ".join(rest), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # a Windows path has backslashes
    try:
        given = vars(parser.parse_args(list(lexer)))
    except (AnalysisError, ValueError) as error:  # ValueError: a quote that is not closed
        raise AnalysisError(f"in the row {word!r}: {error}") from None
    return Entry(name, model, {option: value for option, value in given.items() if value != parser.get_default(option)})


def split_name(text: str) -> tuple[str, str]:
    """The name, or an empty one, and the MODEL. An equals sign in brackets or in a file's path separates nothing.

    >>> [split_name(text) for text in ("resnet50", "ViT-B/16=vit_b_16", "k=3=net.py:build(k=3)")]
    [('', 'resnet50'), ('ViT-B/16', 'vit_b_16'), ('k=3', 'net.py:build(k=3)')]
    """
    splits = [("", text)]
    for at, char in enumerate(text):
        name, model = text[:at], text[at + 1 :]
        if char == "=" and model.count("(") == model.count(")") and "://" not in name:
            splits.append((name.strip(), model.strip()))
    return next((split for split in splits if _is_on_disk(split[1])), splits[-1])


def _is_on_disk(model: str) -> bool:
    location = model[3:] if model.lower().startswith("hf:") else model
    return any(os.path.exists(os.path.expanduser(path)) for path in (location, location.partition(".py:")[0] + ".py"))


def _listed(given: Sequence[str], wanted: int) -> list[str]:
    """With one ``--names`` for each model, a comma is a part of its name."""
    names = given if len(given) == wanted else [name for text in given for name in text.removesuffix(",").split(",")]
    if len(names) != wanted or not all(name.strip() for name in names):
        count = sum(bool(name.strip()) for name in names)
        raise AnalysisError(
            f"--names gives {count} name{'s' * (count != 1)} for {wanted} model{'s' * (wanted != 1)}; "
            "give one for each, with commas between them"
        )
    return [name.strip() for name in names]
