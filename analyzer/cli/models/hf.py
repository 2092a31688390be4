"""A transformers model, from its config alone."""

from __future__ import annotations

import codecs
import copy
import re
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from analyzer.cli.models.hf_inputs import inputs_for
from analyzer.cli.models.source import Built, Source, image_size, require
from analyzer.cli.models.tensors import Arguments, Maker
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError

_REMOTE = "needs code from outside transformers, which is never run; build it in a function, and pass file.py:function"
_HUB_PAGE = re.compile(r"^https://(?:huggingface|hf)\.co/([\w.-]+(?:/[\w.-]+)?)/?$")


class Transformers(Source):
    def __init__(self, name: str, location: str) -> None:
        super().__init__(name)
        location = _HUB_PAGE.sub(r"\1", location)
        self._library = require("transformers", "hf", name)
        with self._quiet():
            self._config = self._read(location)
            self._class = self._pick_class()
        if getattr(self._config, "quantization_config", None):
            self.note("is built unquantized: the counts are the same, but its memory is larger")

    def variant(self, request: Request) -> Hashable:
        return image_size(request)

    def build(self, request: Request) -> Built:
        config = copy.deepcopy(self._config)
        saved = config.to_dict()
        dtype = getattr(torch, request.dtype or str(saved.get("dtype") or saved.get("torch_dtype") or "float32"))
        dtype = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
        size = image_size(request)
        for part in _parts(config):
            setattr(part, "dtype" if hasattr(part, "dtype") else "torch_dtype", dtype)
            if getattr(part, "use_pretrained_backbone", False):
                part.use_pretrained_backbone = False  # or its weights would be downloaded
            if size and getattr(part, "image_size", None):
                square = isinstance(part.image_size, int) and size[0] == size[1]
                part.image_size = size[0] if square else list(size)
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with self._quiet():
                return Built(self._class(config))
        finally:
            torch.set_default_dtype(before)

    def cast(self, model: Any, dtype: Any) -> None:
        """It was built in that dtype, and keeps in float32 what transformers does."""

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        return inputs_for(self, built.model, request, maker)

    def title(self, model: Any) -> str:
        return f"{self.name} ({type(model).__name__}, {str(model.dtype).removeprefix('torch.')})"

    def _read(self, location: str) -> Any:
        path = Path(location).expanduser()
        file = path / "config.json" if path.is_dir() else path
        if not file.is_file() and (path.is_dir() or location.endswith(".json") or location[0] in "./~"):
            raise AnalysisError(f"no file named {str(file)!r}; name a config.json, its folder, or a hub id")
        if file.is_file() and file.suffix.lower() != ".json":
            raise AnalysisError(f"{location} is not a config; name the config.json beside it")
        try:
            with tempfile.TemporaryDirectory() as folder:
                if file.is_file():  # transformers cannot read the byte order mark that some editors add
                    Path(folder, "config.json").write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
                where = folder if file.is_file() else location
                return self._library.AutoConfig.from_pretrained(where, trust_remote_code=False)
        except Exception as error:
            said = str(error).replace(folder, location)
            if "trust_remote_code" in said:
                raise AnalysisError(f"{self.name} {_REMOTE}") from error
            first = re.split(r"(?<=[.!])\s|\n", said.strip())[0].rstrip(".")
            if "does not recognize this architecture" in said:
                advice = "upgrade transformers, or pass file.py:function"
            elif file.is_file():
                advice = "name the config.json of a transformers model"
            else:
                advice = "check the id and the connection (a gated model needs `hf auth login`), or name a config.json"
            raise AnalysisError(f"cannot read the config of {self.name} ({first}); {advice}") from error

    def _pick_class(self) -> type:
        library, config = self._library, self._config
        named = (getattr(config, "architectures", None) or [""])[0]
        found = getattr(library, named, None) if named else None
        if isinstance(found, type) and issubclass(found, library.PreTrainedModel):
            return found
        if named and getattr(config, "auto_map", None):
            raise AnalysisError(f"{self.name} {_REMOTE}")
        kind = type(config)
        mappings = [library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, library.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
        if kind not in library.MODEL_FOR_MASKED_LM_MAPPING:  # an encoder such as BERT has a causal head too
            mappings.append(library.MODEL_FOR_CAUSAL_LM_MAPPING)
        for mapping in (*mappings, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, library.MODEL_MAPPING):
            if kind in mapping:
                found = mapping[kind][0] if isinstance(mapping[kind], tuple) else mapping[kind]
                if named:
                    self.note(f"is counted as a {found.__name__}, since transformers has no class {named}")
                return found
        raise AnalysisError(f'the config of {self.name} names no class of transformers; add "architectures" to it')

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Its warnings are about loading and generating, which the command does not do."""
        logging = self._library.logging
        before = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(before)


def _parts(config: Any) -> Iterator[Any]:
    """A config and those inside it."""
    yield config
    for value in list(vars(config).values()):
        if hasattr(value, "model_type") and hasattr(value, "to_dict"):
            yield from _parts(value)
