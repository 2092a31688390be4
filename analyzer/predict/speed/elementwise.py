"""Element-wise kernels and copies, whose speed depends on how their operands lie."""

from __future__ import annotations

from analyzer.graph import Kernel, Placement
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, Models
from analyzer.predict.speed.operands import innermost, is_channels_last, is_dense, total_bytes
from handles.free import FILLS
from handles.names import operator_key
from handles.traffic import bytes_moved

MODELS = Models()

# These take tens of instructions an element, where a sum or a ReLU takes one.
_COSTLY = frozenset("gelu mish softplus erf erfc erfinv tanh sin cos tan elu silu log1p expm1 lgamma digamma".split())


def _steps(tensor: Placement) -> list[int]:
    return [stride for size, stride in zip(tensor.spec.shape, tensor.strides or ()) if size > 1]


def _sweep(read: tuple[Placement, ...], written: tuple[Placement, ...], is_costly: bool = False) -> Demand:
    """Operands that are all alike are loaded in vectors. Otherwise each element's addresses are worked out."""
    out, nbytes = written[0], total_bytes(read) + total_bytes(written)
    operands = [x for x in read if x.spec.numel > 1]
    whole = [x for x in operands if x.spec.shape == out.spec.shape and all(_steps(x))]
    if any(innermost(x) != innermost(out) for x in whole):
        family = "transposing"
    elif len(whole) < len(operands) or not is_dense(out) or any(_steps(x) != _steps(out) for x in whole):
        family = "strided element-wise"
    elif len({x.spec.dtype for x in (*operands, out)} - {"bool"}) > 1:
        family = "cast"
    else:
        family = "costly element-wise" if is_costly else "element-wise"
    return Demand(family, nbytes, out.spec.numel)


@MODELS.add("""
    clone _to_copy where masked_fill tril triu flip threshold_backward hardtanh_backward hardswish hardswish_backward
    hardsigmoid_backward gelu_backward silu_backward _prelu_kernel glu native_dropout_backward mse_loss_backward
    _thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward
""")
def pointwise(kernel: Kernel, chip: Chip) -> list[Demand]:
    """Also for every operator that torch tags as pointwise."""
    return [_sweep(kernel.inputs, kernel.outputs or kernel.inputs[:1], operator_key(kernel.op.name) in _COSTLY)]


@MODELS.add("copy")
def copy(kernel: Kernel, chip: Chip) -> list[Demand]:
    return [_sweep(kernel.inputs[1:], kernel.inputs[:1])]


@MODELS.add(FILLS)
def fill(kernel: Kernel, chip: Chip) -> list[Demand]:
    return [_sweep((), kernel.outputs)]


@MODELS.add("native_dropout bernoulli normal rand randn rand_like randn_like uniform exponential")
def draw(kernel: Kernel, chip: Chip) -> list[Demand]:
    return [Demand("random numbers", bytes_moved(kernel.op), kernel.outputs[0].spec.numel)]


@MODELS.add("cat stack")
def concatenate(kernel: Kernel, chip: Chip) -> list[Demand]:
    """Pieces that lie as the result does are copied in one launch."""
    out = kernel.outputs[0]
    pieces = [x for x in kernel.inputs if x.spec.numel]
    if all(is_dense(x) and x.spec.dtype == out.spec.dtype for x in pieces):
        family = "concatenation, channels last" if is_channels_last(out) else "concatenation"
        return [Demand(family, 2 * out.spec.nbytes, out.spec.numel)]
    return [Demand("strided element-wise", 2 * out.spec.nbytes, out.spec.numel)]


@MODELS.add("constant_pad_nd slice_backward select_backward diagonal_backward slice_scatter select_scatter")
def pad(kernel: Kernel, chip: Chip) -> list[Demand]:
    """The whole result is filled, and the input then copied into it."""
    out, inner = kernel.outputs[0].spec, kernel.inputs[-1].spec
    return [
        Demand("element-wise", out.nbytes, out.numel),
        Demand("strided element-wise", 2 * inner.nbytes, inner.numel),
    ]


@MODELS.add("roll")
def roll(kernel: Kernel, chip: Chip) -> list[Demand]:
    """A kernel for each dimension."""
    out = kernel.outputs[0].spec
    return [Demand("strided element-wise", 2 * out.nbytes, out.numel)] * len(kernel.op.args["shifts"])
