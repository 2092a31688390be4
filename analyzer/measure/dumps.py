"""``dump_activations``: the outputs of chosen layers, written as they are made."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer.errors import AnalysisError
from analyzer.files import document
from analyzer.files.atomic import write_atomically
from analyzer.measure.outputs import snapshot, summarise
from analyzer.measure.selection import choose_layers
from analyzer.measure.stage import Stage
from analyzer.trace.interrupts import held_interrupts
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.torch_internals.modes import unrecorded

_FORMAT, _VERSION = "flop-analyzer activations", 1
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]|\.(?=\.)")
_NAME_LENGTH = 100


def dump_activations(
    model: Any,
    inputs: Any,
    directory: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    *,
    layers: Any = (nn.Linear, nn.Conv2d),
) -> dict[str, Any]:
    """Write what each chosen layer returns, one file per call, and an ``index.json``, whose contents are returned.

    >>> import tempfile, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.ReLU(inplace=True))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     (entry,) = dump_activations(model, torch.ones(3, 7), directory)["entries"]
    ...     entry["module"], torch.load(f"{directory}/{entry['file']}", weights_only=True).shape
    ('0', torch.Size([3, 5]))

    Args:
        model: an ``nn.Module`` with real weights. It is left as it was.
        inputs: a tuple of positional arguments; anything else is one argument.
        directory: a new or empty directory.
        kwargs: keyword arguments.
        layers: classes, class names, and patterns for module names (``"layer1.*.conv?"``, or compiled with ``re``).
    """
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise AnalysisError(f"directory must be a path, not {directory!r}")
    folder = Path(directory).expanduser().absolute()
    stage = Stage(model, inputs, kwargs)
    writer = _Writer(stage, folder, choose_layers(stage.originals[0], stage.originals, layers))
    _claim(folder)
    writer.write_index(complete=False)  # which is what stays if the process is killed
    try:
        with suppress(AnalysisError):  # the pass below fails in the same place, and keeps what came before it
            stage.rehearse()
        with stage.ready(writer.listen) as forward:
            forward()
        writer.check()
    except BaseException:
        with suppress(AnalysisError, OSError):  # on a full disk the first cause is the one to report
            writer.write_index(complete=False)
        writer.check()
        raise
    index = writer.write_index(complete=True)
    if not index["entries"]:
        warnings.warn(
            f"Nothing was dumped: the chosen modules, such as {index['missing'][0]!r}, were not called, returned no "
            "tensor, or are inside TorchScript or an exported graph.",
            stacklevel=2,
        )
    return index


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.listdir(folder):
            raise AnalysisError(f"{str(folder)!r} is not empty, and nothing is ever overwritten; choose a new one")
        (folder / "index.json").touch(exist_ok=False)  # of two dumps that start at once, one fails here
    except OSError as error:
        raise AnalysisError(f"cannot use {str(folder)!r} as a directory: {error.strerror or error}") from error


class _Writer:
    def __init__(self, stage: Stage, folder: Path, chosen: set[int]) -> None:
        self._modules, self._folder, self._chosen = stage.modules, folder, chosen
        self._calls: Counter[int] = Counter()
        self._open: dict[int, int] = {}  # call -> its number among its module's
        self._entries: list[dict[str, Any]] = []
        self._files = 0
        self._failure: tuple[int, Exception] | None = None

    def listen(self, scopes: Scopes) -> _Writer:
        self._scopes = scopes
        return self

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        module = self._scopes.calls[call].module
        if module in self._chosen:
            self._open[call] = self._calls[module]
            self._calls[module] += 1

    def left(self, call: int, output: Any) -> None:
        if call in self._open and self._failure is None:
            module = self._scopes.calls[call].module
            try:
                with unrecorded(), held_interrupts():  # torch.save, once interrupted, can abort the process
                    self._write(self._modules[module].name, self._open.pop(call), output)
            except Exception as error:
                self._failure = module, error  # kept, since the model may catch it
                raise

    def check(self) -> None:
        if self._failure is not None:
            module, error = self._failure
            raise AnalysisError(
                f"the output of {self._modules[module].place} could not be written to {str(self._folder)!r}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def write_index(self, *, complete: bool) -> dict[str, Any]:
        written = {entry["module"] for entry in self._entries}
        names = (self._modules[module].name for module in sorted(self._chosen))
        index = {
            "format": _FORMAT,
            "version": _VERSION,
            "complete": complete,
            "entries": self._entries,
            "missing": [name for name in names if name not in written],
        }
        write_atomically(self._folder / "index.json", document.dumps(index))
        return index

    def _write(self, name: str, number: int, output: Any) -> None:
        # The leading number alone keeps files apart, whatever the names are and however the file system folds case.
        file = f"{self._files:05d}_{_UNSAFE.sub('_', name)[-_NAME_LENGTH:] or 'model'}_{number}.pt"
        entries: list[dict[str, Any]] = []
        source = {"module": name, "call": number, "file": file}
        copy = snapshot(output, lambda path, t: entries.append({**source, "path": list(path), **summarise(t)}))
        if entries:
            with open(self._folder / file, "xb") as stream:
                torch.save(copy, stream)
            self._files += 1
            self._entries += entries
