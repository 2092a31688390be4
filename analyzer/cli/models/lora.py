"""``--lora``: freeze a model, and put peft's adapters on its layers."""

from __future__ import annotations

import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from torch import nn

from analyzer.cli.models.quiet import errors_only
from analyzer.cli.models.source import Source, require
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError, unknown_name
from analyzer.trace.torch_internals.objects import PYTREE_LOGGER

_ALL_LINEAR = "all-linear"  # peft's own word
_adapted: WeakSet[nn.Module] = WeakSet()  # a factory may return the same model each time


# peft imports bitsandbytes and torchao if it can. Their warnings are about kernels that no analysis runs.
@errors_only("bitsandbytes", "kernels", PYTREE_LOGGER)
def add_adapters(source: Source, model: nn.Module, request: Request) -> None:
    """peft changes the model in place. Its wrapper only hands calls on, so the model goes on being used without it."""
    peft = require("peft", "lora", "--lora")
    if model not in _adapted:
        if _layers_with_adapters(peft, model):
            source.refuse(request, "lora", why="it has adapters already")
        targets = _targets(peft, model, request.lora_targets)
        if not targets:
            raise AnalysisError(f"{source.name} has no Linear layer inside it; name others with --lora-targets")
        config = peft.LoraConfig(r=request.lora, target_modules=targets, lora_dropout=request.lora_dropout or 0.0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself, as for GPT-2
                peft.get_peft_model(model, config)
        except (ValueError, TypeError) as error:
            said = textwrap.shorten(str(error), 300)
            raise AnalysisError(f"peft cannot adapt {source.name}: {said} Name other --lora-targets") from error
        _adapted.add(model)
    layers = _layers_with_adapters(peft, model)
    kinds = textwrap.shorten(", ".join(dict.fromkeys(map(_short_name, layers))), 200, placeholder=" ...")
    dropout = f" and dropout {request.lora_dropout}" if request.lora_dropout else ""
    advice = "" if request.lora_targets else "; --lora-targets names others"
    source.note(
        f"trains only LoRA adapters, of rank {request.lora}{dropout}, on {len(layers)} of its layers: {kinds}{advice}"
    )


def _targets(peft: Any, model: nn.Module, given: Sequence[str]) -> list[str] | str:
    """Names as peft takes them: the ends of modules' names, or one pattern for whole names."""
    names = [name for name, _ in model.named_modules() if name]
    if given and tuple(given) != (_ALL_LINEAR,):
        for target in given:  # peft lets a wrong one pass if another is right
            if not _matches(target, names):
                leaves = (name for name, module in model.named_modules() if name and hasattr(module, "weight"))
                raise unknown_name("layer for --lora-targets", target, dict.fromkeys(map(_short_name, leaves)))
        return list(given)
    kind = getattr(getattr(model, "config", None), "model_type", None)
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind)
    if not given and usual and (isinstance(usual, str) or any(_matches(target, names) for target in usual)):
        return usual
    return "|".join(map(re.escape, _linear_layers(model)))


def _linear_layers(model: nn.Module) -> list[str]:
    """All but a language model's head, and the one in ``nn.MultiheadAttention``, whose forward is never called."""
    from transformers.pytorch_utils import Conv1D  # GPT-2's Linear; peft needs transformers

    left_out = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, (nn.Linear, Conv1D)))
    return [name for name, module in layers if name and module is not head and module not in left_out]


def _layers_with_adapters(peft: Any, model: nn.Module) -> list[str]:
    kind = peft.tuners.tuners_utils.BaseTunerLayer
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


def _matches(target: str, names: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def _short_name(name: str) -> str:
    """The last part, with the one before it if that is only a number, as in ``mlp.0``."""
    parts = name.split(".")
    return ".".join(parts[-2 if parts[-1].isdigit() else -1 :])
