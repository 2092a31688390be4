"""What a report calls its model. Reports are passed around, so they hold no private folder and no secret."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from analyzer.cli.settings import Setting

_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")
_SECRET = re.compile(r"token|secret|password|(^|_)key$", re.I)


def public_name(name: str) -> str:
    """MODEL as it was typed, less the folders of an absolute path.

    >>> [public_name(name) for name in ("nets/a.py:build", "/home/me/a.py:build", "hf:/data/llama/config.json")]
    ['nets/a.py:build', 'a.py:build', 'hf:llama/config.json']
    """
    prefix, location = (name[:3], name[3:].strip()) if name.lower().startswith("hf:") else ("", name)
    if not _ABSOLUTE.match(location):
        return name
    path = PureWindowsPath(location)  # it splits at either kind of slash
    folder = path.parent.name if path.name == "config.json" else ""  # that name alone would say nothing
    return prefix + (f"{folder}/{path.name}" if folder not in ("", "~", Path.home().name) else path.name)


def public_settings(settings: Iterable[Setting]) -> str:
    return ", ".join(f"{name}={_public(name, value)!r}" for name, value in settings)


def _public(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(str(key), item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_public(name, item) for item in value)
    if isinstance(value, str):
        return "..." if _SECRET.search(name) else public_name(value)
    return value
