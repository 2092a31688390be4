"""What a training step differentiates."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.trace.tensors import show_specs, spec_of, tensors_in


def scalar_loss(output: Any, loss: Any) -> Tensor:
    """What to differentiate: ``loss(output)``, or the output's own loss, or the sum of its floating tensors."""
    if loss is not None:
        result = loss(output)
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = show_specs([spec_of(result)]) if isinstance(result, Tensor) else type(result).__name__
            raise AnalysisError(f"loss= must return a tensor with one element, but it returned {got}")
    else:
        own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
        tensors = [own] if isinstance(own, Tensor) else tensors_in(output) or tensors_in(output, objects=True)
        floating = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        if not floating:
            raise AnalysisError("the model's output has no floating-point tensor to differentiate; pass loss=")
        sums = [tensor.sum().real for tensor in floating if tensor.requires_grad] or [floating[0]]
        result = sum(sums[1:], sums[0])
    if not result.requires_grad:
        raise AnalysisError(
            "this is a training step, but nothing needs a gradient: the loss depends on no parameter or input that has "
            "requires_grad set, or the model computes it under no_grad"
        )
    return result
