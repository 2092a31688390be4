"""When CUDA has a fused kernel for an operator that the CPU takes apart. Arguments are given by name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices.cuda_attention import HEAD_ALIGNMENT
from analyzer.trace.tensors import tensors_in
from analyzer.trace.torch_internals import cuda_backward
from analyzer.trace.torch_internals.objects import suggest_memory_format

Arguments = dict[str, Any]
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
# Composite on the CPU, and one call of a kernel or of cuDNN on CUDA.
WHOLE = frozenset(f"aten::{name}" for name in (*GATES, "_fused_rms_norm"))
# What cuDNN keeps of each step for the backward pass, in multiples of the hidden state.
_KEPT_STATES = {"lstm": 5, "gru": 5, "rnn_tanh": 1, "rnn_relu": 1}


def fuses_dropout(a: Arguments) -> bool:
    """The fused kernel's mask is boolean, where the CPU's has the input's dtype."""
    return bool(a["train"] and 0 < a["p"] < 1 and a["input"].numel())


def widens_in_softmax(a: Arguments) -> bool:
    """Any other change of dtype makes a copy first, that from bfloat16 too."""
    x = a["self"]
    return x.dtype is torch.float16 and a.get("dtype") is torch.float32 and -x.dim() <= a["dim"] < x.dim()


def fuses_rms_norm(a: Arguments) -> bool:
    x, weight, shape = a["input"], a.get("weight"), tuple(a["normalized_shape"])
    if cuda_backward.rms_norm is None or not x.is_floating_point() or not shape or x.shape[-len(shape) :] != shape:
        return False
    if suggest_memory_format(x) is not torch.contiguous_format:
        return False
    return weight is None or (weight.dtype is x.dtype and weight.shape == shape)


def is_cudnn_batch_norm(a: Arguments) -> bool:
    """cuDNN's result is contiguous or channels-last, where that of torch's own kernel lies like the input."""
    x, weight = a["input"], a["weight"]
    if not torch.backends.cudnn.enabled or weight is None or a["bias"] is None or x.dim() < 3:
        return False
    return x.dtype is not torch.bfloat16 and weight.dtype in (torch.float32, torch.float64)


def is_aligned(mask: Tensor) -> bool:
    """Whether efficient attention can read a mask as it lies."""
    return mask.stride(-1) == 1 and not any(stride % HEAD_ALIGNMENT for stride in mask.stride()[:-1])


def recurrent_reserve(kind: str, a: Arguments) -> int:
    """The elements that cuDNN keeps for the backward pass of a stack of layers."""
    x, layers = a["data"] if "data" in a else a["input"], a["num_layers"]
    per_layer = x.shape[:-1].numel() * tensors_in(a["hx"])[-1].shape[-1] * (2 if a["bidirectional"] else 1)
    between_layers = (layers - 1) * (2 if a["dropout"] else 1)
    return per_layer * (layers * _KEPT_STATES[kind] + between_layers) if a["train"] else 0
