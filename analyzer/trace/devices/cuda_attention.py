"""Which kernel ``scaled_dot_product_attention`` takes on CUDA. Torch can tell only where there is a GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.backends import cuda as flags
from torch.nn.attention import SDPBackend, sdpa_kernel

from analyzer.trace.devices.assumed import assumed_gpu
from analyzer.trace.torch_internals.dispatcher import attention_kernel_choice
from analyzer.trace.torch_internals.modes import unrecorded

FLASH, EFFICIENT = "flash", "efficient"
HEAD_ALIGNMENT = 8  # flash attention pads its heads to a multiple of this, and efficient attention its mask's rows
_HALVES = (torch.float16, torch.bfloat16)
_LITTLE_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))
_EFFICIENT_GROUPS_HEADS = torch.__version__ >= "2.14.0a0"  # without a GPU, nothing but the version tells


def attention_kernel(a: dict[str, Any]) -> str | None:
    """FLASH or EFFICIENT for these arguments, or None for the unfused form."""
    # (batch, heads, length, width)
    query, key, value = operands = a["query"], a["key"], a["value"]
    if query.dim() != 4 and not (query.dim() == 3 and _cpu_fuses((2, 2, 8), (2, 2, 8))):
        return None
    if any((x.dim(), x.dtype, x.shape[:-3]) != (query.dim(), query.dtype, query.shape[:-3]) for x in operands):
        return None
    if key.shape[-3] != value.shape[-3] or query.shape[-1] != key.shape[-1] or not all(x.numel() for x in operands):
        return None
    if flags.flash_sdp_enabled() and _flash_takes(a):
        return FLASH
    return EFFICIENT if flags.mem_efficient_sdp_enabled() and _efficient_takes(a) else None


@functools.cache
def _cpu_fuses(query: tuple[int, ...], key: tuple[int, ...]) -> bool:
    """Newer releases fuse more shapes, and do so on all devices alike."""
    with unrecorded():
        operands: Any = (torch.empty(shape, dtype=torch.float32, device="cpu") for shape in (query, key, key))
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return attention_kernel_choice(*operands) > 0


def _flash_takes(a: dict[str, Any]) -> bool:
    query, key, value = operands = a["query"], a["key"], a["value"]
    capability, width = assumed_gpu().capability, query.shape[-1]
    if capability < (8, 0) or query.dtype not in _HALVES or a.get("attn_mask") is not None:
        return False
    if width > 256 or value.shape[-1] != width or (width > 1 and any(x.stride(-1) != 1 for x in operands)):
        return False
    is_too_wide_to_train = width > 192 and (width <= 224 or a.get("dropout_p", 0) > 0)
    if is_too_wide_to_train and capability in _LITTLE_SHARED_MEMORY and any(x.requires_grad for x in operands):
        return False
    return _heads_match(a) and not (a.get("is_causal") and query.shape[-2] != key.shape[-2])


def _efficient_takes(a: dict[str, Any]) -> bool:
    query, _, value = operands = a["query"], a["key"], a["value"]
    is_ampere, mask = assumed_gpu().capability >= (8, 0), a.get("attn_mask")
    if query.dtype not in (torch.float32, *_HALVES[: 1 + is_ampere]):
        return False
    alignment = 8 if query.dtype in _HALVES else 4 if is_ampere else 1
    if query.shape[-1] % alignment or value.shape[-1] % alignment:
        return False
    heads_match = _heads_match(a) if _EFFICIENT_GROUPS_HEADS else query.shape[-3] == value.shape[-3]
    return heads_match and all(x is None or x.stride(-1) == 1 for x in (*operands, mask))


def _heads_match(a: dict[str, Any]) -> bool:
    heads, key_heads = a["query"].shape[-3], a["key"].shape[-3]
    if a.get("enable_gqa"):
        return heads % key_heads == 0
    return heads == key_heads or (key_heads == 1 and _cpu_fuses((1, 2, 2, 8), (1, 1, 2, 8)))
