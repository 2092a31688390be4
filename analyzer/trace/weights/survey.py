"""The memory of a model's weights, and notes on what its count of parameters leaves out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from analyzer.notes import Note, NoteKind
from analyzer.trace.tensors import footprint, is_dense, is_wrapper, parameters_among, spec_of, storages_of
from analyzer.trace.torch_internals.objects import buffers_of, parameters_of
from analyzer.trace.torch_internals.script_graphs import constants_of, is_frozen
from analyzer.trace.torch_internals.torchscript import any_scripted, is_scripted
from analyzer.trace.weights.packed import looks_like_a_weight

_PACKING_DTYPES = frozenset({torch.uint8, torch.int16, torch.int32})
_NO_WEIGHT = re.compile(r"mask|bias|ind(ex|ices)|idx|ids|pos|cache|queue|table|tri[lu]|causal")


def notes_on_parameters(modules: Sequence[nn.Module], parameters: list[Tensor], others: list[Tensor]) -> Iterator[Note]:
    """``parameters`` are those of the modules, each once. ``others`` are all other tensors that they lead to."""
    dtypes = {parameter.dtype for parameter in parameters}
    if any(dtype.is_complex for dtype in dtypes):
        yield Note(NoteKind.COMPLEX_WEIGHTS)
    if unregistered := parameters_among(others):
        yield Note(NoteKind.UNREGISTERED_WEIGHTS, detail=f"{sum(spec_of(tensor).numel for tensor in unregistered):,}")
    if repeated := _elements_counted_twice(parameters):
        yield Note(NoteKind.SHARED_STORAGE, detail=f"{repeated:,}")
    if any_scripted(modules):
        if any(map(is_frozen, modules)):
            yield Note(NoteKind.FROZEN_WEIGHTS)
        elif is_scripted(modules[0]) and not parameters:
            constants = filter(looks_like_a_weight, constants_of(modules[0]))
            if elements := sum(tensor.numel() for tensor in constants):
                yield Note(NoteKind.SCRIPT_CONSTANTS, detail=f"{elements:,}")
    for index, module in enumerate(modules):
        if name := (buffers_of(module) or not dtypes.isdisjoint(_PACKING_DTYPES)) and _packed_weight(module):
            yield Note(NoteKind.PACKED_WEIGHTS, index, name)
            break


def _elements_counted_twice(parameters: list[Tensor]) -> int:
    """Parameters may also lie side by side in one storage, as those of a recurrent layer do."""
    if len({storage for parameter in parameters for storage in storages_of(parameter)[:1]}) == len(parameters):
        return 0
    groups: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        if is_dense(parameter) and (hasattr(parameter, "standin_storage") or not is_wrapper(parameter)):
            groups.setdefault(next(iter(storages_of(parameter)), None), []).append(parameter)
    shared = [group for storage, group in groups.items() if storage is not None and len(group) > 1]
    return sum((sum(item.nbytes for item in group) - footprint(group)) // group[0].itemsize for group in shared)


def _packed_weight(module: nn.Module) -> str | None:
    """The name of a tensor that looks like a layer's weight, and is a buffer or has several numbers to an element."""
    for name, buffer in buffers_of(module).items():
        if buffer is None or nn.parameter.is_lazy(buffer) or not buffer.dim() or _NO_WEIGHT.search(name):
            continue
        is_narrow = buffer.dtype in _PACKING_DTYPES or (buffer.itemsize == 1 and buffer.dtype is not torch.bool)
        if is_narrow and "weight" in name:
            return name
        if (is_narrow or name.endswith("weight")) and sum(size > 1 for size in buffer.shape) > 1:
            has_own_matrix = any(item is not None and item.dim() > 1 for _, item in parameters_of(module).items())
            if not has_own_matrix:
                return name
    integers = (
        item for item in parameters_of(module).items() if item[1] is not None and item[1].dtype in _PACKING_DTYPES
    )
    return next((name for name, tensor in integers if tensor.dim() > 1 and "quant_state" not in vars(tensor)), None)
