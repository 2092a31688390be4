"""Contractions over labelled dimensions, pair by pair in the order that torch takes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from math import prod

from handles.products import product, total
from handles.records import Cost, Op, TensorSpec
from handles.shapes import is_complex, reals
from handles.table import Table

HANDLES = Table()

Operand = dict[Hashable, int]  # label -> size


def _contract(operands: list[Operand], kept: Collection[Hashable], dtype: str, path: Sequence[int] | None) -> Cost:
    long = {label for operand in operands for label, size in operand.items() if size != 1}
    # A dimension of size 1 that is broadcast against a longer one is as good as absent.
    pending = [{label: n for label, n in operand.items() if n != 1 or label not in long} for operand in operands]
    steps = iter(path or ())
    costs = []

    def spec(operand: Operand) -> TensorSpec:
        return TensorSpec(tuple(operand.values()), dtype)

    def summed(operand: Operand, needed: Collection[Hashable]) -> Operand:
        rest = {label: size for label, size in operand.items() if label in needed}
        costs.append(Cost(flops=max(reals(spec(operand)) - reals(spec(rest)), 0)))
        return rest

    while len(pending) > 1:
        first, second = sorted((next(steps), next(steps))) if path else (0, 1)
        b, a = pending.pop(second), pending.pop(first)
        later = {*kept, *(label for operand in pending for label in operand)}
        a, b = summed(a, {*later, *b}), summed(b, {*later, *a})
        both = a | b
        result = {label: size for label, size in both.items() if label in later}
        if len(result) < len(both):
            costs.append(product(prod(both.values()), spec(result)))
        else:
            costs.append(_elementwise(spec(result)))
        pending.insert(len(pending) if path else 0, result)
    summed(pending[0], kept)
    return total(*costs, category="matmul" if any(cost.activations for cost in costs) else "other")


def _elementwise(out: TensorSpec) -> Cost:
    return Cost(flops=6 * out.numel if is_complex(out) else reals(out))


def _labels(term: str, rank: int) -> list[Hashable]:
    # The dimensions under an ellipsis are numbered from the right, as they broadcast.
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before) - len(after) if ellipsis else 0
    return [*before, *range(-hidden, 0), *after]


@HANDLES.add("einsum")
def einsum(equation: str, tensors: Sequence[TensorSpec], out: TensorSpec, path: Sequence[int] | None = None) -> Cost:
    """For each pair that shares a summed label, the product of the sizes of all its labels in MACs."""
    left, arrow, right = "".join(equation.split()).partition("->")
    operands = [
        dict(zip(_labels(term, len(tensor.shape)), tensor.shape, strict=True))
        for term, tensor in zip(left.split(","), tensors, strict=True)
    ]
    if not arrow:  # the output has the ellipsis and the letters that occur once
        right = "..." + "".join(letter for letter, uses in Counter(left).items() if uses == 1 and letter.isalpha())
    return _contract(operands, _labels(right, len(out.shape)), out.dtype, path)


@HANDLES.add("tensordot", a="self", b="other")
@HANDLES.add("inner", a="self", b="other", dims_self=(-1,), dims_other=(-1,))
def tensordot(
    a: TensorSpec, b: TensorSpec, out: TensorSpec, dims_self: Sequence[int], dims_other: Sequence[int]
) -> Cost:
    """Output elements x contracted MACs."""
    if not a.shape or not b.shape:
        return _elementwise(out)
    shared = {j % len(b.shape): i % len(a.shape) for i, j in zip(dims_self, dims_other)}
    left: Operand = dict(enumerate(a.shape))
    right: Operand = {shared.get(j, len(a.shape) + j): size for j, size in enumerate(b.shape)}
    return _contract([left, right], {*left, *right} - {*shared.values()}, out.dtype, None)


@HANDLES.add("outer ger")
def outer(out: TensorSpec) -> Cost:
    """1 flop per output and no MACs, since nothing is summed."""
    return _elementwise(out)


@HANDLES.add("bilinear")
def bilinear(weight: TensorSpec, out: TensorSpec, bias: TensorSpec | None = None) -> Cost:
    """Output elements x (in1 x in2 + in2) MACs: the first input meets the weight, then the second."""
    # (rows, in1), (features, in1, in2) -> (rows, features, in2), (rows, in2) -> (rows, features)
    _, in1, in2 = weight.shape
    middle = TensorSpec((out.numel, in2), out.dtype)
    first, second = product(middle.numel * in1, middle), product(middle.numel, out, passes=bias is not None)
    return total(first, second, category="matmul")


@HANDLES.add("_trilinear")
def trilinear(
    op: Op, expand1: Sequence[int], expand2: Sequence[int], expand3: Sequence[int], sumdim: Sequence[int]
) -> Cost:
    """As the einsum of its three operands, left to right."""
    # Each operand has all the dimensions but those that it lists to expand.
    dims = range(len(op.inputs[0].shape) + len(expand1))
    operands: list[Operand] = [
        dict(zip((dim for dim in dims if dim not in absent), tensor.shape))
        for tensor, absent in zip(op.inputs, (expand1, expand2, expand3))
    ]
    return _contract(operands, {*dims} - {*sumdim}, op.outputs[0].dtype, None)
