"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from handles.records import Cost, TensorSpec
from handles.table import Table

HANDLES = Table()

_STATISTICS = 4  # per element: the sum for the mean, centring, squaring, the sum for the variance
_PER_GROUP = 2  # per mean and variance: adding epsilon, the reciprocal root


def _present(*tensors: TensorSpec | None) -> int:
    return sum(tensor is not None for tensor in tensors)


def _rough(x: TensorSpec, weight: TensorSpec | None) -> int:
    return (4 + _present(weight)) * x.numel  # fvcore's estimate for a norm that measures its input


def standardise(x: TensorSpec, groups: int, weight: TensorSpec | None, bias: TensorSpec | None) -> Cost:
    """A norm that measures a mean and a variance for each of ``groups`` sets of elements."""
    flops = (_STATISTICS + 1 + _present(weight, bias)) * x.numel + _PER_GROUP * groups
    return Cost(flops=flops, fvcore=_rough(x, weight), category="norm")


def _rows(x: TensorSpec, normalized_shape: Sequence[int]) -> int:
    row = prod(x.shape[len(x.shape) - len(normalized_shape) :])
    return x.numel // row if row else 0


@HANDLES.add("""
    batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_impl_index
    cudnn_batch_norm miopen_batch_norm
""")
@HANDLES.add("_batch_norm_with_update _batch_norm_with_update_functional", training=True)
@HANDLES.add(
    """_native_batch_norm_legit_no_training _batch_norm_no_update quantized_batch_norm quantized::batch_norm
    quantized::batch_norm1d quantized::batch_norm2d quantized::batch_norm3d onednn::qbatch_norm2d""",
    training=False,
)
@HANDLES.add(
    "quantized::batch_norm_relu quantized::batch_norm1d_relu quantized::batch_norm2d_relu quantized::batch_norm3d_relu",
    training=False,
    fused=1,
)
def batch_norm(
    x: TensorSpec, training: bool, weight: TensorSpec | None = None, bias: TensorSpec | None = None, fused: int = 0
) -> Cost:
    """With stored statistics, 2 flops per element; in training, as `layer_norm` with a row for each channel."""
    # (batch, channels, ...)
    if training:
        return standardise(x, x.shape[1] if x.numel else 0, weight, bias)
    size = x.numel
    return Cost(flops=(2 + fused) * size, fvcore=(1 + _present(weight)) * size, thop=2 * size, category="norm")


@HANDLES.add("layer_norm native_layer_norm quantized::layer_norm")
def layer_norm(
    x: TensorSpec, normalized_shape: Sequence[int], weight: TensorSpec | None = None, bias: TensorSpec | None = None
) -> Cost:
    """5 flops per element, 1 more for each of a weight and a bias, and 2 per row."""
    return standardise(x, _rows(x, normalized_shape), weight, bias)


@HANDLES.add("group_norm quantized::group_norm")
@HANDLES.add("native_group_norm", num_groups="group")
def group_norm(
    x: TensorSpec, num_groups: int, weight: TensorSpec | None = None, bias: TensorSpec | None = None
) -> Cost:
    """As `layer_norm`, with a row for each group of each sample."""
    return standardise(x, x.shape[0] * num_groups, weight, bias)


@HANDLES.add("instance_norm quantized::instance_norm")
def instance_norm(
    x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None, use_input_stats: bool = True
) -> Cost:
    """As `layer_norm`, with a row for each channel of each sample; with stored statistics, 2 flops per element."""
    if use_input_stats:
        return standardise(x, prod(x.shape[:2]), weight, bias)
    return Cost(flops=2 * x.numel, fvcore=_rough(x, weight), category="norm")


@HANDLES.add("rms_norm _fused_rms_norm")
def rms_norm(x: TensorSpec, normalized_shape: Sequence[int], weight: TensorSpec | None = None) -> Cost:
    """3 flops per element, 1 more for a weight, and 2 per row."""
    return Cost(flops=(3 + _present(weight)) * x.numel + _PER_GROUP * _rows(x, normalized_shape), category="norm")


@HANDLES.add("batch_norm_stats batch_norm_update_stats")
def batch_statistics(x: TensorSpec) -> Cost:
    """The measuring half of a synchronised batch norm: 4 flops per element and 2 per channel."""
    return Cost(flops=_STATISTICS * x.numel + _PER_GROUP * x.shape[1], fvcore=3 * x.numel, category="norm")


@HANDLES.add("batch_norm_elemt")
def batch_scaling(x: TensorSpec, weight: TensorSpec | None = None, bias: TensorSpec | None = None) -> Cost:
    """The other half: 1 flop per element, and 1 more for each of a weight and a bias."""
    return Cost(flops=(1 + _present(weight, bias)) * x.numel, fvcore=(1 + _present(weight)) * x.numel, category="norm")


@HANDLES.add("_weight_norm _weight_norm_interface", each=3)
@HANDLES.add("_weight_norm_interface_backward batch_norm_backward_reduce", each=5)
@HANDLES.add("batch_norm_gather_stats batch_norm_gather_stats_with_counts", each=6, x="mean")
@HANDLES.add("batch_norm_backward_elemt", each=8)
def per_element(x: TensorSpec, each: int) -> Cost:
    """`each` flops per element."""
    return Cost(flops=each * x.numel, category="norm")


@HANDLES.add("native_layer_norm_backward native_group_norm_backward")
@HANDLES.add("native_batch_norm_backward", measured="train")
@HANDLES.add("batch_norm_backward", measured="update")
@HANDLES.add("cudnn_batch_norm_backward miopen_batch_norm_backward", output_mask=(True, True, True))
def norm_backward(
    x: TensorSpec, output_mask: Sequence[bool], weight: TensorSpec | None = None, measured: bool = True
) -> Cost:
    """Per element: 2 flops to normalise again, 7 for the input (8 with a weight), 2 for the weight, 1 for the bias."""
    to_input, to_weight, to_bias = output_mask
    again = 2 * (to_weight or (to_input and measured))
    through = 7 + _present(weight) if measured else 1  # stored statistics make the layer a plain scaling
    return per_element(x, again + through * to_input + 2 * to_weight + to_bias)


@HANDLES.add("_fused_rms_norm_backward")
def rms_norm_backward(x: TensorSpec, output_mask: Sequence[bool], weight: TensorSpec | None = None) -> Cost:
    """Per element: 1 flop to normalise again, 5 for the input (6 with a weight), 2 for the weight."""
    to_input, to_weight = output_mask
    return per_element(x, 1 + (5 + _present(weight)) * to_input + 2 * to_weight)
