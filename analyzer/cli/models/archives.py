"""Files that hold a whole model: TorchScript, and ``torch.export``'s .pt2. Their kind is read from their content."""

from __future__ import annotations

import contextlib
import io
import json
import pickletools
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import torch

from analyzer.cli.models.factory import examples_of
from analyzer.cli.models.relocation import absent_devices, write_for_cpu
from analyzer.cli.models.source import GIVEN_VALUES, Built, Source
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError

_USE_A_FACTORY = "write a function that returns the model, and pass file.py:function"
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".npz", ".gguf", ".tar")
# An ONNX file is a protocol buffer: its first field is a small version, and the producer or the graph comes next.
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]")
_HEAD = 2**20  # bytes that are read to tell a file's kind


def archive(name: str, path: Path) -> Source:
    members: list[str] = []
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as contents:
                members = contents.namelist()
                if pickles := [member for member in members if PurePosixPath(member).name == "data.pkl"]:
                    with contents.open(pickles[0]) as pickle:
                        head = pickle.read(_HEAD)
        except zipfile.BadZipFile as error:
            raise AnalysisError(f"{name} is a damaged or incomplete archive; save or copy it again") from error
    names = {PurePosixPath(member).name for member in members}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return Exported(name, path)
    if "constants.pkl" in names:
        return TorchScript(name, path)
    if path.suffix.lower() in (".onnx", ".ort") or (_ONNX.match(head) and path.suffix != ".safetensors"):
        raise AnalysisError(
            f"{name} is an ONNX file, which is not supported; name the PyTorch model that it came from, as a "
            "TorchScript file, a .pt2, a config.json, or file.py:function"
        )
    if _pickles_a_module(head):
        raise AnalysisError(
            f"{name} holds a whole pickled model, which is not unpickled, since that can run any code; if you trust "
            "it, return the model from torch.load(..., weights_only=False) in a function, and pass file.py:function"
        )
    if "data.pkl" in names or path.suffix.lower() in _WEIGHT_SUFFIXES:
        raise AnalysisError(
            f"{name} is a state_dict or checkpoint, which does not hold the model's code and is not unpickled; "
            f"{_USE_A_FACTORY} (weights do not change the counts)"
        )
    raise AnalysisError(f"{name} is not a TorchScript file, a .pt2, a config.json or a saved report; {_USE_A_FACTORY}")


def _pickles_a_module(data: bytes) -> bool:
    """Whether a pickle sets the attributes of an ``nn.Module``. Its instructions are listed, and none is run."""
    stream = io.BytesIO(data)
    with contextlib.suppress(ValueError):  # no pickle, or the end of what was read
        while data.startswith(b"\x80", stream.tell()):  # torch's older format is several in a row
            if any(argument == "_parameters" for _, argument, _ in pickletools.genops(stream)):
                return True
    return False


class _Stored(Source):
    stored = True
    values_note = GIVEN_VALUES

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        self._path = path

    def build(self, request: Request) -> Built:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about torch's own plans for these formats
                return self.read()
        except AnalysisError:
            raise
        except Exception as error:
            raise AnalysisError(
                f"torch {torch.__version__} cannot load {self.name} ({error}); save it again, or {_USE_A_FACTORY}"
            ) from error

    def read(self) -> Built:
        raise NotImplementedError


class TorchScript(_Stored):
    def read(self) -> Built:
        return Built(torch.jit.load(str(self._path), map_location="cpu"))


class Exported(_Stored):
    advice = "An exported program takes only the shapes that it was exported for; export it again with dynamic_shapes"

    def read(self) -> Built:
        with self._path.open("rb") as file, zipfile.ZipFile(file) as contents:
            pickles = list(_risky_members(contents))
            for member in pickles:
                if not _only_tensors(contents.read(member)):
                    raise AnalysisError(
                        f"{self.name} holds pickled objects or compiled code ({member}), which loading it would run; "
                        "if you trust it, return torch.export.load(...) from a function, and pass file.py:function"
                    )
            if absent := absent_devices(contents):
                self.note(f"was exported on {' and '.join(absent)}, which this machine lacks, and is loaded on the CPU")
                with tempfile.TemporaryFile() as rewritten:
                    write_for_cpu(contents, pickles, rewritten)
                    return _loaded(rewritten)
            return _loaded(file)


def _loaded(file: IO[bytes]) -> Built:
    """From a file, since torch insists on the suffix of a path."""
    file.seek(0)
    program = torch.export.load(file)
    return Built(program, examples_of(program))


def _risky_members(contents: zipfile.ZipFile) -> Iterator[str]:
    """What ``torch.export.load`` may hand to the unrestricted unpickler, or to the dynamic linker."""
    for member in contents.namelist():
        path = PurePosixPath(member)
        if path.name.endswith(("_weights_config.json", "_constants_config.json")):
            payloads = json.loads(contents.read(member))["config"].values()
            pickled = (p for p in payloads if p["use_pickle"] or "_obj_" in p["path_name"])
            yield from (str(path.parent / payload["path_name"]) for payload in pickled)
        elif (
            path.suffix == ".pt"
            or "aotinductor" in path.parts
            or path.name in ("serialized_state_dict.json", "serialized_constants.json")
        ) and not member.endswith("/"):
            yield member


def _only_tensors(data: bytes) -> bool:
    try:
        return not data or torch.load(io.BytesIO(data), map_location="meta", weights_only=True) is not None
    except Exception:
        return False
