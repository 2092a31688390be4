"""Upsampling and grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

from handles.records import Cost, TensorSpec
from handles.shapes import reals, width
from handles.table import Table

HANDLES = Table()

_GRID_TAPS = (2, 1, 4)  # along each dimension, by grid_sample's mode: bilinear, nearest, bicubic


def blend(neighbours: int) -> int:
    """The flops of a weighted sum of neighbours. One neighbour is copied."""
    return 2 * neighbours - 1 if neighbours > 1 else 0


def spread(neighbours: int) -> int:
    """The flops to add a gradient, weighted, to each neighbour. One neighbour needs no weight."""
    return 2 * neighbours if neighbours > 1 else 1


def _neighbours(source: TensorSpec, target: TensorSpec, taps: int, antialias: bool) -> int:
    # (batch, channels, *spatial); an antialiasing filter widens by the factor that a dimension shrinks by
    sizes = zip(source.shape[2:], target.shape[2:])
    return prod(-(-taps * n // m) if antialias and n > m else taps for n, m in sizes)


@HANDLES.add("upsample_nearest2d", taps=1, fvcore=1)
@HANDLES.add(
    """upsample_nearest1d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d""",
    taps=1,
)
@HANDLES.add("upsample_linear1d", taps=2, thop=5)
@HANDLES.add("upsample_bilinear2d", taps=2, fvcore=4, thop=11)
@HANDLES.add("upsample_trilinear3d", taps=2, thop=31)
@HANDLES.add("upsample_bicubic2d", taps=4, thop=259)
@HANDLES.add("_upsample_bilinear2d_aa", taps=2, antialias=True, thop=11)
@HANDLES.add("_upsample_bicubic2d_aa", taps=4, antialias=True, thop=259)
@HANDLES.add("_upsample_lanczos2d_aa", taps=6, antialias=True)
def upsample(
    x: TensorSpec, out: TensorSpec, taps: int, antialias: bool = False, fvcore: int = 0, thop: int = 0
) -> Cost:
    """2k - 1 flops per output for its k neighbours, `taps` along each dimension; none for a single one."""
    flops = blend(_neighbours(x, out, taps, antialias)) * reals(out)
    return Cost(flops=flops, fvcore=fvcore * out.numel, thop=thop * out.numel, category="resample")


@HANDLES.add("_upsample_inter_area2d")
def by_area(x: TensorSpec, out: TensorSpec) -> Cost:
    """2k - 1 flops per output for the k inputs that it overlaps."""
    # n cells and m cells over one length share gcd(n, m) of their ends, and so cut it into n + m - gcd(n, m) pieces
    overlaps = prod(x.shape[:2]) * prod(n + m - gcd(n, m) for n, m in zip(x.shape[2:], out.shape[2:]))
    return Cost(flops=(2 * overlaps - out.numel) * width(out), category="resample")


@HANDLES.add(
    """upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward""",
    taps=1,
)
@HANDLES.add("upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward", taps=2)
@HANDLES.add("upsample_bicubic2d_backward", taps=4)
@HANDLES.add("_upsample_bilinear2d_aa_backward", taps=2, antialias=True)
@HANDLES.add("_upsample_bicubic2d_aa_backward", taps=4, antialias=True)
@HANDLES.add("_upsample_lanczos2d_aa_backward", taps=6, antialias=True)
def upsample_backward(grad_output: TensorSpec, out: TensorSpec, taps: int, antialias: bool = False) -> Cost:
    """2k flops per element of the incoming gradient for its k neighbours; 1 for a single one."""
    return Cost(flops=spread(_neighbours(out, grad_output, taps, antialias)) * reals(grad_output), category="resample")


@HANDLES.add("grid_sampler grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback")
@HANDLES.add("cudnn_grid_sampler", interpolation_mode=0)
def grid_sample(grid: TensorSpec, out: TensorSpec, interpolation_mode: int) -> Cost:
    """As upsampling in the same mode."""
    # grid: (batch, *spatial, dimensions)
    neighbours = _GRID_TAPS[interpolation_mode] ** grid.shape[-1]
    return Cost(flops=blend(neighbours) * reals(out), fvcore=4 * out.numel, category="resample")


@HANDLES.add("grid_sampler_2d_backward grid_sampler_3d_backward _grid_sampler_2d_cpu_fallback_backward")
@HANDLES.add("cudnn_grid_sampler_backward", interpolation_mode=0)
def grid_sample_backward(
    grad_output: TensorSpec, grid: TensorSpec, interpolation_mode: int, output_mask: Sequence[bool] = (True, True)
) -> Cost:
    """As upsampling's backward pass for the input, and that again for each coordinate of the grid."""
    dims = grid.shape[-1]
    neighbours = _GRID_TAPS[interpolation_mode] ** dims
    passes = output_mask[0] + dims * (output_mask[1] and neighbours > 1)
    return Cost(flops=passes * spread(neighbours) * reals(grad_output), category="resample")


@HANDLES.add("affine_grid_generator cudnn_affine_grid_generator")
def affine_grid(out: TensorSpec) -> Cost:
    """2 flops per output for each dimension."""
    return Cost(flops=2 * out.shape[-1] * out.numel, category="resample")


@HANDLES.add("affine_grid_generator_backward cudnn_affine_grid_generator_backward")
def affine_grid_backward(grad: TensorSpec) -> Cost:
    """As the forward pass."""
    return affine_grid(grad)
