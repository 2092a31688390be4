"""Scaled dot-product attention in all its kernels, and the fused transformer layers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from handles.activation import GELU, RELU, softmax_backward_of, softmax_of
from handles.norm import layer_norm
from handles.products import product, total
from handles.records import Cost, TensorSpec
from handles.shapes import broadcast
from handles.table import Table

HANDLES = Table()

Shape = Sequence[int]


def _dense(query: Shape, key: Shape, value: Shape, dropout_p: float, backward: bool) -> Cost:
    # (..., heads, queries, d_qk), (..., heads or fewer, keys, d_qk), (..., heads or fewer, keys, d_v)
    heads = prod(broadcast(query[:-2], key[:-2], value[:-2]))
    rows, keys, widths = heads * query[-2], key[-2], query[-1] + value[-1]
    scores = rows * keys
    macs = scores * widths
    scaling = Cost(flops=(1 + (dropout_p > 0)) * scores)
    if backward:  # the gradients of the weights, the queries, the keys and the values
        products = Cost(macs=2 * macs, activations=scores + rows * query[-1] + heads * keys * widths)
    else:
        products = Cost(macs=macs, activations=scores + rows * value[-1])
    weights = (softmax_backward_of if backward else softmax_of)(scores, rows if keys else 0)
    return total(products, scaling, weights, category="attention")


def _items(*tensors: TensorSpec) -> list[tuple[Shape, ...]]:
    """The operands' shapes for each item of a nested batch, or once for a dense one."""
    if all(tensor.parts is None for tensor in tensors):
        return [tuple(tensor.shape for tensor in tensors)]
    batch = max(tensor.shape[0] for tensor in tensors)
    return list(zip(*([tensor.shape[1:]] * batch if tensor.parts is None else tensor.parts for tensor in tensors)))


@HANDLES.add("""
    scaled_dot_product_attention _scaled_dot_product_attention_math _scaled_dot_product_attention_math_for_mps
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_fused_attention_overrideable
    higher_order::flex_attention
""")
@HANDLES.add("_triton_scaled_dot_attention", query="q", key="k", value="v")
def attention(query: TensorSpec, key: TensorSpec, value: TensorSpec, dropout_p: float = 0.0) -> Cost:
    """Query heads x queries x keys x (d_qk + d_v) MACs, 1 flop per score to scale it, and the softmax."""
    return total(*(_dense(q, k, v, dropout_p, False) for q, k, v in _items(query, key, value)), category="attention")


@HANDLES.add("""
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_fused_attention_overrideable_backward higher_order::flex_attention_backward
""")
def attention_backward(query: TensorSpec, key: TensorSpec, value: TensorSpec, dropout_p: float = 0.0) -> Cost:
    """Twice the forward MACs, the scaling, and the softmax's backward pass."""
    return total(*(_dense(q, k, v, dropout_p, True) for q, k, v in _items(query, key, value)), category="attention")


@HANDLES.add("_flash_attention_forward _flash_attention_forward_no_dropout_inplace")
@HANDLES.add("_flash_attention_backward", backward=True)
@HANDLES.add("_efficient_attention_forward", cum_seq_q="cu_seqlens_q")
@HANDLES.add("_efficient_attention_backward", cum_seq_q="cu_seqlens_q", backward=True)
@HANDLES.add("_cudnn_attention_forward", heads_first=True)
@HANDLES.add("_cudnn_attention_forward_no_dropout_inplace", heads_first=True, dropout_p=0.0)
@HANDLES.add("_cudnn_attention_backward", heads_first=True, backward=True)
def attention_kernel(
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    dropout_p: float,
    cum_seq_q: TensorSpec | None = None,
    seqused_k: TensorSpec | None = None,
    block_table: TensorSpec | None = None,
    heads_first: bool = False,
    backward: bool = False,
) -> Cost | None:
    """As `scaled_dot_product_attention`; unknown for packed sequences or a paged cache, whose lengths are values."""
    # (batch, length, heads, width), or (length, heads, width) with the sequences end to end
    if (cum_seq_q is not None and cum_seq_q.numel > 2) or seqused_k is not None or block_table is not None:
        return None
    q, k, v = (
        shape if heads_first and len(shape) == 4 else (*shape[:-3], shape[-2], shape[-3], shape[-1])
        for shape in (query.shape, key.shape, value.shape)
    )
    return _dense(q, k, v, dropout_p, backward)


@HANDLES.add("torch_attn::_varlen_attn torch_attn::_varlen_attn_out")
@HANDLES.add("torch_attn::_varlen_attn_backward", backward=True)
def packed_attention(
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    cu_seq_q: TensorSpec,
    max_q: int,
    max_k: int,
    lengths: Sequence[tuple[int, int]] | None = None,
    backward: bool = False,
) -> Cost:
    """As `scaled_dot_product_attention` for each sequence. Where the lengths are not known, each has the longest."""
    # (tokens, heads, width), with the sequences end to end. The tracer adds `lengths`: each one's queries and keys.
    heads, costs = query.shape[-2], []
    for queries, keys in [(max_q, max_k)] * (cu_seq_q.numel - 1) if lengths is None else lengths:
        shapes = ((heads, n, spec.shape[-1]) for n, spec in ((queries, query), (keys, key), (keys, value)))
        costs.append(_dense(next(shapes), next(shapes), next(shapes), 0.0, backward))
    return total(*costs, category="attention")


def _projection(x: TensorSpec, features: int, passes: int = 1) -> Cost:
    # (..., width) -> (..., features), with a bias
    return product(x.numel * features, TensorSpec((x.numel // x.shape[-1], features)), passes=passes)


@HANDLES.add("_native_multi_head_attention")
@HANDLES.add("_triton_multi_head_attention", need_weights=False)
def multi_head(
    query: TensorSpec, key: TensorSpec, num_head: int, need_weights: bool, average_attn_weights: bool = False
) -> Cost:
    """Four projections and the attention between them."""
    # (batch, length, width)
    width = query.shape[-1]
    pieces = [_projection(x, width) for x in (query, key, key, query)]
    for item in _items(query, key):
        q, k = ((*shape[:-2], num_head, shape[-2], width // num_head) for shape in item)
        pieces.append(_dense(q, k, k, 0.0, False))
        if need_weights and average_attn_weights:
            pieces.append(Cost(flops=prod(q[:-1]) * k[-2]))
    return total(*pieces, category="attention")


@HANDLES.add("_transformer_encoder_layer_fwd")
def encoder_layer(
    src: TensorSpec, num_heads: int, use_gelu: bool, norm_weight_1: TensorSpec, ffn_weight_1: TensorSpec
) -> Cost:
    """Self-attention, the two feed-forward layers, two layer norms and two residual sums."""
    hidden, width = ffn_weight_1.shape
    norm = layer_norm(src, (width,), norm_weight_1, norm_weight_1)
    widen = _projection(src, hidden, passes=1 + (GELU if use_gelu else RELU))
    narrow = _projection(TensorSpec((src.numel // width, hidden)), width)
    residuals = Cost(flops=2 * src.numel)
    return total(multi_head(src, src, num_heads, False), widen, narrow, norm, norm, residuals, category="attention")


@HANDLES.add("_transform_bias_rescale_qkv")
def bias_and_rescale(qkv: TensorSpec) -> Cost:
    """1 flop per element for the bias, and 1 more for each element of the queries."""
    return Cost(flops=qkv.numel + qkv.numel // 3, category="attention")
