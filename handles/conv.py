"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from handles.products import fused_steps, product, total
from handles.records import Cost, TensorSpec
from handles.resample import blend
from handles.shapes import is_complex, reals
from handles.table import Table

HANDLES = Table()


def _terms(x: TensorSpec, weight: TensorSpec, out: TensorSpec, transposed: bool) -> int:
    # weight: (c_out, c_in / groups, *kernel), which each output element gathers over;
    # transposed: (c_in, c_out / groups, *kernel), which each input element scatters over
    return (x if transposed else out).numel * prod(weight.shape[1:])


def _three_real(terms: int, x: TensorSpec, weight: TensorSpec, out: TensorSpec, bias: TensorSpec | None) -> Cost:
    # torch convolves the real parts (a), the imaginary parts (b) and their sums (c): a - b + i * (c - a - b)
    part = TensorSpec(out.shape)
    plain = product(terms, part)
    biased = plain if bias is None else product(terms, part, passes=1, thop=part.numel)
    sums = x.numel + weight.numel + (0 if bias is None else bias.numel) + (3 + 2 + 2) * out.numel
    return total(biased, plain, biased, Cost(flops=sums), category="conv")


@HANDLES.add("""
    conv1d conv2d conv3d convolution _convolution _convolution_mode convolution_overrideable cudnn_convolution
    miopen_convolution miopen_depthwise_convolution mkldnn_convolution _mps_convolution _nnpack_spatial_convolution
    _conv_depthwise2d conv_depthwise3d thnn_conv2d _slow_conv2d_forward slow_conv3d slow_conv3d_forward
    slow_conv_dilated2d slow_conv_dilated3d
""")
@HANDLES.add(
    """conv_transpose1d conv_transpose2d conv_transpose3d cudnn_convolution_transpose miopen_convolution_transpose
    _mps_convolution_transpose slow_conv_transpose2d slow_conv_transpose3d""",
    transposed=True,
)
@HANDLES.add("cudnn_convolution_relu miopen_convolution_relu", fused=1)
@HANDLES.add("cudnn_convolution_add_relu miopen_convolution_add_relu", fused=2)
def convolution(
    x: TensorSpec,
    weight: TensorSpec,
    out: TensorSpec,
    bias: TensorSpec | None = None,
    transposed: bool = False,
    fused: int = 0,
) -> Cost:
    """Output elements (input elements, if transposed) x channels of a group x kernel MACs."""
    terms, biased = _terms(x, weight, out, transposed), bias is not None
    if is_complex(out):
        return _three_real(terms, x, weight, out, bias)
    return product(terms, out, "conv", passes=biased + fused, thop=biased * out.numel)


@HANDLES.add(
    """quantized::conv1d quantized::conv2d quantized::conv3d quantized::conv1d_dynamic quantized::conv2d_dynamic
    quantized::conv3d_dynamic _quantized::conv2d _quantized::conv3d"""
)
@HANDLES.add(
    """quantized::conv1d_relu quantized::conv2d_relu quantized::conv3d_relu quantized::conv2d_add
    _quantized::conv2d_relu _quantized::conv3d_relu""",
    fused=1,
)
@HANDLES.add("quantized::conv2d_add_relu", fused=2)
@HANDLES.add(
    """quantized::conv_transpose1d quantized::conv_transpose2d quantized::conv_transpose3d
    quantized::conv_transpose1d_dynamic quantized::conv_transpose2d_dynamic quantized::conv_transpose3d_dynamic
    _quantized::conv_transpose1d _quantized::conv_transpose2d""",
    transposed=True,
)
def packed_convolution(
    x: TensorSpec,
    out: TensorSpec,
    packed_weight: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    transposed: bool = False,
    fused: int = 0,
) -> Cost | None:
    """As the float convolution."""
    kernel = packed_weight or weight  # an older overload has the second name
    return convolution(x, kernel, out, bias, transposed, fused) if isinstance(kernel, TensorSpec) else None


@HANDLES.add(
    "onednn::qconv_pointwise onednn::qconv1d_pointwise onednn::qconv2d_pointwise onednn::qconv3d_pointwise", weight="qw"
)
@HANDLES.add("mkldnn::_convolution_pointwise", weight="W", bias="B")
def onednn_convolution(
    weight: TensorSpec,
    out: TensorSpec,
    bias: TensorSpec | None = None,
    attr: str | None = None,
    binary_attr: str | None = None,
    unary_attr: str | None = None,
) -> Cost:
    """As the float convolution, and 1 per output for each fused step."""
    return convolution(out, weight, out, bias, fused=fused_steps(attr, binary_attr, unary_attr))


@HANDLES.add("conv_tbc")
def time_batch_channel(weight: TensorSpec, out: TensorSpec) -> Cost:
    """Output elements x kernel x input channels MACs."""
    # weight: (kernel, c_in, c_out)
    return product(out.numel * prod(weight.shape[:2]), out, "conv", passes=1, thop=out.numel)


@HANDLES.add("convolution_backward convolution_backward_overrideable", x="input")
@HANDLES.add("_slow_conv2d_backward mps_convolution_backward", x="self")
@HANDLES.add("mps_convolution_transpose_backward", x="self", transposed=True)
def convolution_backward(
    grad_output: TensorSpec, x: TensorSpec, weight: TensorSpec, output_mask: Sequence[bool], transposed: bool = False
) -> Cost:
    """The forward MACs once for the input's gradient and once for the weight's, each only if it is needed."""
    terms = _terms(x, weight, grad_output, transposed)
    pieces = [product(terms, gradient) for gradient, needed in zip((x, weight), output_mask) if needed]
    if any(output_mask[2:]):  # the bias: a sum over all but the channels
        channels = TensorSpec((grad_output.shape[1 - len(weight.shape)],), grad_output.dtype)
        pieces.append(Cost(flops=max(reals(grad_output) - reals(channels), 0)))
    return total(*pieces, category="conv")


def _samples(x: TensorSpec, offset: TensorSpec, offset_groups: int) -> int:
    # offset: (batch, 2 * offset_groups * kernel, *out); every input channel is sampled at each of its group's points
    return offset.numel // (2 * offset_groups) * x.shape[1]


@HANDLES.add("torchvision::deform_conv2d")
def deformable(
    x: TensorSpec, weight: TensorSpec, offset: TensorSpec, out: TensorSpec, offset_groups: int, use_mask: bool
) -> Cost:
    """A plain convolution with a bias, and 7 flops per bilinear sample (8 with a mask)."""
    sampling = Cost(flops=(blend(4) + use_mask) * _samples(x, offset, offset_groups))
    # The operator is always handed a bias, zeros if the layer has none, so thop's term for one cannot be told.
    return total(product(_terms(x, weight, out, False), out, passes=1), sampling, category="conv")


@HANDLES.add("torchvision::_deform_conv2d_backward", x="input")
def deformable_backward(
    grad: TensorSpec, x: TensorSpec, weight: TensorSpec, offset: TensorSpec, offset_groups: int, use_mask: bool
) -> Cost:
    """Twice the forward pass: the kernel makes every gradient."""
    sampling = Cost(flops=2 * (blend(4) + use_mask) * _samples(x, offset, offset_groups))
    return total(convolution_backward(grad, x, weight, (True, True, True)), sampling, category="conv")
