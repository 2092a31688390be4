"""The private operators behind CUDA's fused kernels. Every build of torch declares them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_CUDNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}

softmax, log_softmax = aten._softmax_backward_data, aten._log_softmax_backward_data
fused_lstm_cell, fused_gru_cell = aten._thnn_fused_lstm_cell, aten._thnn_fused_gru_cell
rms_norm: Any = getattr(aten, "_fused_rms_norm_backward", None)  # before torch 2.9 there is no fused kernel


def flash_attention(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: None, output: Tensor, sums: Tensor, *options: Any
) -> tuple:
    """``options`` are which gradients are needed, the dropout and whether it is causal."""
    lengths = None, None, query.shape[2], key.shape[2]
    backward = aten._scaled_dot_product_flash_attention_backward
    return *backward(grad, query, key, value, output, sums, *lengths, *options[1:], None, None), None


def efficient_attention(grad: Tensor, *saved_and_options: Any) -> tuple:
    """It takes what ``flash_attention`` does."""
    *saved, needed, dropout, is_causal = saved_and_options
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(grad, *saved, None, None, dropout, needed, is_causal)


def recurrent(
    kind: str,
    grads: Sequence[Tensor],
    needed: Sequence[bool],
    x: Tensor,
    output: Tensor,
    reserve: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    options: dict[str, Any],
) -> tuple:
    """The gradients of the input, each state and each weight. ``reserve`` also stands for cuDNN's flat weights."""
    count, layers, two_way = len(states), options["num_layers"], options["bidirectional"]
    hidden, first = states[-1].shape[-1], states[0].shape[-1]
    wanted = [needed[0], needed[1], count == 2 and needed[2], any(needed[1 + count :])]
    tensors = x, weights, len(weights) // (layers * (1 + two_way)), reserve, *(*states, None)[:2], output
    sizes = _CUDNN_MODES[kind], hidden, first if first != hidden else 0, layers, options.get("batch_first", False)
    rest: tuple = options["dropout"], options["train"], two_way, [], None, reserve, wanted
    grad_x, *grad_states, grad_weights = aten._cudnn_rnn_backward(*tensors, *(*grads, None)[:3], *sizes, *rest)
    return grad_x, *grad_states[:count], *(grad_weights or [None] * len(weights))


def unfused_attention(a: dict[str, Any]) -> Tensor:
    """``scaled_dot_product_attention`` with these arguments by name, where no fused kernel takes them."""
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("on CUDA, none of the enabled attention kernels takes these arguments")
    query, mask = a["query"], a.get("attn_mask")
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    return aten._scaled_dot_product_attention_math(**{**a, "attn_mask": mask})[0]
