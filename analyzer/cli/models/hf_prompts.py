"""Put images, video and audio among the tokens of a prompt."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.api import analyze
from analyzer.cli.limits import check_tokens
from analyzer.cli.models.hf_processors import placeholder
from analyzer.cli.models.source import Source
from analyzer.cli.models.tensors import Maker
from analyzer.errors import AnalysisError

KINDS = ("image", "video", "audio")  # mm_token_type_ids numbers them from 1


class Media(NamedTuple):
    """The images, the video or the audio of one prompt."""

    kind: str
    tensors: dict[str, Tensor]  # forward's arguments. Those of a batch are these, repeated along the first dimension
    runs: list[int]  # the lengths of the runs of placeholders


def with_media(model: Any, kwargs: dict[str, Any], media: Sequence[Media], maker: Maker) -> dict[str, Any]:
    """``kwargs`` has the text. A token of it goes before each run of placeholders, which tells two images apart."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    batch, text = len(kwargs["input_ids"]), kwargs["input_ids"][0].cpu()
    runs = [(item.kind, length) for item in media for length in item.runs]
    if len(runs) > len(text):
        raise AnalysisError(
            f"a text token goes before each of the {len(runs)} images or frames, but --seq is {len(text)}; raise it"
        )
    check_tokens(batch, len(text) + sum(length for _, length in runs))
    start = getattr(config, "vision_start_token_id", None)  # Qwen's models find the images by it
    ids, kinds = [], []
    for (kind, length), before in zip(runs, text.tolist()):
        ids += [before if start is None or kind == "audio" else start, *[placeholder(config, kind)] * length]
        kinds += [0, *[KINDS.index(kind) + 1] * length]
    rest = text[len(runs) :].tolist()
    prompt, types = {"input_ids": torch.tensor([ids + rest])}, torch.tensor([kinds + [0] * len(rest)])
    for item in media:
        prompt.update(item.tensors)
    if "mm_token_type_ids" in accepted:
        prompt["mm_token_type_ids"] = types
    elif "token_type_ids" in accepted:  # Gemma 3 marks the images; PaliGemma marks the answer, which a prompt lacks
        prompt["token_type_ids"] = types * (config.model_type != "paligemma")
    if "cross_attention_mask" in accepted:
        prompt["cross_attention_mask"] = _tiles_seen(types[0], prompt["aspect_ratio_mask"][0])[None]
    return {**kwargs, **{name: maker.repeated(name, tensor, batch) for name, tensor in prompt.items()}}


def require_placeholder(source: Source, config: Any, field: str) -> None:
    if getattr(config, field, 0) is None:
        raise AnalysisError(f"the config of {source.name} has no {field}; add --arg {field}=N, with any unused id")


def without_placeholders(ids: Tensor, config: Any) -> Tensor:
    """The labels of a prompt. A placeholder is not predicted, and its id may lie outside the vocabulary."""
    tokens = [token for kind in KINDS if (token := placeholder(config, kind)) is not None]
    return ids.masked_fill(torch.isin(ids, ids.new_tensor(tokens)), -100)


def count_features(model: Any, kind: str, tensors: dict[str, Tensor], maker: Maker) -> int:
    """The tokens that the model's own tower and projector make of ``tensors``. The first is the pixels or sound."""
    name = f"get_{kind}_features"
    owner = next((part for part in (getattr(model, "model", None), model) if hasattr(part, name)), None)
    if owner is None:
        raise AnalysisError(f"a {type(model).__name__} has no {name}, to tell how many tokens it makes")
    main, *others = inspect.signature(getattr(owner, name)).parameters.values()
    given = {key: maker.repeated(key, tensor, 1) for key, tensor in tensors.items()}
    arguments = {main.name: next(iter(given.values()))}
    for parameter in others:
        if parameter.name in list(given)[1:]:
            arguments[parameter.name] = given[parameter.name]
        elif hasattr(model.config, parameter.name) and parameter.name.startswith("vision_"):  # as forward passes them
            arguments[parameter.name] = getattr(model.config, parameter.name)
    counts = []

    class Tower(nn.Module):
        """A weightless model runs only under the tracer, which keeps no results."""

        def __init__(self) -> None:
            super().__init__()
            self.model = owner

        def forward(self, **kwargs: Any) -> None:
            counts.append(_rows(getattr(self.model, name)(**kwargs)))

    analyze(Tower(), (), arguments)
    return counts[-1]


def _rows(features: Any) -> int:
    """Features come as a tensor, as one for each image, or with other things after them."""
    features = getattr(features, "pooler_output", features)
    if isinstance(features, Tensor):
        return features.numel() // features.shape[-1]
    return sum(map(_rows, features)) if all(isinstance(part, Tensor) for part in features) else _rows(features[0])


def _tiles_seen(types: Tensor, tiles: Tensor) -> Tensor:
    """Mllama's mask of tokens x images x tiles: a token attends to the tiles of the last image before it."""
    last_image = types.cumsum(0) - 1
    return (last_image[:, None] == torch.arange(len(tiles)))[:, :, None] * tiles
