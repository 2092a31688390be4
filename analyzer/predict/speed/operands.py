"""What a kernel's tensors say of how it runs: their bytes, and how they lie in memory."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from analyzer.graph import Kernel, Placement
from handles import TensorSpec
from handles.packing import PackedSpec


def stored_bytes(tensor: Placement) -> int:
    """An expanded or overlapping view has fewer elements in memory than its shape says."""
    spec, strides = tensor.spec, tensor.strides
    if strides is None or not spec.numel:
        return spec.nbytes
    distinct = prod(size for size, stride in zip(spec.shape, strides) if stride)
    span = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, strides))
    elements = min(distinct, span)
    return spec.bytes_of(elements) if isinstance(spec, PackedSpec) else elements * itemsize(spec)


def itemsize(spec: TensorSpec) -> int:
    return TensorSpec((), spec.dtype).nbytes


def total_bytes(tensors: Iterable[Placement]) -> int:
    """An operand that is given twice, as in ``x * x``, is read once."""
    return sum(map(stored_bytes, set(tensors)))


def traffic(kernel: Kernel) -> int:
    """Each operand read once, and each result written once."""
    return total_bytes(kernel.inputs) + total_bytes(kernel.outputs)


def innermost(tensor: Placement) -> int | None:
    """The dimension along which neighbours in memory lie. None for a single value."""
    sizes = enumerate(zip(tensor.spec.shape, tensor.strides or ()))
    return min(((stride, dim) for dim, (size, stride) in sizes if size > 1 and stride), default=(0, None))[1]


def is_dense(tensor: Placement) -> bool:
    """Whether it fills a block of memory without gaps or repeats, in any order of its dimensions."""
    expected = 1
    for stride, size in sorted(zip(tensor.strides or (), tensor.spec.shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def is_channels_last(tensor: Placement) -> bool:
    """With one channel or one position, both layouts are the same."""
    shape = tensor.spec.shape
    return len(shape) > 3 and (innermost(tensor) == 1 or shape[1] == 1)


def placed(kernel: Kernel, argument: str) -> Placement:
    """The tensor that was given for this argument."""
    position = 0
    for name, value in kernel.op.args.items():
        if name == argument:
            break
        position += sum(isinstance(item, TensorSpec) for item in (value if isinstance(value, tuple) else (value,)))
    return kernel.inputs[position]
