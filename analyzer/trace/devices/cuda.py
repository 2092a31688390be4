"""NVIDIA's GPUs, and AMD's, which torch gives the same name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from analyzer.trace.devices.assumed import assumed_gpu
from analyzer.trace.devices.base import Device
from analyzer.trace.devices.cuda_attention import attention_kernel
from analyzer.trace.devices.cuda_kernels import fuses_dropout, is_cudnn_batch_norm
from analyzer.trace.devices.cuda_workspace import workspace_of
from analyzer.trace.torch_internals.cuda_backward import unfused_attention
from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.objects import suggest_memory_format
from handles import Op

_ATTENTION_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_CONVOLUTIONS = frozenset(
    f"aten::{name}" for name in "convolution conv2d conv3d conv_transpose2d conv_transpose3d".split()
)
_NORM_GRADIENTS = frozenset(f"aten::native_{kind}_norm_backward" for kind in ("batch", "group", "layer"))


class Cuda(Device):
    def fuses_attention(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        if not hasattr(args[0], "standin_layout"):
            return super().fuses_attention(args, kwargs)
        return self.attention_choice(args, kwargs)[0] is not None

    def attention_choice(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        with no_function_modes():
            kernel = attention_kernel(dict(zip(_ATTENTION_PARAMETERS, args), **kwargs))
        return kernel, assumed_gpu().sms, torch.backends.cuda.math_sdp_enabled()

    def correct_meta_result(self, name: str, arguments: dict[str, Any], result: Any) -> Any:
        """Some meta kernels are decompositions, whose results lie in memory otherwise than the real kernel's."""
        if name in _CONVOLUTIONS and result.dim() == arguments["weight"].dim():
            for operand in (arguments["input"], arguments["weight"]):  # either makes the result channels-last
                if (order := suggest_memory_format(operand)) is not torch.contiguous_format:
                    return torch.empty_like(result, memory_format=order)
        elif name == "aten::glu_backward":
            return result.contiguous()
        elif (name in _NORM_GRADIENTS and result[0] is not None) or (
            name == "aten::native_batch_norm" and is_cudnn_batch_norm(arguments)
        ):
            order = suggest_memory_format(arguments["input"]) if "batch" in name else torch.contiguous_format
            return torch.empty_like(result[0], memory_format=order), *result[1:]
        return result

    def own_pieces(self, name: str, arguments: dict[str, Any]) -> Any:
        if name == "aten::dropout" and fuses_dropout(arguments):
            return torch.native_dropout(arguments["input"], arguments["p"], True)[0]
        if name == "aten::scaled_dot_product_attention" and hasattr(arguments["query"], "standin_layout"):
            return None if attention_kernel(arguments) else unfused_attention(arguments)
        return None

    def workspace(self, op: Op, arguments: dict[str, Any], contiguous: bool) -> int:
        return workspace_of(op, arguments)

    def kernel_settings(self) -> bool:
        return bool(torch.backends.cudnn.enabled)

    def recurrent_dtype_under_autocast(self, given: torch.dtype) -> torch.dtype | None:
        """cuDNN's kernel runs in float16, also where autocast asks for bfloat16."""
        return torch.float16 if self.kernel_settings() and given != torch.float64 else None

    def save_random_state(self) -> Callable[[], object]:
        if torch.cuda.is_initialized():
            return functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        # Reading the state would start CUDA. Until it starts, it keeps the last seed that torch was given.
        seed = torch.initial_seed()

        def seed_again() -> None:
            if torch.cuda.is_initialized() or torch.initial_seed() != seed:
                torch.cuda.manual_seed_all(seed)

        return seed_again
