"""The operators of bitsandbytes and torchao. A product costs what the float one does, and quantizing is free."""

from __future__ import annotations

from handles.attention import attention
from handles.indexing import embedding_bag
from handles.matmul import packed_linear, semi_structured_linear
from handles.records import Cost, Op, TensorSpec
from handles.table import Table

HANDLES = Table()


@HANDLES.add("""
    bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit bitsandbytes::int8_linear_matmul bitsandbytes::int8_scaled_mm
    bitsandbytes::int8_mixed_scaled_mm torchao::int_matmul torchao::int_scaled_matmul torchao::float8_linear_cpu
    torchao::da8w4_linear_cpu torchao::mx_fp8_bf16 torchao::swizzle_mm torchao::swizzle_scaled_mm
""")
def quantized_linear(op: Op, x: TensorSpec, bias: TensorSpec | None = None) -> Cost:
    """As the float `linear`. Outliers that an 8-bit layer multiplies a second time are left out."""
    return packed_linear(x, op.outputs[0] if op.outputs else op.args["out"], bias)


@HANDLES.add("bitsandbytes::int8_mm_dequant")
def add_bias(out: TensorSpec, bias: TensorSpec | None = None) -> Cost:
    """1 flop per output for a bias."""
    return Cost(flops=(bias is not None) * out.numel, category="matmul")


@HANDLES.add("""
    bitsandbytes::quantize_4bit bitsandbytes::dequantize_4bit bitsandbytes::quantize_blockwise
    bitsandbytes::dequantize_blockwise bitsandbytes::int8_vectorwise_quant bitsandbytes::int8_vectorwise_dequant
    bitsandbytes::int8_double_quant torchao::quantize_affine torchao::dequantize_affine torchao::choose_qparams_affine
    torchao::quantize_affine_float8_non_decomposed torchao::dequantize_affine_float8_non_decomposed
    torchao::choose_scale_float8 torchao::float8_linear_prepack_cpu torchao::da8w4_linear_prepack_cpu
    torchao::to_sparse_semi_structured_cutlass_sm9x_f8
""")
def quantization() -> Cost:
    """Free, as changes of format."""
    return Cost()


HANDLES.add("torchao::rowwise_scaled_linear_sparse_cutlass_f8f8", dense="input")(semi_structured_linear)
HANDLES.add("torchao::qscaled_dot_product")(attention)
HANDLES.add("torchao::_scaled_embedding_bag")(embedding_bag)
