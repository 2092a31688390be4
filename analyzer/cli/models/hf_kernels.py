"""Have a transformers config ask only for the kernels that are built into transformers and torch."""

from __future__ import annotations

import re
from typing import Any

_SETTING = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_BUILT_IN = ("eager", "sdpa", "grouped_mm", "batched_mm")
_SWITCHES = {"use_mamba_kernels": False, "disable_custom_kernels": True}


def drop_outside_kernels(fields: dict[str, Any]) -> list[str]:
    """Take them out of a config's fields, at any depth, so that the defaults apply. Returns their names."""
    dropped = []
    for key, value in list(fields.items()):
        if _SETTING.fullmatch(key) and isinstance(value, dict):  # one for each sub-config
            outside = [part for part, name in value.items() if name and name not in _BUILT_IN]
            dropped += [str(value.pop(part)) for part in outside]
        elif isinstance(value, dict):
            dropped += drop_outside_kernels(value)
        elif _is_outside(key, value):
            dropped.append(str(fields.pop(key)))
    return list(dict.fromkeys(dropped))


def _is_outside(key: str, value: Any) -> bool:
    if _SETTING.fullmatch(key):
        return value is not None and value not in _BUILT_IN
    return key.endswith("_kernel") and "triton" in str(value)  # xLSTM's


def switch_off_kernels(config: Any) -> None:
    """Some configs ask for a package's CUDA kernels by default, and their models do not run without it."""
    for name, value in _SWITCHES.items():
        if hasattr(config, name):
            setattr(config, name, value)
