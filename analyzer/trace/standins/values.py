"""Values of tensors that owe nothing to the weights (masks, positions, grids), computed only if the model asks.

A storage's value is a step and an index into its results. Steps never change: a write in place makes a new step,
which starts from a copy of the old result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices.carriers import carried_by
from analyzer.trace.standins.layout import Layout, Storage
from analyzer.trace.tensors import CPU, swap, tensors_in
from analyzer.trace.torch_internals.modes import no_autocast

# Where a value comes from: a floating-point input, a random draw, or one of the assumptions in assumptions.py.
DATA, DRAW, ONES, TOKEN, EXPERT = 1, 2, 4, 8, 16
BEAM = 32  # with TOKEN: the candidates of a beam search
GATE = 64  # with EXPERT: only where it is zero is known
ASSUMED = ONES | TOKEN | EXPERT | BEAM | GATE
BYTE_LIMIT = 1 << 27  # of one computed tensor; a sliding-window mask over a long context is far beyond it


class TooLarge(Exception):
    pass


class Step:
    """``origins`` has a bit for each thing that the value comes from."""

    sources: Sequence[tuple[Layout, Any]] = ()  # each input with its value then; None if only its layout matters
    plan: Any = None  # that of the call which gives the results: its new storages, and then those that it writes
    arguments: Any = None  # positional and by name, with an ellipsis for each source
    make: Callable[[], list] | None = None  # gives the results, in place of a call
    is_private = False  # no other storage has these results

    def __init__(self, results: list | None = None, origins: int = 0) -> None:
        self.results = results
        self.origins = origins


def known(storage: torch.UntypedStorage, origins: int = 0) -> tuple[Step, int]:
    return Step([storage], origins), 0


def made_up(make: Callable[[], list[torch.UntypedStorage]], origins: int) -> Step:
    step = Step(origins=origins)
    step.make = make
    return step


def assume(tensor: Any, contents: Callable[[], Tensor], origins: int) -> Step:
    """Give a new stand-in a value. ``contents`` is called if that is read, and gives as many elements, or one."""
    layout = tensor.standin_layout

    def make() -> list[torch.UntypedStorage]:
        storage, made = torch.UntypedStorage(layout.nbytes, device=CPU), contents()
        layout.view(storage).copy_(made.reshape(layout.shape) if made.dim() else made)
        return [storage]

    tensor.standin_storage.value = (step := made_up(make, origins)), 0
    return step


def origins_in(tensor: Any) -> int:
    value = tensor.standin_storage.value
    return value[0].origins if value else 0


def origins_of(operator: Any, values: list[Any]) -> int:
    """Those of an operator's results, from the values that it reads."""
    origins = DRAW if operator.is_random else 0
    for value in values:
        origins |= value[0].origins if value else 0
    return origins


def defer(plan: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Any]) -> Step:
    """A step for this call of an operator on stand-ins. It does not hold them, or their memory would never be freed."""
    values = [tensor.standin_storage.value for tensor in inputs[: plan.reads]]
    step = Step(origins=origins_of(plan.operator, values))
    step.sources = list(itertools.zip_longest([tensor.standin_layout for tensor in inputs], values))
    step.plan = plan
    step.arguments = plan.constants(args, kwargs)
    return step


def compute(layout: Layout, value: tuple[Step, int], limit: float = BYTE_LIMIT) -> tuple[Tensor, bool]:
    """The real tensor, which must not be written, and whether making it drew random numbers. Run it unrecorded."""
    used_rng, pending = False, [value[0]]
    while pending:
        step = pending[-1]
        if step.make:
            step.results, step.make = step.make(), None
        if step.results is None and any(made.nbytes > limit for _, made in step.plan.fresh):
            raise TooLarge
        if waiting := [source[0] for _, source in step.sources if source is not None and source[0].results is None]:
            pending += waiting
        elif pending.pop().results is None:
            _run(step)
            used_rng = used_rng or step.plan.operator.is_random
    return _real(layout, value), used_rng


def keep(layout: Layout, storage: Storage) -> Tensor:
    """The real tensor for a stand-in that outlived its analysis, in memory of its own from now on."""
    if not storage.value[0].is_private:
        with no_autocast(), torch.inference_mode(False):
            storage.value = known(compute(layout, storage.value)[0].untyped_storage().clone())
        storage.value[0].is_private = True
    return _real(layout, storage.value)


def _real(layout: Layout, value: Any, storage: Any = None) -> Tensor:
    if value is None:
        return torch.zeros((), dtype=layout.dtype, device=real_device(layout.device, CPU)).expand(layout.shape)
    return layout.view(value[0].results[value[1]] if storage is None else storage)


def real_device(device: torch.device, for_gpu: torch.device) -> torch.device:
    """Where the values of a stand-in on ``device`` are computed."""
    return for_gpu if carried_by(device).type == "cuda" else CPU if device.type == "meta" else device


def gpu_among(tensors: Iterable[Tensor]) -> torch.device:
    """What stands in for a GPU in a call on these real tensors: one that any of them is really on, or else the CPU."""
    return next((tensor.device for tensor in tensors if tensor.is_cuda), CPU)


def _run(step: Step) -> None:
    plan = step.plan
    written: list[Any] = [step.sources[position][1] for position in plan.written]
    copies = {value: value[0].results[value[1]].clone() for value in written}
    reals = [_real(layout, value, copies.get(value)) for layout, value in step.sources]
    gpu = gpu_among(reals)
    if gpu.type == "cuda":  # what was computed so far from no tensor of the GPU's is on the host
        copies = {value: copy.to(device=gpu) for value, copy in copies.items()}
        reals = [_real(layout, value, copies.get(value)) for layout, value in step.sources]
        reals = [real.to(real_device(layout.device, gpu)) for real, (layout, _) in zip(reals, step.sources)]
    inputs = iter(reals)
    args, kwargs = swap(step.arguments, type(...), lambda _: next(inputs))
    args, kwargs = swap((args, kwargs), torch.device, lambda device: real_device(device, gpu))
    autocast = plan.autocast and (gpu.type if plan.autocast[0] == "cuda" else plan.autocast[0], plan.autocast[1])
    with torch.autocast(*autocast) if autocast else nullcontext():
        returned = tensors_in(plan.operator.func(*args, **kwargs))
    results = []
    for position, layout in plan.fresh:
        tensor = returned[position].resolve_conj().resolve_neg()
        if (tensor.stride(), tensor.storage_offset(), tensor.dtype) != (layout.strides, layout.offset, layout.dtype):
            tensor = layout.view(torch.UntypedStorage(layout.nbytes, device=tensor.device)).copy_(tensor)
        results.append(tensor.untyped_storage())
    step.results = results + [copies[value] for value in written]
    step.sources, step.arguments = (), None
