"""Weights that accelerate has offloaded: the module has a meta tensor, and a hook loads the real one for each call."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from analyzer.trace.torch_internals.objects import own_tensors

_HOOK, _PLAIN_FORWARD = "_hf_hook", "_old_forward"


class Place(NamedTuple):
    """Where an offloaded weight lies. Tied weights have one place, although offloading unties them in the modules."""

    store: Hashable  # a storage or the name of a file; None where that does not show which weights are tied
    key: Hashable


def offloaded_tensors(modules: Sequence[nn.Module]) -> dict[int, Place]:
    """By the ``id`` of the meta tensor that stands for each."""
    found: dict[int, Place] = {}
    for module in modules if "accelerate" in sys.modules else ():
        for hook in _hooks_of(module):
            owners = module.named_modules() if hook.place_submodules else [("", module)]
            for prefix, owner in owners if hook.offload else ():
                for name, tensor in own_tensors(owner):
                    if tensor.is_meta:
                        place = _place_of(hook.weights_map, f"{prefix}.{name}".lstrip("."))
                        found[id(tensor)] = place or Place(None, id(tensor))
    for module in modules if found else ():
        if (tied := _tied_embeddings(module)) and found.keys() >= set(map(id, tied)):
            found[id(tied[1])] = found[id(tied[0])]
    return found


def _tied_embeddings(model: Any) -> list[Any]:
    """The two weights that the config of a model of transformers says are one."""
    if getattr(vars(model).get("config"), "tie_word_embeddings", False) and hasattr(model, "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):  # it lacks one of them
            output, given = model.get_output_embeddings().weight, model.get_input_embeddings().weight
            return [given, output] if given.shape == output.shape else []
    return []


def skip_loading(modules: Sequence[nn.Module]) -> None:
    """Make copies of the modules run without the hooks, since stand-ins need nothing loaded."""
    for module in modules:
        if _hooks_of(module):
            vars(module)["forward"] = vars(module)[_PLAIN_FORWARD]


def _hooks_of(module: nn.Module) -> list[Any]:
    hook = vars(module).get(_HOOK)
    return [item for item in getattr(hook, "hooks", [hook]) if hasattr(item, "weights_map")] if hook else []


def _place_of(store: Any, name: str) -> Place | None:
    """Nothing is read from disk."""
    while hasattr(store, "prefix"):
        store, name = store.dataset, store.prefix + name
    in_memory = getattr(store, "state_dict", store)
    if in_memory is not None and name in in_memory:
        weight = in_memory[name]
        return Place(weight.untyped_storage(), (weight.storage_offset(), weight.shape))
    entry = (getattr(store, "index", None) or {}).get(name, {})
    return Place(entry["safetensors_file"], entry.get("weight_name", name)) if "safetensors_file" in entry else None
