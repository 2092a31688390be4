"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

from handles.records import Cost, TensorSpec
from handles.shapes import reals, width
from handles.table import Table

HANDLES = Table()


def _window(kernel_size: Sequence[int] | int, dims: int) -> int:
    sizes = (kernel_size,) if isinstance(kernel_size, int) else kernel_size
    return sizes[0] ** dims if len(sizes) == 1 else prod(sizes)  # one size stands for every dimension


def _adaptive_windows(x: TensorSpec, out: TensorSpec) -> int:
    # n inputs are cut into m windows. Of the m - 1 cuts, all but gcd(n, m) - 1 fall inside an element, which both
    # neighbours then take. A dimension that is not pooled has n = m, and gives n.
    return prod(n + m - gcd(n, m) for n, m in zip(x.shape, out.shape, strict=True))


@HANDLES.add("max_pool1d max_pool1d_with_indices quantized_max_pool1d quantized::max_pool1d", dims=1)
@HANDLES.add(
    """max_pool2d max_pool2d_with_indices fractional_max_pool2d mkldnn_max_pool2d quantized_max_pool2d
    quantized::max_pool2d""",
    dims=2,
)
@HANDLES.add("max_pool3d max_pool3d_with_indices fractional_max_pool3d mkldnn_max_pool3d quantized_max_pool3d", dims=3)
def max_pool(out: TensorSpec, kernel_size: Sequence[int], dims: int) -> Cost:
    """Window - 1 flops per output."""
    return Cost(flops=(_window(kernel_size, dims) - 1) * reals(out), category="pooling")


@HANDLES.add("avg_pool1d", dims=1)
@HANDLES.add("avg_pool2d", dims=2)
@HANDLES.add("avg_pool3d", dims=3)
def average_pool(out: TensorSpec, kernel_size: Sequence[int], dims: int) -> Cost:
    """Window flops per output: window - 1 sums and a division."""
    return Cost(flops=_window(kernel_size, dims) * reals(out), thop=out.numel, category="pooling")


@HANDLES.add("adaptive_avg_pool2d _adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d", in_fvcore=True)
@HANDLES.add("adaptive_avg_pool1d adaptive_avg_pool3d _adaptive_avg_pool3d")
def adaptive_average_pool(x: TensorSpec, out: TensorSpec, in_fvcore: bool = False) -> Cost:
    """Window flops per output, each window at its true size."""
    pooled = _adaptive_windows(x, out) if out.numel else 0
    return Cost(flops=pooled * width(out), fvcore=in_fvcore * x.numel, thop=pooled + out.numel, category="pooling")


@HANDLES.add("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(x: TensorSpec, out: TensorSpec) -> Cost:
    """Window - 1 flops per output, each window at its true size."""
    return Cost(flops=(_adaptive_windows(x, out) - out.numel) * width(out) if out.numel else 0, category="pooling")


@HANDLES.add("""
    max_pool2d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward mkldnn_max_pool2d_backward
    mkldnn_max_pool3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    fractional_max_pool2d_backward fractional_max_pool3d_backward
""")
def max_pool_backward(grad_output: TensorSpec) -> Cost:
    """1 flop per element of the incoming gradient, to add it where the maximum was."""
    return Cost(flops=reals(grad_output), category="pooling")


@HANDLES.add("avg_pool2d_backward", dims=2)
@HANDLES.add("avg_pool3d_backward", dims=3)
def average_pool_backward(grad_output: TensorSpec, kernel_size: Sequence[int], dims: int) -> Cost:
    """Window + 1 flops per element of the incoming gradient: a division, and a sum into each input."""
    return Cost(flops=(_window(kernel_size, dims) + 1) * reals(grad_output), category="pooling")


@HANDLES.add("""
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward
    mkldnn_adaptive_avg_pool2d_backward
""")
def adaptive_average_pool_backward(grad_output: TensorSpec, out: TensorSpec) -> Cost:
    """Window + 1 flops per element of the incoming gradient, each window at its true size."""
    return Cost(flops=(_adaptive_windows(out, grad_output) + grad_output.numel) * width(out), category="pooling")
