"""The configs of a diffusers checkpoint, in a folder or on the hub. No other kind of file is ever asked for."""

from __future__ import annotations

import importlib
import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from analyzer.cli.models.hf_hub import Address, parse_address
from analyzer.errors import AnalysisError

INDEX, CONFIG, CLASS = "model_index.json", "config.json", "_class_name"


class Checkpoint:
    """``main`` is the name of the file that says what it is: a pipeline's index, or a model's config."""

    def __init__(self, home: Path | Address, main: str) -> None:
        self._home, self.main, self.is_local = home, main, isinstance(home, Path)

    @property
    def is_pipeline(self) -> bool:
        fields = self.read(self.main) or {}
        return self.main == INDEX or "Pipeline" in str(fields.get(CLASS))

    def path(self, name: str) -> Path | None:
        """Where that file is on this machine, or None if the checkpoint has none."""
        if isinstance(self._home, Path):
            return self._home / name if (self._home / name).is_file() else None
        hub, errors = (importlib.import_module(f"huggingface_hub{part}") for part in ("", ".errors"))
        inside = str(PurePosixPath(self._home.subfolder, name))
        try:
            return Path(hub.hf_hub_download(self._home.id, inside, revision=self._home.revision))
        except errors.EntryNotFoundError:  # offline too, where the cache lacks it
            return None
        except Exception as error:
            said = str(error).strip().partition("\n")[0]
            raise AnalysisError(f"cannot fetch {inside} of {self._home.id} ({said})") from error

    def read(self, name: str) -> dict[str, Any] | None:
        if (file := self.path(name)) is None:
            return None
        try:
            fields = json.loads(file.read_bytes())  # as bytes, any encoding of JSON is read, with its byte order mark
        except (ValueError, RecursionError) as error:
            raise AnalysisError(f"cannot read {file} (it is not JSON: {error}); correct it") from error
        if not isinstance(fields, dict):
            raise AnalysisError(f"cannot read {file} (it has no fields); correct it")
        return fields


def on_disk(location: str) -> Checkpoint | None:
    """None if this is no folder or config of diffusers'."""
    path = Path(location).expanduser()
    if path.is_dir():
        return _found_in(path)
    if path.suffix.lower() == ".json" and path.is_file():
        return Checkpoint(path.parent, INDEX) if path.name == INDEX else _if_diffusers(path.parent, path.name)
    return None


def on_hub(location: str, revision: str | None) -> Checkpoint | None:
    """None also if the hub cannot be asked."""
    if location[0] not in "./~" and not Path(location).exists():
        with suppress(AnalysisError, ImportError):
            return _found_in(parse_address(location, revision))
    return None


def _found_in(home: Path | Address) -> Checkpoint | None:
    pipeline = Checkpoint(home, INDEX)
    return pipeline if pipeline.path(INDEX) else _if_diffusers(home, CONFIG)


def _if_diffusers(home: Path | Address, name: str) -> Checkpoint | None:
    checkpoint = Checkpoint(home, name)
    with suppress(AnalysisError):  # what is wrong with the file is for the reader of transformers' configs to say
        fields = checkpoint.read(name) or {}
        if CLASS in fields and "model_type" not in fields:
            return checkpoint
    return None
