"""Reductions, scans and distances."""

from __future__ import annotations

from collections.abc import Sequence
from math import isinf

from handles.products import product, total
from handles.records import Cost, Op, TensorSpec
from handles.shapes import broadcast, is_complex, reals, rows, width
from handles.table import Table

HANDLES = Table()


def _folds(x: TensorSpec, out: TensorSpec) -> int:
    return max(x.numel - out.numel, 0)  # n numbers take n - 1 steps


@HANDLES.add("sum nansum amax amin sum_to_size _sparse_sum _sparse_csr_sum _sparse_csr_prod segment_reduce prims::sum")
@HANDLES.add("aminmax _aminmax", each=2)
def fold(x: TensorSpec, out: TensorSpec, each: int = 1) -> Cost:
    """n - 1 flops for each n elements that become one, times `each` if stated."""
    return Cost(flops=each * _folds(x, out) * width(out))


@HANDLES.add("prod")
def multiply_out(x: TensorSpec, out: TensorSpec) -> Cost:
    """n - 1 products for each n elements that become one."""
    return fold(x, out, 3 if is_complex(out) else 1)


@HANDLES.add("max min")
def extreme(op: Op, x: TensorSpec, out: TensorSpec) -> Cost:
    """Of one tensor, as `sum`; of two, 1 flop per output."""
    return Cost(flops=reals(out)) if "other" in op.args else fold(x, out)


@HANDLES.add("mean nanmean")
@HANDLES.add("logsumexp special_logsumexp var var_mean prims::var", each=4)
@HANDLES.add("std std_mean", each=4, last=1)
@HANDLES.add("renorm", each=3)
def statistic(x: TensorSpec, out: TensorSpec, each: int = 1, last: int = 0) -> Cost:
    """`each` flops per element, 1 unless stated, and `last` per result."""
    return Cost(flops=each * x.numel * max(width(x), 1) + last * out.numel)


@HANDLES.add("trace")
def trace(x: TensorSpec) -> Cost:
    """The sum of the diagonal."""
    return Cost(flops=max(min(x.shape) - 1, 0) * width(x))


@HANDLES.add("cumsum cumprod cummax cummin")
@HANDLES.add("logcumsumexp _logcumsumexp", each=6)
def scan(out: TensorSpec, dim: int, each: int = 1) -> Cost:
    """n - 1 flops per row of n, times `each` if stated."""
    return Cost(flops=each * (out.numel - rows(out, dim)) * width(out))


def _norm(elements: int, results: int, order: float | str | None) -> int:
    if order == 0 or not elements:  # a count
        return 0
    if order is None or isinstance(order, str) or order == 2:  # squares, their sum, a root
        return 2 * elements
    if order == 1 or isinf(order):  # magnitudes, and their sum or extreme
        return 2 * elements - results
    return 3 * elements  # magnitudes, powers, their sum, a root


@HANDLES.add("linalg_vector_norm", p="ord")
@HANDLES.add("norm native_norm frobenius_norm")
def vector_norm(x: TensorSpec, out: TensorSpec, p: float | None = None) -> Cost:
    """Per n elements: 2n flops for order 2, 2n - 1 for order 1 or infinity, 3n for any other but 0."""
    return Cost(flops=_norm(reals(x), out.numel, p))


@HANDLES.add("linalg__powsum")
def power_sum(x: TensorSpec, out: TensorSpec, ord: float = 2) -> Cost:
    """A norm without its root."""
    return Cost(flops=max(_norm(reals(x), out.numel, ord) - (ord != 1) * out.numel, 0))


@HANDLES.add("_foreach_norm", tensors="self")
def each_norm(tensors: Sequence[TensorSpec], ord: float = 2) -> Cost:
    """The norm of each tensor."""
    return Cost(flops=sum(_norm(reals(tensor), 1, ord) for tensor in tensors))


@HANDLES.add("_foreach_max", tensors="self")
def each_max(tensors: Sequence[TensorSpec]) -> Cost:
    """The maximum of each tensor."""
    return Cost(flops=sum(max(reals(tensor) - 1, 0) for tensor in tensors))


@HANDLES.add("_pdist_forward pdist")
def distances(x: TensorSpec, out: TensorSpec, p: float) -> Cost:
    """For each pair, the difference and its norm."""
    # (..., points, features) -> one result per pair
    differences = out.numel * x.shape[-1]
    return Cost(flops=differences + _norm(differences, out.numel, p))


@HANDLES.add("dist", a="self", b="other")
def distance(a: TensorSpec, b: TensorSpec, p: float) -> Cost:
    """The difference and its norm."""
    differences = reals(TensorSpec(broadcast(a.shape, b.shape), a.dtype))
    return Cost(flops=differences + _norm(differences, 1, p))


@HANDLES.add("_euclidean_dist")
def distances_by_product(x1: TensorSpec, x2: TensorSpec, out: TensorSpec) -> Cost:
    """Pairs x features MACs, the squared norms, and 5 flops per pair to combine them."""
    # sqrt(max(|a|^2 + |b|^2 - 2 * (a @ b), 0))
    norms = Cost(flops=2 * (x1.numel + x2.numel))
    return total(product(out.numel * x1.shape[-1], out, passes=5), norms, category="matmul")


@HANDLES.add("cdist _cdist_forward")
def cross_distances(x1: TensorSpec, x2: TensorSpec, out: TensorSpec, p: float, compute_mode: int | None = None) -> Cost:
    """As `_euclidean_dist` where torch uses that (order 2, over 25 points); else as `pdist`."""
    many = max(x1.shape[-2], x2.shape[-2]) > 25
    if p == 2 and (compute_mode == 1 or (not compute_mode and many)):
        return distances_by_product(x1, x2, out)
    return distances(x1, out, p)


@HANDLES.add("_cdist_backward", pairs="cdist")
@HANDLES.add("_pdist_backward", pairs="pdist")
def distances_backward(pairs: TensorSpec, out: TensorSpec) -> Cost:
    """4 flops per pair and feature: the difference, its two factors and the sum."""
    return Cost(flops=4 * pairs.numel * out.shape[-1])
