"""Direct factorisations and solvers, by the leading terms of their textbook flops."""

from __future__ import annotations

from math import prod

from handles.records import Cost, TensorSpec
from handles.shapes import is_complex
from handles.table import Table

HANDLES = Table()


def _batched(matrix: TensorSpec, thirds: int) -> Cost:
    return Cost(flops=prod(matrix.shape[:-2]) * (4 if is_complex(matrix) else 1) * thirds // 3)


@HANDLES.add("linalg_cholesky_ex cholesky linalg_ldl_factor_ex", thirds=1)
@HANDLES.add("cholesky_inverse _linalg_det _linalg_slogdet", thirds=2)
@HANDLES.add("linalg_inv_ex", thirds=6)
def cubic(x: TensorSpec, thirds: int) -> Cost:
    """`thirds` / 3 x n^3 flops per matrix."""
    return _batched(x, thirds * x.shape[-1] ** 3)


@HANDLES.add("linalg_lu linalg_lu_factor_ex")
@HANDLES.add("geqrf", each=2)
def elimination(x: TensorSpec, each: int = 1) -> Cost:
    """m n^2 - n^3 / 3 flops per matrix with sides m >= n, times `each` if stated."""
    n, m = sorted(x.shape[-2:])
    return _batched(x, each * (3 * m * n**2 - n**3))


@HANDLES.add("linalg_qr")
def qr(x: TensorSpec, out: TensorSpec, mode: str) -> Cost:
    """As `geqrf`, and forming Q from its reflectors."""
    factor = elimination(x, 2).flops
    if mode == "r":
        return Cost(flops=factor)
    return Cost(flops=factor + _from_reflectors(out, min(x.shape[-2:])).flops)


def _from_reflectors(q: TensorSpec, k: int) -> Cost:
    m, n = q.shape[-2:]
    return _batched(q, 12 * m * n * k - 6 * (m + n) * k**2 + 4 * k**3)


@HANDLES.add("linalg_householder_product")
def householder_product(tau: TensorSpec, out: TensorSpec) -> Cost:
    """4 m n k - 2 (m + n) k^2 + 4/3 k^3 flops per m x n matrix made of k reflectors."""
    return _from_reflectors(out, tau.shape[-1])


@HANDLES.add("ormqr", tau="input2")
def reflect(tau: TensorSpec, out: TensorSpec, left: bool) -> Cost:
    """4 m k - 2 k^2 flops per vector of length m that k reflectors are applied to."""
    (m, vectors), k = out.shape[-2:][:: 1 if left else -1], tau.shape[-1]
    return _batched(out, 3 * vectors * (4 * m * k - 2 * k**2))


@HANDLES.add("linalg_matrix_exp")
def exponential(x: TensorSpec) -> Cost:
    """10 n^3 flops per matrix: the five products of a Taylor polynomial of degree 18, and no squarings."""
    return cubic(x, 30)


@HANDLES.add("linalg_solve_triangular", matrix="self")
@HANDLES.add("triangular_solve", matrix="A")
@HANDLES.add("cholesky_solve", matrix="input2", each=2)
@HANDLES.add("linalg_lu_solve", matrix="LU", each=2)
@HANDLES.add("linalg_ldl_solve", matrix="LD", each=2)
def substitution(matrix: TensorSpec, out: TensorSpec, each: int = 1) -> Cost:
    """n^2 flops per right-hand side, times `each` if stated."""
    return Cost(flops=each * (4 if is_complex(out) else 1) * matrix.shape[-1] * out.numel)


@HANDLES.add("_linalg_solve_ex", matrix="A")
def solve(matrix: TensorSpec, out: TensorSpec) -> Cost:
    """2/3 n^3 flops per matrix, and 2 n^2 per right-hand side."""
    return Cost(flops=elimination(matrix).flops + substitution(matrix, out, 2).flops)
