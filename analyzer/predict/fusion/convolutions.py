"""A convolution stays with cuDNN, but its bias and its layout become the compiler's."""

from __future__ import annotations

from dataclasses import replace

from analyzer.graph import Kernel
from analyzer.predict.fusion.dataflow import Dataflow, dense
from analyzer.predict.fusion.layout import channels_last, is_channels_last
from analyzer.predict.fusion.steps import Kind, Read


def convolution(flow: Dataflow) -> None:
    op, operands = flow.kernel.op, flow.operands()
    if bias := operands[2:]:
        op = replace(op, inputs=op.inputs[:2], args={**op.args, "bias": None})
    (result,) = _call(flow, Kernel(op, (), flow.kernel.outputs), operands[:2])
    if bias:  # it is taken out only after the partition, which sees the sum as the convolution's result
        flow.store(result.place, flow.pointwise([result, *bias], result.place, is_repeatable=False))


def convolution_backward(flow: Dataflow) -> None:
    (op, _, outputs), operands = flow.kernel, flow.operands()
    *wanted, has_bias = op.args["output_mask"]
    if has_bias:
        gradient, of_bias, outputs = operands[0], outputs[-1], outputs[:-1]
        dims = [dim for dim in range(len(gradient.place.spec.shape)) if dim != 1]
        flow.store(of_bias, flow.reduce([gradient], dims, of_bias))
        op = replace(op, outputs=op.outputs[:-1], args={**op.args, "output_mask": (*wanted, False)})
    if outputs:
        _call(flow, Kernel(op, (), outputs), operands)


def _call(flow: Dataflow, kernel: Kernel, operands: list[Read]) -> list[Read]:
    outputs = kernel.outputs
    if flow.channels_last and len(operands[-1].place.spec.shape) == 4:
        operands, outputs = [_relaid(flow, read) for read in operands], tuple(map(channels_last, outputs))
    return flow.call(Kernel(kernel.op, tuple(read.place for read in operands), outputs), operands)


def _relaid(flow: Dataflow, read: Read) -> Read:
    """A generated kernel writes whichever layout is wanted, and so does a convolution. Anything else is copied."""
    maker, place = read.value.maker, read.place
    is_fixed = maker is None or (maker.kind is Kind.LIBRARY and "convolution" not in maker.source.op.name)
    if not is_fixed or is_channels_last(place):
        return read._replace(place=channels_last(place))
    if (read.value, place) not in flow.relaid:
        flow.relaid[read.value, place] = flow.pointwise([read], channels_last(dense(place.spec, place)))
    return flow.relaid[read.value, place]
