"""The weights that can be quantized, and how the names in a config are matched to them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

_ROUTER = re.compile(r"(^|_)(gate|router)$")
_TOWER = re.compile(r"vision|visual|audio|speech|image|projector|connector|merger|perceiver|qformer|vqmodel")
_WRAPPERS = frozenset({"model", "language_model", "vision_model"})  # levels that releases of transformers have moved
# The layers of one expert in a checkpoint, for each of the tensors that transformers stacks them into.
_UNSTACKED = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("down_proj", "w2")}


class Weight(NamedTuple):
    """One matrix, or a stack of them with one for each expert."""

    tensor: nn.Parameter
    names: tuple[str, ...]  # that of its module first, and then those that a checkpoint may have for it
    outputs: int
    inputs: int
    is_stacked: bool = False
    is_head: bool = False  # of a model of transformers, which leaves it as it is unless it is told otherwise
    is_in_block: bool = True  # of the language model, where it has towers for images or audio too

    @property
    def matrices(self) -> int:
        return self.tensor.numel() // (self.outputs * self.inputs)


def weights_of(model: nn.Module) -> list[Weight]:
    """Those of Linear layers and of experts. Routers are left out, as is a weight that an embedding shares."""
    modules = dict(model.named_modules())
    kept = {id(module.weight) for module in modules.values() if isinstance(module, nn.Embedding)}
    # Attention uses this layer's weight without calling it, so no library can replace the layer.
    kept |= {id(module.out_proj.weight) for module in modules.values() if isinstance(module, nn.MultiheadAttention)}
    found: dict[int, Weight] = {}
    for name, module in modules.items():
        for weight in () if _is_router(name, modules) else _own_weights(name, module):
            if id(weight.tensor) not in kept:
                found.setdefault(id(weight.tensor), weight)
    weights = list(found.values())
    for prefix, part in _models_of_transformers(model):
        weights = list(_placed(part, prefix, weights))
    return weights


def _is_router(name: str, modules: dict[str, nn.Module]) -> bool:
    parent, _, own = name.rpartition(".")
    return bool(_ROUTER.search(own)) and hasattr(modules[parent], "experts")


def _own_weights(name: str, module: nn.Module) -> Iterator[Weight]:
    kind = type(module).__name__
    for key, tensor in module.named_parameters(recurse=False):
        if type(tensor) is not nn.Parameter or not tensor.is_floating_point() or tensor.dim() < 2 or not tensor.numel():
            continue
        rows, columns = tensor.shape[-2:]
        if key == "weight" and isinstance(module, nn.Linear):
            yield Weight(tensor, (name,), rows, columns)
        elif key == "weight" and kind == "Conv1D" and tensor.dim() == 2:  # GPT-2's Linear, which is transposed
            yield Weight(tensor, (name,), columns, rows)
        elif "Expert" in kind and "bias" not in key and not re.search("Router|Gat(e|ing)", kind):
            ends = ("", f".{key}", *(f".0.{layer}" for layer in _UNSTACKED.get(key, (key,))))
            # Mixtral's checkpoints, and those modelled on them, have another name for the block.
            owners = dict.fromkeys((name, name.replace(".mlp.", ".block_sparse_moe.")))
            names = tuple(owner + end for owner in owners for end in ends)
            sides = (columns, rows) if _has_inputs_first(module) else (rows, columns)
            yield Weight(tensor, names, *sides, is_stacked=True)


def _has_inputs_first(experts: Any) -> bool:
    """Where the class does not say, the tensor that projects down shows it: its outputs are the other one's inputs."""
    if hasattr(experts, "is_transposed"):
        return experts.is_transposed
    up, down = (getattr(experts, name, None) for name in _UNSTACKED)
    return up is not None and down is not None and up.shape[-1] == 2 * down.shape[-2]


def _models_of_transformers(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones, such as a pipeline's text encoders, each with the prefix of its layers' names."""
    if hasattr(module, "get_output_embeddings"):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from _models_of_transformers(child, f"{name}{key}.")


def _placed(model: Any, prefix: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    """With their place in this model of transformers, and without those that its class keeps in float32."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    last = [name.removesuffix(".weight") for name, _ in model.named_parameters()][-1:]
    has_towers = any(_TOWER.search(key) and key.endswith("_config") for key in vars(getattr(model, "config", model)))
    for weight in weights:
        name = weight.names[0].removeprefix(prefix)
        if not weight.names[0].startswith(prefix):
            yield weight
        elif not is_listed(weight, getattr(model, "_keep_in_fp32_modules", None) or ()):
            is_repeated = any(part.isdigit() for part in name.split("."))
            is_in_block = is_repeated and not (has_towers and _TOWER.search(name))
            yield weight._replace(is_head=weight.tensor is head or name in last, is_in_block=is_in_block)


def is_listed(weight: Weight, entries: Iterable[str]) -> bool:
    """Whether a list such as ``modules_to_not_convert`` names its layer, or a module that holds the layer."""
    anywhere, from_the_top = _patterns(tuple(entries))
    return any(anywhere.search(name) or from_the_top.match(unwrapped(name)) for name in weight.names)


@lru_cache(maxsize=8)
def _patterns(entries: tuple[str, ...]) -> tuple[re.Pattern, re.Pattern]:
    """An entry stands for whole parts of a name, so that "gate" is not "gate_proj"."""

    def any_of(texts: Iterable[str]) -> str:
        return "(?:" + ("|".join(_as_pattern(text.removesuffix(".weight")) for text in texts if text) or "(?!)") + ")"

    end = r"(?:(?<=\.)|(?=\.|$))"
    return re.compile(rf"(?:^|\.){any_of(entries)}{end}"), re.compile(any_of(map(unwrapped, entries)) + end)


def _as_pattern(entry: str) -> str:
    """transformers reads an entry as a regular expression. Some checkpoints have wildcards, as in "*.gate"."""
    try:
        return re.compile(f"(?:{entry})").pattern
    except re.error:
        return re.escape(entry).replace(r"\*", ".*")


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
