"""Read the rows of ``flop-analyzer table``: each ``[NAME=]MODEL``, with any options of its own."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from analyzer.cli.names import public_name, public_settings
from analyzer.errors import AnalysisError

_OWN_OPTIONS = re.compile(r"\s+(?=--[a-z])")
_SET_BY_INPUT = ("seq", "resolution", "images", "seconds", "frames")


class Entry(NamedTuple):
    name: str
    model: str
    own: dict[str, Any]  # the options that were given for this row alone
    own_text: str  # the same, for its name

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
    return [entry._replace(name=entry.name or _default_name(entry, entries)) for entry in entries]


def _default_name(entry: Entry, entries: Sequence[Entry]) -> str:
    """The MODEL without its folders. They stay, and the row's own options are added, where that tells rows apart."""
    name = public_name(entry.model)
    namesakes = [other for other in entries if other is not entry and public_name(other.model) == name]
    if any(other.model != entry.model for other in namesakes):
        name = entry.model
    return f"{name} {entry.own_text}".strip() if any(other.model == entry.model for other in namesakes) else name


def _entry(word: str, parser: argparse.ArgumentParser) -> Entry:
    head, *rest = _OWN_OPTIONS.split(word.strip(), maxsplit=1)
    name, model = split_name(head)
    if not model:
        raise AnalysisError(f"{word!r} lacks a MODEL; write a row as MODEL or NAME=MODEL")
    lexer = shlex.shlex(" ".join(rest), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # a Windows path has backslashes
    try:
        words = list(lexer)
        given = vars(parser.parse_args(words))
    except (AnalysisError, ValueError) as error:  # ValueError: a quote that is not closed
        raise AnalysisError(f"in the row {word!r}: {error}") from None
    own = {option: value for option, value in given.items() if value != parser.get_default(option)}
    return Entry(name, model, own, _public_text(words, own))


def _public_text(words: Sequence[str], own: dict[str, Any]) -> str:
    """The options as they were typed, less any folder or secret, since the table is passed around."""
    kept, option = [], ""
    for word in words:
        option = word.partition("=")[0] if word.startswith("--") else option
        kept += [] if option in ("--arg", "--gpu") else [word]  # the GPU has a column
    return " ".join([*kept, public_settings(own.get("arg", ()))])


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
