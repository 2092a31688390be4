"""torchvision's and timm's models, by name. Nothing is downloaded."""

from __future__ import annotations

import copy
import inspect
import re
import sys
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch

from analyzer.cli.models import weights
from analyzer.cli.models.source import Built, Fit, Source, image_size, pair, require
from analyzer.cli.models.tensors import Arguments, Maker
from analyzer.cli.options import Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError, unknown_name

_FRAMES = 16
# Where a weight's transforms crop nothing, these are the sizes that torchvision's published figures are for.
_SIZES = {"segmentation": (520, 520), "detection": (800, 800), "optical_flow": (512, 512)}


class _Zoo(Source):
    takes: tuple[str, ...] = ("arg",)

    def __init__(self, name: str, request: Request) -> None:
        super().__init__(name)
        self._given = dict(request.arg)
        for key, value in self._given.items():
            if value and re.match("weights|pretrained|checkpoint_path", key):
                raise AnalysisError(f"--arg {key} would load weights, which do not change the counts; leave it out")

    def _create(self, create: Callable[..., Any], settings: dict[str, Any], *code: Callable[..., Any]) -> Built:
        """``code`` is the functions that read the settings before the model's own classes do."""
        model = create(**{**settings, **copy.deepcopy(self._given)})
        if self._given:
            # Some builders take any keyword and ignore those they do not know. Their source shows which they know.
            classes = {cls for module in model.modules() for cls in type(module).__mro__}
            modules = {owner.__module__ for owner in (*code, *classes)} - {"builtins"}
            sources = (inspect.getsource(sys.modules[module]) for module in modules if not module.startswith("torch."))
            words = {word for source in sources for word in re.findall(r"[a-z_]\w*", source)}
            for key in self._given.keys() - words:
                raise unknown_name(f"argument of {self.name}", key, sorted(words))
        return Built(model)


class Torchvision(_Zoo):
    def __init__(self, name: str, model: str, request: Request) -> None:
        super().__init__(name, request)
        zoo = require("torchvision", "vision", f"{name!r} is no file, and a torchvision name").models
        self._model = model.lower().replace("-", "_")
        if self._model not in zoo.list_models():
            error = unknown_name("torchvision model", model, zoo.list_models())
            raise AnalysisError(f"{error} (other models are timm:NAME, hf:ID or file.py:factory)")
        self._builder = zoo.get_model_builder(self._model)
        self._task = self._builder.__module__.split(".")[2]
        self.needs_values = self._task == "detection"
        self.takes = (*self.takes, "frames") if self._task == "video" else self.takes
        transforms = zoo.get_model_weights(self._model).DEFAULT.transforms()
        size = self._given.get("image_size") or self._given.get("input_size")
        self._size = pair(size) if size else tuple(getattr(transforms, "crop_size", None) or _SIZES[self._task])

    def fits(self, request: Request) -> tuple[Fit, ...]:
        resized = image_size(request) not in (None, (self._size[0], self._size[-1]))
        return (Fit.REBUILT if resized and self._model.startswith("vit_") else Fit.AS_IT_IS,)

    def variant(self, request: Request) -> Hashable:
        return tuple(self._size_settings(request).items())

    def build(self, request: Request) -> Built:
        settings = {"weights": None, **self._size_settings(request)}
        accepted = inspect.signature(self._builder).parameters
        if "weights_backbone" in accepted:
            settings["weights_backbone"] = None
        # The auxiliary heads are those that the published weights have.
        if "aux_loss" in accepted:
            settings["aux_loss"] = True
        if self._model.endswith("googlenet"):
            settings.update(init_weights=True, aux_logits=False)
        if self._model.endswith("inception_v3"):
            settings["init_weights"] = True
        return self._create(self._builder, settings, self._builder)

    def _size_settings(self, request: Request) -> dict[str, Any]:
        """Some models are built for one size of image."""
        height, width = image_size(request) or (self._size[0], self._size[-1])
        if self._model.startswith("vit_"):
            return {"image_size": height}
        if self._model.startswith("maxvit"):
            return {"input_size": (height, width)}
        if self._model.startswith("ssd"):
            self.refuse(request, "resolution", why="it resizes every image to a size of its own")
        elif self._task == "detection" and request.resolution:
            return {"min_size": min(height, width), "max_size": max(height, width)}
        return {}

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        self.refuse(request, "seq", "past", why="it takes images, not tokens")
        if request.input:
            self.refuse(request, "frames", why="--input gives its whole input")
        if self._model.startswith("mvit") and request.frames not in (None, _FRAMES):
            self.refuse(request, "frames", why=f"torchvision builds it for {_FRAMES} frames, and for no other number")
        args, kwargs = super().inputs(built, request, maker)
        if self._task == "detection" and args:
            images = list(args[0]) if len(args) == 1 and args[0].dim() == 4 else list(args)
            args = (images, [_target(image) for image in images]) if request.train else (images,)
        return Arguments(args, kwargs)

    def default_inputs(self, model: Any, request: Request, maker: Maker) -> Arguments:
        size = request.resolution or (self._size[0], self._size[-1])
        if self._task == "detection" and not request.resolution:
            size = model.transform.fixed_size or (model.transform.min_size[-1],) * 2
        frames = (request.frames or _FRAMES,) if self._task == "video" else ()
        image = InputSpec(None, (request.batch or 1, 3, *frames, *size))
        return maker.arguments([image] * (2 if self._task == "optical_flow" else 1))


def _target(image: torch.Tensor) -> dict[str, torch.Tensor]:
    """One object in the middle of the image, in the forms that any of the detectors asks for."""
    height, width = image.shape[-2:]
    return {
        "boxes": torch.tensor([[width / 4, height / 4, width * 3 / 4, height * 3 / 4]]),
        "labels": torch.ones(1, dtype=torch.int64),
        "masks": torch.ones(1, height, width, dtype=torch.uint8),
        "keypoints": torch.tensor([width / 2, height / 2, 1.0]).repeat(1, 17, 1),
    }


class Timm(_Zoo):
    def __init__(self, name: str, model: str, request: Request) -> None:
        super().__init__(name, request)
        self._timm = timm = require("timm", "timm", name)
        self._model = model.removeprefix("timm/")
        # Only registered names pass: create_model would fetch "hf-hub:..." ones.
        architecture = self._model.partition(".")[0]
        if not timm.is_model(architecture):
            raise unknown_name("timm model", architecture, timm.list_models())
        try:
            config = timm.models.get_pretrained_cfg(self._model)
        except RuntimeError:
            tagged = timm.list_pretrained(f"{architecture}.*")
            raise unknown_name("timm model", self._model, tagged or [architecture]) from None
        fixed = config is not None and config.fixed_input_size and "img_size" not in self._given
        self._fixed_size = tuple(config.input_size[1:]) if fixed else None
        self._entry = timm.models.model_entrypoint(architecture)

    def fits(self, request: Request) -> tuple[Fit, ...]:
        if self._fixed_size is None or image_size(request) in (None, self._fixed_size):
            return (Fit.AS_IT_IS,)
        # A model of windows may run at another size too, but timm means its windows to grow with the image.
        return (Fit.AS_IT_IS, Fit.REBUILT) if self._has_position_table else (Fit.REBUILT,)

    @cached_property
    def _has_position_table(self) -> bool:
        try:
            with weights.weightless():
                model = self._timm.create_model(self._model, **{**self._given, "pretrained": False})
        except Exception:  # the build proper reports it
            return False
        return getattr(model, "pos_embed", None) is not None

    def variant(self, request: Request) -> Hashable:
        return image_size(request) if self.fit is Fit.REBUILT else None

    def build(self, request: Request) -> Built:
        size, timm = self.variant(request), self._timm
        settings = {"pretrained": False, **({"img_size": size} if size else {})}
        code = self._entry, timm.create_model, timm.models.build_model_with_cfg
        return self._create(partial(timm.create_model, self._model), settings, *code)

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        self.refuse(request, "seq", "past", why="it takes images, not tokens")
        return super().inputs(built, request, maker)

    def default_inputs(self, model: Any, request: Request, maker: Maker) -> Arguments:
        channels, *size = model.pretrained_cfg["input_size"]
        channels, size = self._given.get("in_chans") or channels, pair(self._given.get("img_size") or size)
        return maker.arguments([InputSpec(None, (request.batch or 1, channels, *(request.resolution or size)))])
