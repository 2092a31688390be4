"""Matrix products: dense, batched, grouped, sparse and quantized."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from handles.activation import GELU, RELU
from handles.products import fused_steps, product, total
from handles.records import Cost, TensorSpec
from handles.shapes import broadcast
from handles.table import Table

HANDLES = Table()


def _dense_terms(a: Sequence[int], b: Sequence[int]) -> int:
    # (..., m, k) @ (..., k, n); a vector has no m or n
    return prod(broadcast(a[:-2], b[:-2])) * prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)


def _terms(a: TensorSpec, b: TensorSpec) -> int | None:
    if a.parts is not None and b.parts is not None:
        return sum(map(_dense_terms, a.parts, b.parts))
    terms = _dense_terms(a.shape, b.shape)
    thin = [operand for operand in (a, b) if operand.stored is not None]
    if not thin or not terms:
        return terms
    if len(thin) == 2:  # which entries meet depends on where they are
        return None
    return terms * thin[0].numel // prod(thin[0].shape)


def _product(a: TensorSpec, b: TensorSpec, out: TensorSpec, passes: int = 0) -> Cost | None:
    terms = _terms(a, b)
    return None if terms is None else product(terms, out, passes=passes)


def _scaling(beta: complex, alpha: complex) -> int:
    # beta * self + alpha * product: the sum, and each factor that is not 1
    return (beta != 0) + (beta not in (0, 1)) + (alpha != 1)


@HANDLES.add("mm bmm _int_mm smm", a="self", b="mat2")
@HANDLES.add("matmul linalg_matmul vdot _sparse_sparse_matmul _sparse_mm_reduce_impl", a="self", b="other")
@HANDLES.add("mv", a="self", b="vec")
@HANDLES.add("dot", a="self", b="tensor")
@HANDLES.add("hspmm", a="mat1", b="mat2")
@HANDLES.add("_sparse_mm", a="sparse", b="dense")
@HANDLES.add("quantized::matmul", a="qa", b="qb")
def matmul(a: TensorSpec, b: TensorSpec, out: TensorSpec) -> Cost | None:
    """Batch x rows x contracted x columns MACs; of a sparse or nested operand, the stored entries only."""
    return _product(a, b, out)


@HANDLES.add("addmm _sparse_addmm sspaddmm", a="mat1", b="mat2")
@HANDLES.add("baddbmm addbmm", a="batch1", b="batch2")
@HANDLES.add("addmv", a="mat", b="vec")
def addmm(a: TensorSpec, b: TensorSpec, out: TensorSpec, beta: complex = 1, alpha: complex = 1) -> Cost | None:
    """The product, and 1 flop per output for the sum and for each of `beta` and `alpha` that is not 1."""
    return _product(a, b, out, _scaling(beta, alpha))


@HANDLES.add("_addmm_activation")
def addmm_activation(
    mat1: TensorSpec, mat2: TensorSpec, out: TensorSpec, beta: complex = 1, alpha: complex = 1, use_gelu: bool = False
) -> Cost | None:
    """As `addmm`, and its ReLU or GELU."""
    return _product(mat1, mat2, out, _scaling(beta, alpha) + (GELU if use_gelu else RELU))


@HANDLES.add("addr")
def rank_one_update(out: TensorSpec, beta: complex = 1, alpha: complex = 1) -> Cost:
    """As `addmm` of a column and a row."""
    return product(out.numel, out, passes=_scaling(beta, alpha))


@HANDLES.add("sparse_sampled_addmm")
def sampled_addmm(mat1: TensorSpec, out: TensorSpec, beta: complex = 1, alpha: complex = 1) -> Cost:
    """Stored outputs x contracted MACs."""
    return product(out.numel * mat1.shape[-1], out, passes=_scaling(beta, alpha))


@HANDLES.add("linear")
def linear(x: TensorSpec, weight: TensorSpec, out: TensorSpec, bias: TensorSpec | None = None) -> Cost | None:
    """Input elements x output features MACs, and 1 flop per output for a bias."""
    # (..., k) @ (n, k).T
    return _product(x, TensorSpec(weight.shape[::-1], stored=weight.stored), out, bias is not None)


@HANDLES.add("""
    mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _mixed_dtypes_linear
    _weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _wrapped_quantized_linear_prepacked
    fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation fbgemm_linear_int8_weight
    fbgemm_linear_int8_weight_fp32_activation quantized::linear quantized::linear_dynamic
    quantized::linear_dynamic_fp16 quantized::linear_dynamic_fp16_unpacked_weight quantized::int4mm_packed_weight_cpu
    quantized::linear_with_input_q_dq_qweight_dq_output_fp32 _quantized::linear _quantized::linear_dynamic
    onednn::linear_dynamic_fp16 sparse::qlinear sparse::qlinear_dynamic
""")
@HANDLES.add(
    """quantized::linear_relu quantized::linear_relu_dynamic quantized::linear_relu_dynamic_fp16 quantized::linear_tanh
    quantized::linear_leaky_relu quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32
    onednn::linear_relu_dynamic_fp16 sparse::qlinear_relu sparse::qlinear_relu_dynamic""",
    fused=1,
)
@HANDLES.add(
    "mkl::_mkl_linear _quantized::wrapped_quantized_linear _quantized::wrapped_fbgemm_linear_fp16_weight", bias="B"
)
def packed_linear(x: TensorSpec, out: TensorSpec, bias: TensorSpec | None = None, fused: int = 0) -> Cost:
    """As the float `linear`."""
    # (..., k) -> (..., n); the shape of a packed weight says nothing
    return product(x.numel * out.shape[-1], out, passes=(bias is not None) + fused)


@HANDLES.add("onednn::qlinear_pointwise", attr="post_op_name")
@HANDLES.add("mkldnn::_linear_pointwise", bias="B")
def onednn_linear(
    x: TensorSpec,
    out: TensorSpec,
    bias: TensorSpec | None = None,
    attr: str | None = None,
    binary_post_op: str | None = None,
    unary_post_op: str | None = None,
) -> Cost:
    """As the float `linear`, and 1 flop per output for each fused step."""
    return packed_linear(x, out, bias, fused_steps(attr, binary_post_op, unary_post_op))


@HANDLES.add("_sparse_semi_structured_linear", dense="input")
def semi_structured_linear(dense: TensorSpec, out: TensorSpec, bias: TensorSpec | None = None) -> Cost:
    """Half the dense MACs: two entries in four are stored."""
    return product(dense.numel * out.shape[-1] // 2, out, passes=bias is not None)


@HANDLES.add("_sparse_semi_structured_mm", dense="mat2")
@HANDLES.add("_sparse_semi_structured_addmm", dense="mat2", bias="input")
@HANDLES.add("_cslt_sparse_mm", dense="dense_B")
def semi_structured_mm(dense: TensorSpec, out: TensorSpec, bias: TensorSpec | None = None) -> Cost:
    """Half the dense MACs: two entries in four are stored."""
    # (m, k), compressed, @ (k, n)
    return product(out.numel * dense.shape[0] // 2, out, passes=bias is not None)


@HANDLES.add("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 _scaled_mm _scaled_mm_v2")
def grouped(x: TensorSpec, mat2: TensorSpec, out: TensorSpec, bias: TensorSpec | None = None) -> Cost:
    """Rows x contracted x columns MACs, times the groups if both operands have them."""
    # (g, m, k) @ (g, k, n). An operand without g is cut into the groups along m, k or n, which then hold them all.
    groups = x.shape[0] if len(x.shape) == len(mat2.shape) == 3 else 1
    return product(groups * _unpacked(x) * mat2.shape[-1], out, passes=bias is not None)


@HANDLES.add("_scaled_addmm")
def scaled_addmm(mat1: TensorSpec, out: TensorSpec, beta: complex = 1, alpha: complex = 1) -> Cost:
    """As the float `addmm`."""
    return product(_unpacked(mat1) * out.shape[-1], out, passes=_scaling(beta, alpha))


def _unpacked(matrix: TensorSpec) -> int:
    return prod(matrix.shape[-2:]) * (2 if matrix.dtype.endswith("_x2") else 1)  # two 4-bit numbers to an element


@HANDLES.add("_foreach_mm", left="self")
def each_matmul(left: Sequence[TensorSpec], mat2: Sequence[TensorSpec]) -> Cost:
    """The sum of the products."""
    pairs = [(a.shape, b.shape, a.dtype) for a, b in zip(left, mat2)]
    return total(*(product(_dense_terms(a, b), TensorSpec((a[0], b[1]), t)) for a, b, t in pairs), category="matmul")


@HANDLES.add("linalg_vecdot", a="x", b="y")
def row_by_row(a: TensorSpec, b: TensorSpec, out: TensorSpec) -> Cost:
    """1 MAC per pair of elements."""
    return product(prod(broadcast(a.shape, b.shape)), out)


@HANDLES.add("linear_backward mkldnn_linear_backward")
def linear_backward(x: TensorSpec, grad_output: TensorSpec, weight: TensorSpec, output_mask: Sequence[bool]) -> Cost:
    """The forward MACs for each of the input's and the weight's gradients that is needed."""
    features = weight.shape[0]
    pieces = [product(x.numel * features, gradient) for gradient, needed in zip((x, weight), output_mask) if needed]
    return total(*pieces, Cost(flops=output_mask[2] * max(grad_output.numel - features, 0)), category="matmul")


@HANDLES.add("mkldnn_linear_backward_input", features="weight")
@HANDLES.add("mkldnn_linear_backward_weights", features="input")
def linear_gradient(grad_output: TensorSpec, features: TensorSpec, out: TensorSpec, bias_defined: bool = False) -> Cost:
    """The forward MACs, for one gradient."""
    bias = Cost(flops=bias_defined * max(grad_output.numel - grad_output.shape[-1], 0))
    return total(product(grad_output.numel * features.shape[-1], out), bias, category="matmul")


@HANDLES.add("matmul_backward", a="self", b="other")
@HANDLES.add("_sparse_mm_reduce_impl_backward", a="self", b="weight", mask="output_mask")
def matmul_backward(a: TensorSpec, b: TensorSpec, mask: Sequence[bool]) -> Cost | None:
    """The forward MACs for each operand's gradient that is needed."""
    terms = _terms(a, b)
    if terms is None:
        return None
    return total(*(product(terms, gradient) for gradient, needed in zip((a, b), mask) if needed), category="matmul")
