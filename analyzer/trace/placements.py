"""The kernels of one call, with the place of each tensor. They are listed once, and placed anew for each call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from analyzer.graph import Kernel, Placement
from analyzer.trace.storages import StorageTracker
from analyzer.trace.tensors import is_dense, spec_of, storages_of, tensors_in
from analyzer.trace.torch_internals.modes import no_function_modes
from handles import Op

_new = tuple.__new__  # a named tuple's own constructor takes three times as long


class Listing(NamedTuple):
    """The kernels of any call whose tensors are laid out alike.

    In place of a storage's number each tensor has a slot: the call's inputs come first, then its outputs, and then
    its temporaries. ``temporaries`` has the number that each of those had in the run that the listing was read from,
    and ``sizes`` its bytes.
    """

    kernels: tuple[Kernel, ...] = ()
    temporaries: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    boundary: int | None = None  # how many slots come before the temporaries

    def numbers_of_temporaries(self, tracker: StorageTracker, start: int, taken: Sequence[int]) -> list[int]:
        """Each is a storage of its size that the call logged from ``start`` on, or else has no events of its own."""
        spare = [(nbytes, number) for nbytes, number in tracker.begun_since(start) if number not in taken]
        numbers = []
        for size in self.sizes:
            found = next((position for position, (nbytes, _) in enumerate(spare) if nbytes == size), None)
            numbers.append(next(tracker.other_numbers) if found is None else spare.pop(found)[1])
        return numbers

    def placed(self, numbers: Sequence[int]) -> tuple[Kernel, ...]:
        """The kernels of one call, given the number of the storage in each slot."""
        kernels = []
        for op, given, made in self.kernels:
            inputs = [_new(Placement, (spec, steps, at, device, numbers[n])) for spec, steps, at, device, n in given]
            outputs = [_new(Placement, (spec, steps, at, device, numbers[n])) for spec, steps, at, device, n in made]
            kernels.append(_new(Kernel, (op, tuple(inputs), tuple(outputs))))
        return tuple(kernels)


def listing_of(kernels: Iterable[Kernel], boundary: Sequence[int]) -> Listing:
    """``boundary`` has the number of the storage of each of the call's inputs, and then of each output."""
    slots = {number: slot for slot, number in reversed(list(enumerate(boundary)))}
    sizes: dict[int, int] = {}  # of the temporaries

    def slotted(item: Placement) -> Placement:
        if item.storage not in slots:
            slots[item.storage] = len(boundary) + len(sizes)
            sizes[item.storage] = item.spec.nbytes
        return item._replace(storage=slots[item.storage])

    listed = [Kernel(op, tuple(map(slotted, given)), tuple(map(slotted, made))) for op, given, made in kernels]
    return Listing(tuple(listed), tuple(sizes), tuple(sizes.values()), len(boundary))


def runs_nothing(op: Op, inputs: Sequence[Placement], outputs: Sequence[Placement]) -> bool:
    """Whether a call only makes views, or tensors without elements."""
    if outputs and not any(x.spec.numel for x in outputs):
        return True
    writes = "mutates" in op.tags and "inplace_view" not in op.tags
    return bool(outputs) and not writes and {x.storage for x in outputs} <= {x.storage for x in inputs}


def own_kernel(op: Op, given: Any, result: Any, tracker: StorageTracker) -> tuple[Kernel, ...]:
    """An operator as its own kernel, unless it runs nothing."""
    with no_function_modes():
        inputs, outputs = (tuple(_place(tensor, tracker) for tensor in tensors_in(value)) for value in (given, result))
    return () if runs_nothing(op, inputs, outputs) else (Kernel(op, inputs, outputs),)


def storage_number(tensor: Tensor, tracker: StorageTracker) -> int:
    return tracker.number((storages_of(tensor) or [tensor])[0])


def _place(tensor: Tensor, tracker: StorageTracker) -> Placement:
    if (layout := getattr(tensor, "standin_layout", None)) is not None:
        return layout.placed_in(storage_number(tensor, tracker))
    strides, offset = (tensor.stride(), int(tensor.storage_offset())) if is_dense(tensor) else (None, 0)
    return Placement(spec_of(tensor), strides, offset, str(tensor.device), storage_number(tensor, tracker))
