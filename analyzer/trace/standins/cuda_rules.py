"""Result layouts of CUDA's fused kernels. Torch would choose the CPU's, or has no meta kernel for them.

A rule is as in ``shape_rules.py``. Those for whole operators also give the bytes of their temporaries.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from analyzer.trace.devices import cuda_kernels
from analyzer.trace.devices.cuda_attention import FLASH, HEAD_ALIGNMENT, attention_kernel
from analyzer.trace.devices.cuda_workspace import flash_forward
from analyzer.trace.operators import Operator
from analyzer.trace.standins.layout import Layout, dense_layout, layout_of
from analyzer.trace.standins.shape_rules import ATTENTION, Arguments, fused_attention, new_like
from analyzer.trace.torch_internals.objects import suggest_memory_format

_HEADS_INSIDE = (0, 2, 1, 3)  # (batch, heads, length, width), laid out as (batch, length, heads, width)


def by_cuda_rule(operator: Operator, args: tuple, kwargs: Arguments, given: list[Any]) -> tuple[Any, int] | None:
    """The result, and the bytes of temporaries on top of it."""
    if not given or not given[0].is_cuda or "out" in kwargs:
        return None
    if rule := _WHOLE.get(operator.name):
        return rule(operator.bind(args, kwargs))
    rule = _KERNELS.get(operator.name)
    return None if rule is None else (rule(operator.bind(args, kwargs)), 0)


def _like(x: Any) -> Layout:
    return new_like(x.shape, x, x.standin_layout.memory_order)


def _dropout(a: Arguments) -> Any:
    return (_like(a["input"]), a["input"].numel()) if cuda_kernels.fuses_dropout(a) else None


def _softmax(a: Arguments) -> Any:
    x = a["self"]
    return (dense_layout(x.shape, torch.float32, x.device), 0) if cuda_kernels.widens_in_softmax(a) else None


def _rms_norm(a: Arguments) -> Any:
    return (new_like(a["input"].shape, a["input"]), 0) if cuda_kernels.fuses_rms_norm(a) else None


def _attention(a: Arguments) -> Any:
    kernel = attention_kernel(a)
    if kernel is None or (ruled := fused_attention(a)) is None:
        return None
    (output, added_mask), query, mask = ruled, a["query"], a.get("attn_mask")
    if kernel != FLASH:
        if mask is not None and not cuda_kernels.is_aligned(mask):  # the padded one replaces the one that was added
            added_mask = mask.numel() * query.itemsize + max(added_mask - output.nbytes, 0)
        is_summed_apart = query.itemsize == 2 and output.shape[-1] > 128  # in float32
        order = _HEADS_INSIDE if query.dim() == 4 else (1, 0, 2)
        return new_like(output.shape, query, order), added_mask + (2 * output.nbytes if is_summed_apart else 0)
    if not (padding := -query.shape[-1] % HEAD_ALIGNMENT):
        return output, flash_forward(a)
    rows = sum(a[name].shape[:-1].numel() for name in ("query", "key", "value"))
    return new_like(output.shape, query), flash_forward(a) + rows * (query.shape[-1] + padding) * query.itemsize


def _loss_in_its_buffer(a: Arguments) -> Any:
    """The reduced loss is written into the memory of the unreduced one, and holds all of that."""
    x, target = a["self"], a["target"]
    if not a.get("reduction", 1) or not x.numel() or (x.shape, x.dtype) != (target.shape, target.dtype):
        return None
    return layout_of(dense_layout((x.numel(),), x.dtype, x.device).on_meta()[-1], x.device), 0


def _attention_kernel(a: Arguments, order: Any) -> tuple:
    """The result, and each row's log-sum-exp."""
    query = a["query"]
    rows = dense_layout(query.shape[:3], torch.float32, query.device)
    return new_like((*query.shape[:3], a["value"].shape[3]), query, order), rows


def _flash(a: Arguments) -> Any:
    lengths = None, None, a["query"].shape[2], a["key"].shape[2]
    return *_attention_kernel(a, a["query"].standin_layout.memory_order), *lengths, None, None, None


def _efficient(a: Arguments) -> Any:
    output, rows = _attention_kernel(a, _HEADS_INSIDE)
    return output, rows if a["compute_log_sumexp"] else None, None, None


def _efficient_backward(a: Arguments) -> Any:
    grads = [new_like(a[name].shape, a[name], _HEADS_INSIDE) for name in ("query", "key", "value")]
    bias = a["attn_bias"]
    return *grads, new_like(bias.shape, bias) if bias is not None and a["grad_input_mask"][3] else None


def _dropout_backward(a: Arguments) -> Layout:
    grad = a["grad_output"]
    is_last = suggest_memory_format(grad) is not torch.contiguous_format
    return new_like(grad.shape, grad, (0, *range(2, grad.dim()), 1) if is_last else ())


def _rms_norm_kernel(a: Arguments) -> Any:
    """The result, and each row's reciprocal deviation."""
    x, count = a["input"], len(a["normalized_shape"])
    rows = dense_layout((*x.shape[:-count], *[1] * count), torch.promote_types(x.dtype, torch.float32), x.device)
    return new_like(x.shape, x), rows


def _rms_norm_backward(a: Arguments) -> Any:
    wanted = zip((a["input"], a["weight"]), a["output_mask"])
    return tuple(new_like(x.shape, x) if is_wanted else None for x, is_wanted in wanted)


def _recurrent_backward(a: Arguments) -> Any:
    grads = (None if x is None else _like(x) for x in (a["input"], a["hx"], a["cx"]))
    return *grads, [_like(weight) for weight in a["weight"]] if a["output_mask"][3] else []


def _gates(like: Any, count: int) -> Layout:
    # (batch, hidden) -> (batch, count x hidden)
    return new_like((like.shape[0], count * like.shape[1]), like)


def _gru_cell_backward(a: Arguments) -> Any:
    grad = a["grad_hy"]
    bias = new_like((3 * grad.shape[1],), grad) if a["has_bias"] else None
    return _gates(grad, 3), _gates(grad, 3), _gates(grad, 1), bias, bias


def _lstm_cell_backward(a: Arguments) -> Any:
    state = a["cx"]
    return _gates(state, 4), _gates(state, 1), new_like((4 * state.shape[1],), state) if a["has_bias"] else None


_WHOLE: dict[str, Callable[[Arguments], Any]] = {
    "aten::dropout": _dropout,
    "aten::softmax": _softmax,
    "aten::log_softmax": _softmax,
    "aten::rms_norm": _rms_norm,
    "aten::mse_loss": _loss_in_its_buffer,
    "aten::smooth_l1_loss": _loss_in_its_buffer,
    ATTENTION: _attention,
}
_KERNELS: dict[str, Callable[[Arguments], Any]] = {
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_efficient_attention": _efficient,
    "aten::_scaled_dot_product_flash_attention_backward": lambda a: tuple(
        _like(a[name]) for name in ("query", "key", "value")
    ),
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "aten::native_dropout_backward": _dropout_backward,
    "aten::_masked_softmax": lambda a: new_like(a["self"].shape, a["self"]),
    "aten::_fused_rms_norm": _rms_norm_kernel,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::_cudnn_rnn_backward": _recurrent_backward,
    "aten::_thnn_fused_gru_cell": lambda a: (_gates(a["hx"], 1), _gates(a["hx"], 5)),
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::_thnn_fused_lstm_cell": lambda a: (_gates(a["cx"], 1), _gates(a["cx"], 1), _gates(a["cx"], 4)),
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
}
