"""The kernels of the composite operators that CUDA takes apart otherwise than the CPU does.

A body takes the operator's arguments by name, and calls those kernels. It serves only to list them: the result and
the memory come from ``cuda_rules.py``.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from analyzer.trace.devices import cuda_kernels
from analyzer.trace.devices.cuda_attention import FLASH, HEAD_ALIGNMENT, attention_kernel
from analyzer.trace.operators import Operator
from analyzer.trace.pretence.fused import as_bias, fused_cell
from analyzer.trace.standins.shape_rules import ATTENTION, Arguments
from analyzer.trace.torch_internals import cuda_forward

Body = Callable[[Arguments], Any]


def cuda_body(operator: Operator, args: tuple, kwargs: Arguments) -> Body | None:
    """None where CUDA runs the CPU's pieces."""
    applies, body = _BODIES.get(operator.name, (None, None))
    is_on_gpu = bool(args) and getattr(args[0], "is_cuda", False)
    return body if applies and is_on_gpu and "out" not in kwargs and applies(operator.bind(args, kwargs)) else None


def _attention(a: Arguments) -> Any:
    # (batch, heads, length, width)
    operands = [x if x.dim() == 4 else x[None] for x in (a["query"], a["key"], a["value"])]
    options = {name: a[name] for name in ("dropout_p", "is_causal", "scale") if name in a}
    if attention_kernel(a) == FLASH:
        padding = -operands[0].shape[3] % HEAD_ALIGNMENT
        padded = [F.pad(x, (0, padding)) if padding else x for x in operands]
        return cuda_forward.flash_attention(*padded, **options)[0]
    bias = None if a.get("attn_mask") is None else as_bias(a["attn_mask"], *operands[:2])
    return cuda_forward.efficient_attention(*operands, bias, False, **options)[0]


def _fast_path(a: Arguments) -> Any:
    """Self-attention in eval mode. It is fused unless there is a mask or the weights are wanted."""
    # (batch, length, width)
    x, mask, heads, need_weights = a["query"], a.get("mask"), a["num_head"], a.get("need_weights", True)
    is_fused = mask is None and not need_weights and x.shape[2] // heads % HEAD_ALIGNMENT == 0
    packed = F.linear(x, a["qkv_weight"], a["qkv_bias"] if is_fused else None)
    packed = packed.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # (3, batch, heads, length, width)
    operands = dict(zip(("query", "key", "value"), packed.unbind()))
    if is_fused and attention_kernel(operands):
        return F.linear(_attention(operands).transpose(1, 2).flatten(2), a["proj_weight"], a["proj_bias"])
    query, key, value = packed.contiguous().unbind()  # one kernel, which also adds the bias and scales the queries
    scores = query @ key.mT
    if mask is None:
        scores = scores.softmax(-1)
    else:
        if not a.get("mask_type"):  # it is no padding mask, and is spread over all the heads
            mask = (mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask).expand(scores.shape)
        scores = cuda_forward.masked_softmax(scores, mask.to(torch.bool, copy=True), 3, a.get("mask_type"))
    output = F.linear((scores @ value).transpose(1, 2).flatten(2), a["proj_weight"], a["proj_bias"])
    if not need_weights:
        return output
    return output, scores.sum(1).div_(heads) if a.get("average_attn_weights", True) else scores


def _rms_norm(a: Arguments) -> Any:
    return cuda_forward.rms_norm(a["input"], a["normalized_shape"], a.get("weight"), a.get("eps"))[0]


_BODIES: dict[str, tuple[Callable[[Arguments], Any], Body]] = {
    ATTENTION: (attention_kernel, _attention),
    "aten::softmax": (cuda_kernels.widens_in_softmax, lambda a: cuda_forward.softmax(a["self"], a["dim"], True)),
    "aten::log_softmax": (
        cuda_kernels.widens_in_softmax,
        lambda a: cuda_forward.log_softmax(a["self"], a["dim"], True),
    ),
    "aten::rms_norm": (cuda_kernels.fuses_rms_norm, _rms_norm),
    "aten::_native_multi_head_attention": (lambda a: a["query"].shape == a["key"].shape, _fast_path),
    "aten::lstm_cell": (bool, partial(fused_cell, torch.ops.aten.lstm_cell.default)),
    "aten::gru_cell": (bool, partial(fused_cell, torch.ops.aten.gru_cell.default)),
}
