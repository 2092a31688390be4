"""The private operators behind the forward pass of CUDA's fused kernels. Every build of torch declares them."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten

softmax, log_softmax, masked_softmax = aten._softmax, aten._log_softmax, aten._masked_softmax
fast_path = aten._native_multi_head_attention.default
flash_attention = aten._scaled_dot_product_flash_attention
efficient_attention = aten._scaled_dot_product_efficient_attention
rms_norm: Any = getattr(aten, "_fused_rms_norm", None)  # before torch 2.9 there is no fused kernel
