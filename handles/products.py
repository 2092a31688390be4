"""The cost of a sum of products, which convolutions and matrix products share."""

from __future__ import annotations

from handles.records import Cost, TensorSpec
from handles.shapes import is_complex


def product(terms: int, out: TensorSpec, category: str = "matmul", *, passes: int = 0, thop: int = 0) -> Cost:
    """``terms`` multiply-accumulates that make ``out``, then ``passes`` operations on each of its elements."""
    macs, width = (4 * terms, 2) if is_complex(out) else (terms, 1)
    size = out.numel
    return Cost(
        macs=macs, flops=2 * macs + passes * width * size, thop=macs + thop, activations=size, category=category
    )


def total(*costs: Cost, category: str) -> Cost:
    """The sum of the pieces of a fused operator."""
    return Cost(
        macs=sum(cost.macs for cost in costs),
        flops=sum(cost.flops for cost in costs),
        fvcore=sum(cost.fvcore for cost in costs),
        thop=sum(cost.thop for cost in costs),
        activations=sum(cost.activations for cost in costs),
        category=category,
    )


def fused_steps(*names: str | None) -> int:
    """How many of a kernel's optional trailing steps, such as ``"relu"`` or ``"sum"``, are switched on."""
    return sum(name not in (None, "", "none") for name in names)
