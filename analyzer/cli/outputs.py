"""Refuse a file that cannot be written, or must not be, before any work is done."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from analyzer.cli.settings import Setting
from analyzer.errors import AnalysisError
from analyzer.render.formats import format_among
from analyzer.render.plot import IMAGES, require_matplotlib

# What transformers saves beside a config.json.
_COMPANIONS = re.compile(r"(.*config|.*\.index|tokenizer|vocab|.*_tokens(_map)?)\.json|merges\.txt|vocab\.txt")
_LARGEST_CONFIG = 2**24  # bytes


def check_outputs(
    paths: Iterable[str],
    formats: Collection[str],
    models: Sequence[str],
    settings: Sequence[Setting] | None,
    *,
    gpus: Sequence[str] = (),
) -> None:
    for path in paths:
        if format_among(path, formats) in IMAGES:
            require_matplotlib()
        folder = os.path.dirname(os.path.expanduser(path))
        if folder and not os.path.isdir(folder):
            raise AnalysisError(f"cannot write {path!r}: the directory {folder!r} does not exist; create it first")
        _refuse_unwritable(path)
        protect_models(path, models, settings)
        protect_gpus(path, gpus)


def _refuse_unwritable(path: str) -> None:
    target = os.path.realpath(os.path.expanduser(path))
    if os.path.isdir(target):
        raise AnalysisError(f"cannot write {path!r}: it is a directory; name a file")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise AnalysisError(f"cannot write {path!r}: the file is read-only")


def protect_gpus(path: str, gpus: Sequence[str]) -> None:
    target = os.path.expanduser(path)
    if os.path.isfile(target) and any(_same(os.path.expanduser(gpu), target) for gpu in gpus):
        raise AnalysisError(f"cannot write {path!r}: that would overwrite the file of --gpu; choose another name")


def protect_models(path: str, models: Sequence[str], settings: Sequence[Setting] | None) -> None:
    """Refuse a ``path`` that is a file of one of the ``models``, by whatever spelling or link."""
    target = os.path.realpath(os.path.expanduser(path))
    if not os.path.isfile(target):
        return
    own = [file for model in models for file in _files_of(model)]
    own += [os.path.expanduser(value) for _, value in settings or () if isinstance(value, str)]
    # Which files a factory reads, or the hub's cache holds, cannot be told from MODEL; their kind can.
    if target.endswith(".py") or _is_config(target) or any(_same(file, target) for file in own):
        raise AnalysisError(f"cannot write {path!r}: that would overwrite a model's own file; choose another name")


def _files_of(model: str) -> Iterator[str]:
    location = os.path.expanduser(model[3:].strip() if model.lower().startswith("hf:") else model)
    yield location
    folder = (os.path.dirname(location) or ".") if os.path.basename(location) == "config.json" else location
    if os.path.isdir(folder):
        yield from (os.path.join(folder, name) for name in os.listdir(folder) if _COMPANIONS.fullmatch(name))


def _same(file: str, target: str) -> bool:
    return os.path.exists(file) and os.path.samefile(file, target)


def _is_config(file: str) -> bool:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        data = json.loads(Path(file).read_bytes()) if os.path.getsize(file) <= _LARGEST_CONFIG else None
        return isinstance(data, dict) and "model_type" in data
    return False
