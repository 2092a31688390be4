"""Values of tensors that owe nothing to the weights (masks, positions, grids), computed only if the model asks.

A storage's value is a step and an index into its results. Steps never change: a write in place makes a new step,
which starts from a copy of the old result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from analyzer.trace.describe import ATOMS
from analyzer.trace.sandbox import view_of
from analyzer.trace.standin import CPU, Layout, StandIn

BYTE_LIMIT = 1 << 27  # of one computed tensor; a sliding-window mask over a long context is far beyond it


class TooLarge(Exception):
    pass


class Step:
    """``varies`` is set where the value comes from a floating-point input or a random draw, and so is data."""

    sources: Sequence[Operand] = ()
    func: Any = None
    args: Any = ()
    kwargs: Any = None
    fresh: Any = ()  # (position among the returned tensors, layout) of each new storage
    written: Any = ()  # positions in `sources`; their results follow the new storages
    random = False
    kept = False

    def __init__(self, results: list | None = None, varies: bool = False) -> None:
        self.results = results
        self.varies = varies

    def keep(self, tensor: StandIn) -> Tensor:
        """The real tensor for a stand-in whose value this is, in memory of its own from now on."""
        storage = tensor._standin_storage
        if not self.kept:
            with torch._C._DisableAutocast(), torch.inference_mode(False):
                real, _ = compute(Operand(tensor._standin_layout, storage.value))
                storage.value = Step([real.untyped_storage().clone()]), 0
            storage.value[0].kept = True
        return _real(Operand(tensor._standin_layout, storage.value))


class Operand(NamedTuple):
    """A stand-in as it was at one moment. It has no value if only its shape and dtype matter."""

    layout: Layout
    value: tuple[Step, int] | None


def swap(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """``value`` with ``change`` applied to each instance of ``kind``, through lists, tuples and dicts."""
    cls = type(value)
    if cls is list or cls is tuple:
        return cls([item if type(item) in ATOMS else swap(item, kind, change) for item in value])
    if cls is dict:
        return {key: swap(item, kind, change) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def flat_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for item in result for tensor in flat_tensors(item)] if isinstance(result, (list, tuple)) else []


def defer(func: Any, args: Any, kwargs: Any, reads: int) -> Step:
    """A step for this call, whose result depends on the values of its first ``reads`` tensors."""
    step = Step()
    step.sources = sources = list[Operand]()

    def freeze(tensor: StandIn) -> Operand:
        operand = Operand(tensor._standin_layout, tensor._standin_storage.value if len(sources) < reads else None)
        sources.append(operand)
        step.varies = step.varies or (operand.value is not None and operand.value[0].varies)
        return operand

    step.func, step.args, step.kwargs = func, swap(args, StandIn, freeze), kwargs and swap(kwargs, StandIn, freeze)
    return step


def compute(operand: Operand) -> tuple[Tensor, bool]:
    """The real tensor, which must not be written, and whether making it drew random numbers. Run it unrecorded."""
    assert operand.value is not None
    drew = False
    pending = [operand.value[0]]
    while pending:
        step = pending[-1]
        waiting = [value[0] for _, value in step.sources if value is not None and value[0].results is None]
        if step.results is None and any(layout.nbytes > BYTE_LIMIT for _, layout in step.fresh):
            raise TooLarge
        if waiting:
            pending += waiting
            continue
        pending.pop()
        if step.results is None:
            _run(step)
            drew = drew or step.random
    return _real(operand), drew


def _real(operand: Operand, storage: Any = None) -> Tensor:
    layout, value = operand
    if value is None:
        return torch.zeros((), dtype=layout.dtype, device=layout.device).expand(layout.shape)
    storage = value[0].results[value[1]] if storage is None else storage  # type: ignore[index]
    return view_of(storage, layout.shape, layout.strides, layout.offset, layout.dtype)


def _run(step: Step) -> None:
    copies = {}
    for position in step.written:
        source, index = value = step.sources[position].value
        copies[value] = source.results[index].clone()
    args, kwargs = swap((step.args, step.kwargs or {}), Operand, lambda item: _real(item, copies.get(item.value)))
    args, kwargs = swap((args, kwargs), torch.device, lambda device: CPU if device.type == "meta" else device)
    returned = flat_tensors(step.func(*args, **kwargs))
    results = []
    for position, layout in step.fresh:
        tensor = returned[position]
        if tensor.stride() != layout.strides or tensor.storage_offset() != layout.offset:
            storage = torch.UntypedStorage(layout.nbytes, device=layout.device)
            tensor = view_of(storage, layout.shape, layout.strides, layout.offset, layout.dtype).copy_(tensor)
        results.append(tensor.untyped_storage())
    step.results = results + [copies[step.sources[position].value] for position in step.written]
    step.sources, step.args, step.kwargs = [], (), None
