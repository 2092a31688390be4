"""Builds the steps of a pass. A storage gets a new value each time that it is written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from analyzer.graph import Kernel, Lifetimes, Placement
from analyzer.predict.fusion.steps import Access, Kind, Read, Step, Value
from handles import TensorSpec

_UNROLLED = 8  # Inductor writes out a shorter reduction as an element-wise formula


def is_on_gpu(place: Placement) -> bool:
    return place.device.startswith("cuda")


def dense(spec: TensorSpec, like: Placement) -> Placement:
    """A contiguous tensor on the same device, whose storage is yet to be given."""
    strides = tuple(prod(spec.shape[dim + 1 :]) for dim in range(len(spec.shape)))
    return Placement(spec, strides, 0, like.device, like.storage)


def whole(value: Value) -> Read:
    return Read(value, value.place, value.elements)


def scattered(read: Read, at_most: int | None = None) -> Read:
    return Read(
        read.value, read.place, read.elements if at_most is None else min(read.elements, at_most), Access.SCATTERED
    )


class Dataflow:
    """The steps so far. New ones belong to ``kernel``, of node number ``node``."""

    kernel: Kernel

    def __init__(self, lifetimes: Lifetimes, channels_last: bool) -> None:
        self.channels_last = channels_last
        self.steps: list[Step] = []
        self.values: dict[int, Value] = {}  # what each eager storage holds now
        self.relaid: dict[tuple[Value, Placement], Read] = {}  # the channels-last copies of operands
        self.normalized: dict[Value, Read] = {}  # for the last statistic of a norm, its result before the weight
        self.node = self.graph = 0
        self._sizes = {storage: nbytes for nbytes, storage, _ in lifetimes.events if nbytes > 0}

    def read(self, place: Placement) -> Read:
        value = self.values.get(place.storage)
        if value is None:
            value = self.values[place.storage] = Value(place, 0, 0)
        elements = _distinct(place)
        if value.owner.maker is None:  # only its views tell how large it is
            value.elements = max(value.elements, _extent(place))
        if elements < value.elements:
            return Read(value, place, elements, Access.SCATTERED)
        return Read(value, place, value.elements, Access.SCATTERED if elements > value.elements else Access.ALIGNED)

    def operands(self) -> list[Read]:
        """A number on the host is passed as an argument."""
        return [self.read(place) for place in self.kernel.inputs if is_on_gpu(place)]

    def operands_named(self, *names: str) -> list[Read]:
        """Those of them that the kernel was given."""
        places, found = iter(self.kernel.inputs), {}
        for name, given in self.kernel.op.args.items():
            items = given if isinstance(given, tuple) else (given,)
            found[name] = [next(places) for item in items if isinstance(item, TensorSpec)]
        return [self.read(place) for name in names for place in found.get(name, ()) if is_on_gpu(place)]

    def add(self, kind: Kind, reads: Iterable[Read], place: Placement, elements: int, **traits: Any) -> Read:
        """A step with one new value, which no storage holds yet."""
        reads = [
            Read(*read[:3], Access.BROADCAST) if read.elements < elements and not read.access else read
            for read in reads
        ]
        step = Step(kind, self.kernel, self.node, self.graph, reads, elements, **traits)
        value = Value(place, place.spec.numel, place.spec.nbytes, step)
        step.outputs.append(value)
        self.steps.append(step)
        return Read(value, place, value.elements)

    def pointwise(self, reads: Iterable[Read], like: Placement, dtype: str | None = None, **traits: Any) -> Read:
        place = like if dtype is None else dense(TensorSpec(like.spec.shape, dtype), like)
        return self.add(Kind.POINTWISE, reads, place, like.spec.numel, **traits)

    def widened(self, read: Read) -> Read:
        """An operand in float32, as a decomposition has it that uses it more than once. That is what may be stored."""
        dtype = read.place.spec.dtype
        return self.pointwise([read], read.place, "float32" if dtype.endswith("float16") else dtype, is_shared=True)

    def reduce(self, reads: Sequence[Read], dims: Iterable[int], out: Placement, *, cost: int = 1) -> Read:
        """Over those dimensions of the first operand."""
        shape = reads[0].place.spec.shape
        if prod(shape) < _UNROLLED * out.spec.numel:
            reads = reads if prod(shape) == out.spec.numel else [scattered(read) for read in reads]
            return self.pointwise(reads, out, cost=cost * prod(shape) // out.spec.numel)
        reduced = {dim % len(shape) for dim in dims}
        order = (0, 2, 3, 1) if self.channels_last and len(shape) == 4 and reduced != {3} else range(len(shape))
        flags = [dim in reduced for dim in order if shape[dim] > 1]
        traits = {"cost": cost, "is_inner": flags[-1], "is_rowwise": flags == sorted(flags), "is_repeatable": False}
        return self.add(Kind.REDUCTION, reads, out, prod(shape), **traits)

    def update(self, target: Read, reads: Iterable[Read], elements: int) -> Read:
        """Write that many elements into the buffer of ``target``."""
        old, place = target.value, target.place
        if elements != place.spec.numel:
            place = dense(TensorSpec((elements,), place.spec.dtype), place)
        operands = (Read(old, place, 0, Access.SCATTERED), *reads)
        new = self.add(
            Kind.UPDATE, operands, place, elements, is_repeatable=False, has_effect=old.owner.maker is None
        ).value
        new.home, new.elements, new.nbytes = old, old.elements, 0
        return Read(new, target.place, target.elements)

    def store(self, place: Placement, result: Read) -> None:
        """The kernel's output at ``place`` is ``result``."""
        if result.value.home is None and self._is_operand(place):
            target = self.read(place)
            if target.access is Access.SCATTERED or target.value.owner.maker is None:
                result = self.update(target, [result], place.spec.numel)
        self.values[place.storage] = result.value

    def call(self, kernel: Kernel, reads: list[Read] | None = None) -> list[Read]:
        """Leave a kernel to its library."""
        reads = [self.read(place) for place in kernel.inputs] if reads is None else reads
        step = Step(Kind.LIBRARY, kernel, self.node, self.graph, reads, 0, is_repeatable=False, has_effect=True)
        for place in kernel.outputs:
            if any(old.place.storage == place.storage for old in step.outputs) or self._is_operand(place):
                old = self.values[place.storage]
                value = Value(place, old.elements, 0, step, home=old)
            else:
                nbytes = self._sizes.get(place.storage, place.spec.nbytes) if is_on_gpu(place) else 0
                value = Value(place, _distinct(place), nbytes, step)
            step.outputs.append(value)
            self.values[place.storage] = value
        self.steps.append(step)
        return [whole(value) for value in step.outputs]

    def _is_operand(self, place: Placement) -> bool:
        return any(given.storage == place.storage for given in self.kernel.inputs)


def _distinct(place: Placement) -> int:
    if place.strides is None or 0 not in place.strides:
        return place.spec.numel
    return prod(size if stride else min(size, 1) for size, stride in zip(place.spec.shape, place.strides))


def _extent(place: Placement) -> int:
    if place.strides is None:
        return place.spec.numel
    return place.offset + 1 + sum((size - 1) * stride for size, stride in zip(place.spec.shape, place.strides))
