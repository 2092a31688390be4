"""The steps of each family of operators, apart from norms and convolutions."""

from __future__ import annotations

from math import prod

from analyzer.predict.fusion.dataflow import Dataflow, dense, scattered
from analyzer.predict.fusion.operators import COSTS, REUSING, WINDOWS
from analyzer.predict.fusion.steps import Kind
from handles import Op, TensorSpec
from handles.names import out_of_place

_LARGEST_WINDOW = 25  # elements; an average over overlapping windows that are larger is left to torch's kernel
_FEW_TAPS = 8  # a formula with more reads is stored


def elementwise(flow: Dataflow) -> None:
    op, outputs, reads = flow.kernel.op, flow.kernel.outputs, flow.operands()
    if op.name == "aten::copy_":
        reads = reads[1:]
    elif "out" in op.args:
        reads = reads[:-1]
    if out_of_place(op.name) in REUSING:
        position = op.name.endswith("_backward")  # which has the gradient first
        reads[position] = flow.widened(reads[position])
    cost = COSTS.get(out_of_place(op.name), 1 + (len(op.inputs) == 1 and "other" in op.args))
    for out in outputs:
        flow.store(out, flow.pointwise(reads, out, cost=cost))


def constant(flow: Dataflow) -> None:
    (out,) = flow.kernel.outputs
    flow.store(out, flow.pointwise(flow.operands_named("value"), out))


def allocation(flow: Dataflow) -> None:
    """A buffer for others to fill. No kernel runs."""
    (out,) = flow.kernel.outputs
    flow.store(out, flow.add(Kind.LIBRARY, (), out, 0, is_repeatable=False))


def random(flow: Dataflow) -> None:
    op, (out,) = flow.kernel.op, flow.kernel.outputs
    odds = flow.operands_named("p") if "p" in op.args or op.name != "aten::bernoulli" else flow.operands()
    flow.store(out, flow.pointwise(odds, out, is_repeatable=False, is_stored=True))


def dropout(flow: Dataflow) -> None:
    out, mask = flow.kernel.outputs
    kept = flow.pointwise((), mask, cost=4, is_repeatable=False)
    flow.store(out, flow.pointwise([*flow.operands(), kept], out, cost=3))
    flow.store(mask, kept)


def relu_backward(flow: Dataflow) -> None:
    """The comparison is a step of its own, since a mask is cheaper to keep than the activation."""
    (out,), (gradient, activation) = flow.kernel.outputs, flow.operands()[:2]
    mask = flow.pointwise([activation], out, "bool", cost=2)
    flow.store(out, flow.pointwise([gradient, mask], out, cost=2))


def reduction(flow: Dataflow) -> None:
    op, x = flow.kernel.op, flow.operands()[0]
    if "other" in op.args:  # max and min of two tensors
        return elementwise(flow)
    dims = op.args.get("dim")
    dims = (dims,) if isinstance(dims, int) else dims or range(len(x.place.spec.shape))
    for out in flow.kernel.outputs:
        flow.store(out, flow.reduce([x], dims, out))


def loss(flow: Dataflow) -> None:
    (out,), reads = flow.kernel.outputs, flow.operands()
    each = flow.pointwise(reads, reads[0].place, out.spec.dtype, cost=5)
    flow.store(out, flow.reduce([each], range(len(each.place.spec.shape)), out))


def nll_loss(flow: Dataflow) -> None:
    """Only the scores of the targets are read."""
    (out, total), (scores, target, *weights) = flow.kernel.outputs, flow.operands()
    picked = flow.pointwise([target, scattered(scores, target.elements), *weights], target.place, "float32", cost=8)
    dims = range(len(target.place.spec.shape))
    flow.store(out, flow.reduce([picked], dims, out))
    flow.store(total, flow.reduce([target, *weights], dims, total))


def nll_loss_backward(flow: Dataflow) -> None:
    """Each element follows from a comparison of its class with the target."""
    (out,), reads = flow.kernel.outputs, flow.operands_named("grad_output", "target", "weight", "total_weight")
    flow.store(out, flow.pointwise(reads, out, cost=16))


def rearrangement(flow: Dataflow) -> None:
    (out,), reads = flow.kernel.outputs, flow.operands()
    if not any(flow.kernel.op.args.get("pad", (1,))):
        return elementwise(flow)
    flow.store(out, flow.pointwise(map(scattered, reads), out, cost=4, is_repeatable=False))


def concatenation(flow: Dataflow) -> None:
    (out,), parts = flow.kernel.outputs, [scattered(read) for read in flow.operands() if read.elements]
    if len(flow.kernel.inputs) == 1:
        return elementwise(flow)
    flow.store(out, flow.add(Kind.CONCAT, parts, out, out.spec.numel, cost=4 * len(parts), is_repeatable=False))


def lookup(flow: Dataflow) -> None:
    (out,), (table, *indices) = flow.kernel.outputs, flow.operands()
    if has_mask(flow.kernel.op):
        flow.call(flow.kernel)
        return
    reads = [scattered(table, out.spec.numel), *indices]
    flow.store(out, flow.pointwise(reads, out, cost=2, is_repeatable=flow.kernel.op.name != "aten::embedding"))


def has_mask(op: Op) -> bool:
    """Whether it is indexed by one."""
    indices = op.args.get("indices")
    return isinstance(indices, tuple) and any(getattr(index, "dtype", "") in ("bool", "uint8") for index in indices)


def window(flow: Dataflow) -> None:
    """Pooling and resampling. Of a maximum's position only the offset in its window is kept, which takes a byte."""
    op, (out, *positions), (x, *_) = flow.kernel.op, flow.kernel.outputs, flow.operands()
    size = tuple(op.args.get("kernel_size", ()))
    taps = WINDOWS[op.name] or prod(size * (1 + (len(size) == 1))) * bool(size) or -(-x.elements // out.spec.numel)
    overlaps = tuple(op.args.get("stride") or size) != size or not size
    if taps > _LARGEST_WINDOW and overlaps and "avg_pool" in op.name:
        flow.call(flow.kernel)
        return
    reads = [scattered(x, taps * out.spec.numel), *flow.operands_named("grid")]
    traits = {"cost": 2 * taps, "is_repeatable": False, "is_window": True, "is_stored": taps > _FEW_TAPS}
    flow.store(out, flow.pointwise(reads, out, None, **traits))
    for place in positions:
        flow.store(place, flow.pointwise([flow.pointwise(reads, place, "int8", **traits)], place, cost=4))


def scatter(flow: Dataflow) -> None:
    """Into a copy of the first operand, unless it is in place."""
    op, (out,), (target, *reads) = flow.kernel.op, flow.kernel.outputs, flow.operands()
    if has_mask(op):
        if op.inputs[-1].numel == 1:  # this is a `where`
            return elementwise(flow)
        flow.call(flow.kernel)
        return
    if out.storage != target.place.storage:
        target = flow.pointwise([target], out)
    elements = max((read.place.spec.numel for read in reads), default=1)
    flow.store(out, flow.update(target, reads, elements))


def accumulation(flow: Dataflow) -> None:
    """The sums are made in float32, and cast afterwards."""
    (out,), gradient = flow.kernel.outputs, flow.operands()[0]
    zeros = flow.pointwise((), dense(TensorSpec(out.spec.shape), out))
    sums = flow.update(zeros, [gradient, *flow.operands_named("indices")], gradient.place.spec.numel)
    flow.store(out, sums if out.spec.dtype == "float32" else flow.pointwise([sums], out))
