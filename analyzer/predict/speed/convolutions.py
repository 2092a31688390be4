"""Convolutions. cuDNN runs one as a product, of the output's positions by the filters, on channels-last data."""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, Models, round_up
from analyzer.predict.speed.operands import is_channels_last, itemsize, placed
from analyzer.predict.speed.products import tiled
from handles import TensorSpec

MODELS = Models()

_CHANNEL_ALIGNMENT = {"float16": 8, "bfloat16": 8, "tf32": 4}
_FEWEST_CHANNELS = 4  # an image's three are padded to this
_WIDEST_WINDOW, _VECTOR_BYTES = 7, 16  # that cuDNN's fast depthwise kernels take, and load at a time
_Result = Literal["x", "weight", "y"]  # which tensor of a _Convolution a pass gives, or gives the gradient of


class _Convolution(NamedTuple):
    """A transposed convolution is the input's gradient of a plain one, so it is described as that one."""

    x: TensorSpec  # (batch, channels, *size)
    weight: TensorSpec  # (filters, channels / groups, *window)
    y: TensorSpec  # (batch, filters, *size)
    groups: int
    stride: int  # over all dimensions together
    is_dilated: bool
    is_channels_last: bool
    unit: str

    @property
    def window(self) -> int:
        return prod(self.weight.shape[2:])

    @property
    def nbytes(self) -> int:
        """A stride beyond the window skips inputs."""
        return self.x.nbytes * min(self.window, self.stride) // self.stride + self.weight.nbytes + self.y.nbytes

    @property
    def flops(self) -> int:
        return 2 * self.y.numel * prod(self.weight.shape[1:])


def _described(kernel: Kernel, result: TensorSpec, chip: Chip) -> _Convolution:
    args, x, weight = kernel.op.args, placed(kernel, "input"), placed(kernel, "weight")
    first, second = (result, x.spec) if args["transposed"] else (x.spec, result)
    stride = prod((args["stride"] * len(result.shape))[: len(result.shape) - 2])
    weight_has_layout = weight.spec.shape[1] > 1 and prod(weight.spec.shape[2:]) > 1  # otherwise both are the same
    layout = is_channels_last(x) or (weight_has_layout and is_channels_last(weight))
    unit = chip.unit(x.spec.dtype, "conv")
    return _Convolution(first, weight.spec, second, args["groups"], stride, max(args["dilation"]) > 1, layout, unit)


@MODELS.add("convolution _convolution")
def convolution(kernel: Kernel, chip: Chip) -> list[Demand]:
    """cuDNN adds no bias, so torch does that in a kernel of its own."""
    out = kernel.outputs[0].spec
    conv = _described(kernel, out, chip)
    demands = _pass(conv, "x" if kernel.op.args["transposed"] else "y", chip)
    if kernel.op.args["bias"] is not None and not _is_torchs_own(conv):
        demands.append(Demand("strided element-wise", 2 * out.nbytes, out.numel))
    return demands


@MODELS.add("convolution_backward")
def convolution_backward(kernel: Kernel, chip: Chip) -> list[Demand]:
    args = kernel.op.args
    gradient, (to_input, to_weight, to_bias) = args["grad_output"], args["output_mask"]
    conv = _described(kernel, gradient, chip)
    return [
        *(_pass(conv, "y" if args["transposed"] else "x", chip) if to_input else ()),
        *(_pass(conv, "weight", chip) if to_weight else ()),
        *([Demand("reduction", gradient.nbytes, gradient.numel)] if to_bias else ()),
    ]


def _pass(conv: _Convolution, result: _Result, chip: Chip) -> list[Demand]:
    """The kernels that give one of the three tensors, or its gradient, from the other two."""
    if conv.groups > 1 and conv.weight.shape[1] == 1:
        return [_depthwise(conv, result)]
    demand = _as_product(conv, result, chip)
    if conv.is_channels_last or conv.unit not in _CHANNEL_ALIGNMENT:
        return [demand]
    if conv.window == conv.stride == conv.groups == 1 and result != "weight":  # a plain product for each image
        is_aligned = not prod(conv.x.shape[2:]) % _CHANNEL_ALIGNMENT[conv.unit]
        return [demand._replace(family=f"{'' if is_aligned else 'unaligned '}1x1 convolution, channels first")]
    # Tensor cores need the channels last, so cuDNN transposes the operands. Its forward kernels store either layout.
    moved = (conv.x, conv.weight) if result == "y" else (conv.x, conv.y, conv.weight)
    changes = (Demand("layout change", 2 * spec.nbytes, spec.numel) for spec in moved if prod(spec.shape[2:]) > 1)
    return [demand, *changes]


def _as_product(conv: _Convolution, result: _Result, chip: Chip) -> Demand:
    """Its ``rows`` are the output's positions."""
    alignment = _CHANNEL_ALIGNMENT.get(conv.unit, 1)
    filters, channels = conv.weight.shape[0] // conv.groups, conv.weight.shape[1]
    is_aligned = not (channels % alignment or filters % alignment)
    is_first_layer = channels <= _FEWEST_CHANNELS and conv.groups == 1
    channels = round_up(channels, min(alignment, _FEWEST_CHANNELS) if is_first_layer else alignment)
    positions, taps = conv.y.numel // max(conv.weight.shape[0], 1), channels * conv.window
    m, n, k = {
        "y": (positions, filters, taps),
        "x": (positions * conv.stride, channels, round_up(filters, alignment) * -(-conv.window // conv.stride)),
        "weight": (filters, taps, positions),
    }[result]
    if alignment == 1:
        family = "float32 convolution"
    elif conv.groups > 1:
        family = "grouped convolution"
    elif is_first_layer:
        family = "first convolution"
    else:
        family = "convolution" if is_aligned else "unaligned convolution"
    family += "" if result == "y" or alignment == 1 else " backward"
    demand = tiled(family, conv.groups, m, n, k, conv.unit, conv.nbytes, chip)
    return demand._replace(flops=conv.flops, rows=positions)


def _depthwise(conv: _Convolution, result: _Result) -> Demand:
    """No tensor cores: a thread steps through the window of each of its outputs.

    Its ``elements`` are those steps, and its ``rows`` the outputs.
    """
    if _is_torchs_own(conv):
        family = "torch's depthwise convolution"
    elif not conv.is_channels_last:
        family = "depthwise convolution, channels first"
    elif max(conv.weight.shape[2:]) > _WIDEST_WINDOW:
        family = "wide depthwise convolution"
    elif conv.groups * itemsize(conv.x) % _VECTOR_BYTES:
        family = "unaligned depthwise convolution"
    else:
        family = "depthwise convolution"
    family += "" if result == "y" else " backward"
    taps = conv.flops // 2
    return Demand(family, conv.nbytes, taps, conv.y.numel, flops=conv.flops, padded_flops=conv.flops)


def _is_torchs_own(conv: _Convolution) -> bool:
    """With the channels first, torch hands cuDNN only the depthwise convolutions that it is fast for."""
    if conv.groups == 1 or conv.weight.shape[1] > 1 or conv.is_channels_last:
        return False
    window, width = conv.weight.shape[2:], conv.x.shape[-1]
    if conv.x.dtype != "float16" or conv.is_dilated or len(window) > 2:
        return True
    if prod(conv.x.shape[2:-1]) == 1 == conv.stride:
        return False
    return not (window in ((1, 1), (3, 3), (5, 5)) and width >= 7 and conv.stride in (1, 4))
