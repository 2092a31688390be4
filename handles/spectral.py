"""Eigenvalues and singular values. These routines iterate, so a count is the textbook one for a typical matrix."""

from __future__ import annotations

from math import prod

from handles.products import product
from handles.records import Cost, TensorSpec
from handles.shapes import is_complex
from handles.table import Table

HANDLES = Table()


def _batched(matrix: TensorSpec, thirds: int) -> int:
    return prod(matrix.shape[:-2]) * (4 if is_complex(matrix) else 1) * thirds // 3


@HANDLES.add("_linalg_eigh")
@HANDLES.add("linalg_eigvalsh", compute_v=False)
def symmetric_eigenvalues(x: TensorSpec, compute_v: bool) -> Cost:
    """4/3 n^3 flops per matrix, or 9 n^3 with the vectors."""
    return Cost(flops=_batched(x, (27 if compute_v else 4) * x.shape[-1] ** 3))


@HANDLES.add("linalg_eig", vectors=True)
@HANDLES.add("linalg_eigvals _linalg_eigvals", vectors=False)
def eigenvalues(x: TensorSpec, vectors: bool) -> Cost:
    """10 n^3 flops per matrix, or 25 n^3 with the vectors."""
    return Cost(flops=_batched(x, (75 if vectors else 30) * x.shape[-1] ** 3))


@HANDLES.add("_linalg_svd")
@HANDLES.add("linalg_svdvals", compute_uv=False, full_matrices=False)
def singular_values(x: TensorSpec, compute_uv: bool, full_matrices: bool) -> Cost:
    """4 m n^2 - 4/3 n^3 flops per matrix with sides m >= n; 14 m n^2 + 8 n^3 with the vectors, or with all m of them
    4 m^2 n + 8 m n^2 + 9 n^3."""
    n, m = sorted(x.shape[-2:])
    if not compute_uv:
        return Cost(flops=_batched(x, 12 * m * n**2 - 4 * n**3))
    flops = 4 * m**2 * n + 8 * m * n**2 + 9 * n**3 if full_matrices and m > n else 14 * m * n**2 + 8 * n**3
    return Cost(flops=_batched(x, 3 * flops))


@HANDLES.add("linalg_pinv")
def pseudoinverse(x: TensorSpec, out: TensorSpec, hermitian: bool = False) -> Cost:
    """The decomposition with its vectors, and the product that puts them together again, as flops."""
    factors = symmetric_eigenvalues(x, True) if hermitian else singular_values(x, True, False)
    return Cost(flops=factors.flops + product(out.numel * min(x.shape[-2:]), out).flops)


@HANDLES.add("linalg_lstsq")
def least_squares(x: TensorSpec, out: TensorSpec, driver: str | None = None) -> Cost:
    """2 m n^2 - 2/3 n^3 flops per matrix by QR, or 4 m n^2 + 8 n^3 by singular values; 4 m n per right-hand side."""
    n, m = sorted(x.shape[-2:])
    thirds = 12 * m * n**2 + 24 * n**3 if driver in ("gelsd", "gelss") else 6 * m * n**2 - 2 * n**3
    sides = out.numel // max(x.shape[-1], 1)
    return Cost(flops=_batched(x, thirds) + (4 if is_complex(x) else 1) * sides * 4 * m * n)
