"""Rewrite a .pt2 for the CPU, since ``torch.export.load`` has no ``map_location``."""

from __future__ import annotations

import io
import json
import shutil
import zipfile
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import IO, Any

import torch

_EVERYWHERE = ("cpu", "meta")


def absent_devices(contents: zipfile.ZipFile) -> list[str]:
    """The devices that the program names and this machine lacks."""
    named: set[torch.device] = set()
    for member in filter(_names_devices, contents.namelist()):
        _read_json(contents, member, named.add)
    return sorted(str(device) for device in named if not _is_here(device))


def write_for_cpu(contents: zipfile.ZipFile, pickles: Collection[str], file: IO[bytes]) -> None:
    """Copy the archive with the CPU for every other device: in the graph, the weights and the example inputs.

    The members that are ``pickles`` are read by the restricted unpickler.
    """
    with zipfile.ZipFile(file, "w") as rewritten:
        for member in dict.fromkeys(contents.namelist()):
            if member in pickles:
                rewritten.writestr(member, _pickled_on_cpu(contents.read(member)))
            elif _names_devices(member):
                document = _read_json(contents, member, lambda _: {"type": "cpu", "index": None})
                rewritten.writestr(member, json.dumps(document))
            else:  # such as a weight's bytes, which can be too many to hold twice
                with contents.open(member) as source, rewritten.open(member, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


def _names_devices(member: str) -> bool:
    """Whether a member is a graph, or a list of weights or constants."""
    path = PurePosixPath(member)
    if path.parent.name in ("weights", "constants"):
        return path.name.endswith("_config.json")
    return path.name == "serialized_exported_program.json" or (path.parent.name, path.suffix) == ("models", ".json")


def _read_json(contents: zipfile.ZipFile, member: str, replace: Callable[[torch.device], Any]) -> Any:
    """A member's JSON, with what ``replace`` gives for each accelerator in it."""

    def convert(record: dict[str, Any]) -> Any:
        if record.keys() == {"type", "index"} and record["type"] not in _EVERYWHERE:
            return replace(torch.device(record["type"], record["index"]))
        return record

    return json.loads(contents.read(member), object_hook=convert)


def _is_here(device: torch.device) -> bool:
    backend: Any = getattr(torch, device.type, None)
    return hasattr(backend, "device_count") and (device.index or 0) < backend.device_count()


def _pickled_on_cpu(data: bytes) -> bytes:
    if not data:
        return data
    saved = io.BytesIO()
    torch.save(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True), saved)
    return saved.getvalue()
