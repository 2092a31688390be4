"""Indexing that accumulates: scatters, bags of embeddings, and the gradients of look-ups and padding."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from handles.records import Cost, TensorSpec
from handles.shapes import broadcast, reals, width
from handles.table import Table

HANDLES = Table()

_MEAN = 1  # embedding_bag's modes are sum, mean and max


@HANDLES.add("scatter")
@HANDLES.add("scatter_add", reduce=True)
@HANDLES.add("scatter_reduce")
def scatter(index: TensorSpec, out: TensorSpec, reduce: str | bool = False) -> Cost:
    """1 flop per index if it reduces, and 1 per output for a mean; else free."""
    return Cost(flops=(bool(reduce) * index.numel + (reduce == "mean") * out.numel) * width(out))


@HANDLES.add("index_add index_reduce")
def index_add(source: TensorSpec, out: TensorSpec, alpha: complex = 1, reduce: str = "sum") -> Cost:
    """1 flop per element of the source, 2 if `alpha` is not 1, and 1 per output for a mean."""
    return Cost(flops=(1 + (alpha != 1)) * reals(source) + (reduce == "mean") * reals(out))


@HANDLES.add("index_put _index_put_impl _unsafe_index_put")
@HANDLES.add("_unsafe_masked_index_put_accumulate", accumulate=True)
def index_put(x: TensorSpec, indices: Sequence[TensorSpec | None], values: TensorSpec, accumulate: bool) -> Cost:
    """1 flop per entry if it accumulates; else free."""
    if not accumulate:
        return Cost()
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):  # only the values show what a mask picks
        return Cost(flops=values.numel * width(x))
    whole = prod(size for dim, size in enumerate(x.shape) if dim not in given)
    return Cost(flops=prod(broadcast(*(index.shape for index in given.values()))) * whole * width(x))


@HANDLES.add("put")
def put(source: TensorSpec, accumulate: bool) -> Cost:
    """1 flop per entry if it accumulates; else free."""
    return Cost(flops=accumulate * reals(source))


@HANDLES.add("bincount")
def bincount(weights: TensorSpec | None = None) -> Cost:
    """1 flop per weight; free without weights."""
    return Cost(flops=0 if weights is None else reals(weights))


@HANDLES.add("col2im unfold_backward embedding_backward embedding_dense_backward")
@HANDLES.add("_segment_reduce_backward", x="data")
def accumulate(x: TensorSpec) -> Cost:
    """1 flop per element, to add it in its place."""
    return Cost(flops=reals(x))


@HANDLES.add("""
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward
""")
def padding_backward(grad_output: TensorSpec, out: TensorSpec) -> Cost:
    """1 flop per element of the padding, to add it to the one that it copied."""
    return Cost(flops=max(reals(grad_output) - reals(out), 0))


@HANDLES.add("""
    embedding_bag _embedding_bag _embedding_bag_forward_only quantized::embedding_bag_byte
    quantized::embedding_bag_4bit quantized::embedding_bag_byte_rowwise_offsets
    quantized::embedding_bag_4bit_rowwise_offsets quantized::embedding_bag_2bit_rowwise_offsets
""")
def embedding_bag(
    indices: TensorSpec, out: TensorSpec, mode: int, per_sample_weights: TensorSpec | None = None
) -> Cost:
    """1 flop per element fetched, 2 with weights, and 1 per output for a mean."""
    # -> (bags, features)
    fetched = indices.numel * out.shape[-1]
    return Cost(flops=(1 + (per_sample_weights is not None)) * fetched + (mode == _MEAN) * out.numel)


@HANDLES.add("_embedding_bag_backward _embedding_bag_dense_backward")
def embedding_bag_backward(
    grad: TensorSpec, indices: TensorSpec, mode: int, per_sample_weights: TensorSpec | None = None
) -> Cost:
    """As the forward pass."""
    return embedding_bag(indices, grad, mode, per_sample_weights)


@HANDLES.add("_embedding_bag_per_sample_weights_backward", each=2)
@HANDLES.add("embedding_renorm", each=3)
def per_fetched(x: TensorSpec, indices: TensorSpec, each: int) -> Cost:
    """`each` flops per element of the rows that are looked up."""
    return Cost(flops=each * indices.numel * x.shape[-1])
