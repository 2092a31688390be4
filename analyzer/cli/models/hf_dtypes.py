"""The dtypes that ``from_pretrained`` would give a model."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator
from typing import Any

import torch

from analyzer.errors import AnalysisError


def stated_dtype(fields: dict[str, Any]) -> torch.dtype | None:
    """The config's own, else its language model's, else that of any other part."""
    for part in _parts(fields):
        key = "dtype" if part.get("dtype") else "torch_dtype"
        if (name := part.get(key)) not in (None, "auto"):
            dtype = getattr(torch, str(name), None)
            if not isinstance(dtype, torch.dtype):
                raise AnalysisError(f"the config's field {key} is {name!r}, which is no dtype such as 'bfloat16'")
            return dtype
    return None


def quantization_of(fields: dict[str, Any]) -> Any:
    """The ``quantization_config`` of whichever part has one, as it was written."""
    for part in _parts(fields):
        if found := part.get("quantization_config") or _older_compression(part):
            stated = {key: part[key] for key in ("expert_dtype",) if key in part}  # DeepSeek has it beside the rest
            return stated | found if isinstance(found, dict) else found
    return None


def _older_compression(fields: dict[str, Any]) -> Any:
    """Early checkpoints of compressed-tensors have their settings under another name."""
    found = fields.get("compression_config")
    return found if isinstance(found, dict) and "quant_method" in found else None


def dtype_beside(quantization: Any) -> torch.dtype:
    """Of the plain weights in a quantized checkpoint whose config names no dtype, as gpt-oss's does not."""
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    return torch.float16 if str(method).strip().lower() in ("awq", "gptq", "bitsandbytes") else torch.bfloat16


def _parts(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield fields
    for key in sorted(fields, key=lambda key: not re.match("text|llm|language|decoder", key)):
        is_part = key.endswith("config") or key in ("encoder", "decoder")
        if is_part and key != "quantization_config" and isinstance(fields[key], dict):
            yield from _parts(fields[key])


def keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Cast back the weights that a model's class lists as unfit for ``dtype``. transformers has no public list."""
    names: list[str] = []
    if dtype is torch.float16:
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    if dtype in (torch.float16, torch.bfloat16):
        names += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if not names:
        return
    if importlib.util.find_spec("transformers.core_model_loading"):  # this loader matches any part of a name
        pattern = "|".join(name.replace("*", ".*") for name in names)
    else:
        pattern = "|".join(rf"(^|\.){name}($|\.)" for name in names)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and re.search(pattern, name):
            tensor.data = tensor.data.float()
