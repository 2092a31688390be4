"""Whether Inductor runs a graph's convolutions channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from analyzer.graph import Node, Placement
from handles import Op

CONVOLUTIONS = frozenset(("aten::convolution", "aten::_convolution"))
# Inductor leaves a graph alone that has 300 nodes for each convolution. With its views, inputs and decompositions, a
# graph has about this many nodes for each eager kernel.
_NODES_PER_CONVOLUTION, _NODES_PER_KERNEL = 300, 4
# The time that Inductor expects channels-last to take, as a share of the other layout's.
_EXPECTED_TIME = {"grouped": 1.358, "small": 0.783, "narrowing": 0.725, "other": 0.823}
_FEW_CHANNELS = 64


def prefers_channels_last(forward: Sequence[Node], is_training: bool) -> bool:
    ops = [kernel.op for node in forward for kernel in node.kernels]
    convolutions = [op for op in ops if op.name in CONVOLUTIONS]
    if len(ops) * _NODES_PER_KERNEL >= _NODES_PER_CONVOLUTION * len(convolutions):
        return False
    if is_training:
        return not (
            any(_is_grouped(op) or _is_narrowing(op) for op in convolutions) or all(map(_is_small, convolutions))
        )
    return sum(_macs(op) * (_EXPECTED_TIME[_family(op)] - 1) for op in convolutions) <= 0


def channels_last(place: Placement) -> Placement:
    if len(place.spec.shape) != 4:
        return place
    _, channels, height, width = place.spec.shape
    return place._replace(strides=(height * width * channels, 1, width * channels, channels))


def is_channels_last(place: Placement) -> bool:
    """Whether the strides are in that order. A dimension of size 1 has no say."""
    strides = [place.strides[dim] for dim in (1, 3, 2, 0) if place.strides and place.spec.shape[dim] > 1]
    return strides == sorted(strides)


def _family(op: Op) -> str:
    return "grouped" if _is_grouped(op) else "small" if _is_small(op) else "narrowing" if _is_narrowing(op) else "other"


def _is_grouped(op: Op) -> bool:
    """A depthwise convolution is not."""
    return bool(op.args["groups"] > 1 and op.inputs[1].shape[1] > 1)


def _is_small(op: Op) -> bool:
    return max(op.inputs[1].shape[:2]) <= _FEW_CHANNELS


def _is_narrowing(op: Op) -> bool:
    outputs, inputs, height = op.inputs[1].shape[:3]
    return 2 * outputs <= inputs and height > 1


def _macs(op: Op) -> int:
    return (op.inputs[0] if op.args["transposed"] else op.outputs[0]).numel * prod(op.inputs[1].shape[1:])
