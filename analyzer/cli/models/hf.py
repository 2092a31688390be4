"""A transformers model, from its config alone."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from analyzer.cli.models.hf_config import REMOTE, ConfigFile, parts
from analyzer.cli.models.hf_dtypes import dtype_beside, keep_in_float32
from analyzer.cli.models.hf_generation import for_generate
from analyzer.cli.models.hf_hub import without_hub
from analyzer.cli.models.hf_images import has_image_processor
from analyzer.cli.models.hf_inputs import inputs_for
from analyzer.cli.models.hf_processors import read_processor_files
from analyzer.cli.models.hf_video import built_for_frames
from analyzer.cli.models.quiet import errors_only
from analyzer.cli.models.source import Built, Fit, Source, image_size, pair, require
from analyzer.cli.models.tensors import Arguments, Maker
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError
from analyzer.trace.torch_internals.objects import PYTREE_LOGGER

_INTERPOLATE = "interpolate_pos_encoding"


class Transformers(Source):
    takes = ("arg", "revision", "generate", "images", "seconds", "frames")

    def __init__(self, name: str, location: str, request: Request) -> None:
        super().__init__(name)
        self._library = require("transformers", "hf", name)
        with self._quiet():
            self._file = file = ConfigFile(self._library, name, location, request)
            self._class = self._pick_class(request)
            self._processor_files = read_processor_files(file.config, location, request)
        self._dtype = getattr(torch, request.dtype) if request.dtype else file.dtype or torch.float32
        if file.quantization and not (request.dtype or file.dtype):
            self._dtype = dtype_beside(file.quantization)
            self.note(f"is built in {_name_of(self._dtype)}, since its config is quantized and names no dtype")
        if not self._dtype.is_floating_point or self._dtype.itemsize == 1:
            self.note(f"is built in bfloat16, since torch's layers do not run in {_name_of(self._dtype)}")
            self._dtype = torch.bfloat16
        if file.config.model_type == "mra":
            self.note("has attention that runs only in a kernel from the hub, so its products are not counted")
        if file.dropped_kernels:
            self.note(f"is built with transformers' default kernels in place of {', '.join(file.dropped_kernels)}")

    def fits(self, request: Request) -> tuple[Fit, ...]:
        if has_image_processor(self._class, self._file.config, request):  # which resizes any image for the model
            return (Fit.AS_IT_IS,)
        size = image_size(request)
        if size is None or all(pair(part.image_size) == size for part in _sized(self._file.config)):
            return (Fit.AS_IT_IS,)
        on_request = _INTERPOLATE in inspect.signature(self._class.forward).parameters
        return Fit.AS_IT_IS, Fit.REBUILT, *([Fit.INTERPOLATED] if on_request else [])

    def variant(self, request: Request) -> Hashable:
        size = image_size(request) if self.fit is Fit.REBUILT else None
        return size, request.frames if built_for_frames(self._file.config) else None

    def build(self, request: Request) -> Built:
        config = copy.deepcopy(self._file.config)
        for part in parts(config):
            setattr(part, "dtype" if hasattr(part, "dtype") else "torch_dtype", self._dtype)
        if self.fit is Fit.REBUILT and (size := image_size(request)):
            for part in _sized(config):
                square = isinstance(part.image_size, int) and size[0] == size[1]
                part.image_size = size[0] if square else list(size)
        for part in built_for_frames(config) if request.frames else ():
            part.num_frames = request.frames
        before = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype)
        try:
            model = self._class(config)
        except Exception as error:
            if isinstance(error, (TypeError, AttributeError)) and (suspects := self._file.suspects()):
                raise AnalysisError(f"cannot build {self.name} ({error}); {suspects[0]}") from error
            raise
        finally:
            torch.set_default_dtype(before)
        keep_in_float32(model, self._dtype)
        quantization = {"": self._file.quantization} if self._file.quantization else {}
        return Built(model, dtype=_name_of(self._dtype), quantization=quantization)

    @contextmanager
    def confined(self) -> Iterator[None]:
        with self._quiet(), without_hub():
            yield

    def cast(self, model: Any, dtype: Any) -> None:
        """It was built in that dtype."""

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        args, kwargs = inputs_for(self, built.model, request, maker, self._processor_files)
        if request.generate:
            kwargs = for_generate(self, built.model, request, kwargs)
        return Arguments(args, {**kwargs, _INTERPOLATE: True} if self.fit is Fit.INTERPOLATED else kwargs)

    def title(self, model: Any) -> str:
        return f"{self.name} ({type(model).__name__}, {_name_of(self._dtype)})"

    def _pick_class(self, request: Request) -> Any:
        library, config = self._library, self._file.config
        listed = getattr(config, "architectures", None) or [""]
        if not isinstance(listed, list) or not isinstance(named := listed[0], str):
            raise AnalysisError(f"the config's field architectures should be a list of names, but is {listed!r}")
        found = getattr(library, named, None) if named else None
        if isinstance(found, type) and issubclass(found, library.PreTrainedModel):
            return found
        if named and getattr(config, "auto_map", None):
            raise AnalysisError(f"{self.name} {REMOTE}")
        kind = type(config)
        mappings = [library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, library.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
        if kind not in library.MODEL_FOR_MASKED_LM_MAPPING:  # an encoder such as BERT has a causal head too
            mappings.append(library.MODEL_FOR_CAUSAL_LM_MAPPING)
        if request.images or request.frames or request.resolution:  # the language model alone would take none
            mappings.insert(0, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        for mapping in (*mappings, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, library.MODEL_MAPPING):
            if kind in mapping:
                found = mapping[kind][0] if isinstance(mapping[kind], tuple) else mapping[kind]
                if named:
                    self.note(f"is counted as a {found.__name__}, since transformers has no class {named}")
                return found
        if config.model_type == "vitpose":  # its one class is in none of those tables
            return library.VitPoseForPoseEstimation
        raise AnalysisError(f'the config of {self.name} names no class of transformers; add "architectures" to it')

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Its warnings are about loading, generating and faster kernels, for which the command has no use."""
        logging = self._library.logging
        before = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            with errors_only(PYTREE_LOGGER):  # torchao sets it off, and transformers imports that if it can
                yield
        finally:
            logging.set_verbosity(before)


def _sized(config: Any) -> list[Any]:
    return [part for part in parts(config) if getattr(part, "image_size", None)]


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
