"""Norms and softmax, forward and backward: reductions for the statistics, and element-wise steps that use them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from analyzer.graph import Placement
from analyzer.predict.fusion.dataflow import Dataflow, dense
from analyzer.predict.fusion.steps import Access, Read
from handles import TensorSpec


def softmax(flow: Dataflow) -> None:
    (out,), x, dims = flow.kernel.outputs, flow.widened(flow.operands()[0]), [flow.kernel.op.args["dim"]]
    largest, total = (flow.reduce([x], dims, _statistic(x, dims)) for _ in range(2))
    flow.store(out, flow.pointwise([x, largest, total], out, cost=4))


def softmax_backward(flow: Dataflow) -> None:
    op, (out,), (gradient, y) = flow.kernel.op, flow.kernel.outputs, flow.operands()[:2]
    dims = [op.args["dim"]]
    terms = gradient if "log" in op.name else flow.pointwise([gradient, y], out, "float32", cost=2)
    total = flow.reduce([terms], dims, _statistic(terms, dims))
    flow.store(out, flow.pointwise([terms, y, total], out, cost=4))


def batch_norm(flow: Dataflow) -> None:
    op, (out, *statistics), x = flow.kernel.op, flow.kernel.outputs, flow.operands()[0]
    if op.args.get("training", "no_training" not in op.name):
        _normalize(flow, _all_but_channels(x), statistics[:2])
        unused = statistics[2:]  # cuDNN's reserve
    else:
        flow.store(out, flow.pointwise(flow.operands(), out, cost=13))
        unused = statistics
    for place in unused:
        flow.store(place, flow.pointwise((), place))


def layer_norm(flow: Dataflow) -> None:
    """Or RMS norm, which has one statistic."""
    _normalize(flow, range(-len(flow.kernel.op.args["normalized_shape"]), 0), flow.kernel.outputs[1:])


def group_norm(flow: Dataflow) -> None:
    dims = range(1, len(flow.kernel.op.inputs[0].shape))
    # With the channels innermost, a group's elements are not adjacent.
    is_apart = flow.channels_last and len(dims) == 3 and flow.kernel.op.args["group"] > 1
    _normalize(flow, (2, 3) if is_apart else dims, flow.kernel.outputs[1:])


def _normalize(flow: Dataflow, dims: Sequence[int], statistics: Sequence[Placement]) -> None:
    out, x = flow.kernel.outputs[0], flow.widened(flow.operands()[0])
    found = [flow.reduce([x], dims, place, cost=3) for place in statistics]
    normalized = flow.pointwise([x, *found], out, "float32", cost=6)
    flow.store(out, flow.pointwise([normalized, *flow.operands_named("weight", "bias")], out, cost=3))
    for place, statistic in zip(statistics, found):
        flow.store(place, statistic)
    flow.normalized[found[-1].value] = normalized


def batch_norm_backward(flow: Dataflow) -> None:
    op = flow.kernel.op
    gradient, x = flow.operands_named("grad_out", "grad_output", "input")
    gradient = flow.widened(gradient)
    trains, dims = op.args.get("train", True), _all_but_channels(x)
    known = flow.operands_named(
        *(("save_mean", "save_invstd", "save_var") if trains else ("running_mean", "running_var"))
    )
    total = flow.reduce([gradient], dims, _statistic(x, dims))
    product = flow.reduce([gradient, x, *known[:1]], dims, _statistic(x, dims), cost=4)
    reads = [gradient, *known, *flow.operands_named("weight"), *((x, total, product) if trains else ())]
    _store_gradients(flow, [(reads, 16), ([product, *known[1:]], 1), ([total], 0)])


def layer_norm_backward(flow: Dataflow) -> None:
    """Or RMS norm's."""
    gradient, x, *statistics = flow.operands_named("grad_out", "input", "mean", "rstd")
    rank = len(x.place.spec.shape)
    leading = rank - len(flow.kernel.op.args["normalized_shape"])
    within, across = range(leading, rank), range(leading)
    normalized = flow.normalized.get(statistics[-1].value) or flow.pointwise([x, *statistics], x.place, "float32")
    scaled = flow.pointwise([gradient, *flow.operands_named("weight")], x.place, "float32")
    sums = [flow.reduce(reads, within, _statistic(x, within)) for reads in ([scaled, normalized], [scaled])]
    of_weight, of_bias = (
        flow.reduce(reads, across, _statistic(x, across)) for reads in ([gradient, normalized], [gradient])
    )
    reads = [scaled, normalized, *sums[: len(statistics)], statistics[-1]]
    _store_gradients(flow, [(reads, 8), ([of_weight], 0), ([of_bias], 0)])


def group_norm_backward(flow: Dataflow) -> None:
    """Sums over each sample's channel come first. The work on those is too small to take apart."""
    gradient, x, *small = flow.operands_named("grad_out", "input", "mean", "rstd", "weight")
    dims = range(2, len(x.place.spec.shape))
    sums = [flow.reduce(reads, dims, _statistic(x, dims)) for reads in ([gradient, x], [gradient])]
    factors = flow.pointwise([*sums, *small], sums[0].place, is_stored=True)
    of_weight, of_bias = (flow.reduce([each], [0], _statistic(each, [0])) for each in (factors, sums[1]))
    _store_gradients(
        flow, [([gradient, x, factors._replace(access=Access.SCATTERED)], 8), ([of_weight], 0), ([of_bias], 0)]
    )


def _store_gradients(flow: Dataflow, formulas: Sequence[tuple[list[Read], int]]) -> None:
    """The operands and the cost for the input, the weight and the bias. The kernel gives those that are asked for."""
    wanted = flow.kernel.op.args.get("output_mask", (True, True, True))
    for place, (reads, cost) in zip(flow.kernel.outputs, compress(formulas, wanted)):
        flow.store(place, flow.pointwise(reads, place, cost=cost))


def _all_but_channels(x: Read) -> list[int]:
    return [dim for dim in range(len(x.place.spec.shape)) if dim != 1]


def _statistic(x: Read, dims: Sequence[int]) -> Placement:
    shape = x.place.spec.shape
    reduced = {dim % max(len(shape), 1) for dim in dims}
    return dense(TensorSpec(tuple(1 if dim in reduced else size for dim, size in enumerate(shape))), x.place)
