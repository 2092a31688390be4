"""Make input tensors from shapes, and say what was made."""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.cli.options import OptionRefused, Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError
from analyzer.render.units import format_bytes

_LARGEST_INPUT = 2 * 2**30
_INTEGER_NAME = re.compile(r"(^|_)(ids|idx|tokens|labels|attention_mask)$")
# The dimensions that each option sets in a tensor that the command did not choose, and the ranks that have them.
_AXES = {"batch": ((0,), range(1, 17)), "seq": ((1,), range(2, 4)), "resolution": ((-2, -1), range(4, 17))}


class Arguments(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    def items(self) -> list[tuple[str | None, Any]]:
        return [*((None, value) for value in self.args), *self.kwargs.items()]

    @classmethod
    def of(cls, items: Sequence[tuple[str | None, Any]]) -> Arguments:
        return cls(tuple(value for name, value in items if not name), {name: value for name, value in items if name})

    def __str__(self) -> str:
        shown = ((f"{name}=" if name else "") + _describe(value) for name, value in self.items())
        return " ".join(shown) or "none"


class Maker:
    """Floating tensors are on meta unless ``real``. Masks and integers have values, since models look at them.

    A tensor with values goes where the model's first weight is.
    """

    def __init__(self, model: Any, dtype: str | None, *, real: bool) -> None:
        self.real = real
        floating = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self._cast = getattr(torch, dtype) if dtype else None
        self._dtype = self._cast or next(floating, torch.float32)
        self._device = _device_of(model)
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
        self._tables = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
        self._random = torch.Generator().manual_seed(0)

    def arguments(self, specs: Sequence[InputSpec]) -> Arguments:
        return Arguments.of([(spec.name, self.tensor(spec)) for spec in specs])

    def tensor(self, spec: InputSpec, device: torch.device | None = None) -> Tensor:
        tensor = self._unplaced(spec)
        if tensor.is_meta or (device is None and self._may_be_lengths(spec, tensor)):
            return tensor
        return tensor.to(device or self._device)

    def repeated(self, name: str, tensor: Tensor, times: int) -> Tensor:
        """A batch, from the tensor of one sample. One on meta gives only its shape; any other keeps its values."""
        spec = InputSpec(name, (times * len(tensor), *tensor.shape[1:]))
        if tensor.is_meta:
            return self.tensor(spec)
        tensor = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        check_room(str(spec), times * tensor.nbytes)
        return tensor.repeat(times, *[1] * (tensor.dim() - 1)).to(self._device)

    def _may_be_lengths(self, spec: InputSpec, tensor: Tensor) -> bool:
        """Torch takes the lengths of the sequences that a recurrent model packs only on the CPU."""
        named_so = not spec.name or "len" in spec.name
        return self._recurrent and named_so and tensor.dim() == 1 and not tensor.is_floating_point()

    def _unplaced(self, spec: InputSpec) -> Tensor:
        """Values are made on the CPU, so that they are the same for a model on any device."""
        name, shape = spec.name or "", spec.shape
        default = torch.int64 if _INTEGER_NAME.search(name) else self._dtype
        dtype = getattr(torch, spec.dtype) if spec.dtype else default
        floating = dtype.is_floating_point or dtype.is_complex
        mask = "mask" in name or dtype is torch.bool
        if floating and not (self.real or mask):
            return torch.empty(shape, dtype=dtype, device="meta")
        check_room(str(spec), math.prod(shape) * dtype.itemsize)
        if mask:
            return torch.ones(shape, dtype=dtype)
        if floating:
            return torch.rand(shape, generator=self._random).to(dtype)
        if name.endswith("position_ids") and shape:
            return torch.arange(shape[-1], dtype=dtype).expand(shape).contiguous()
        # One is a valid id, and a mask that hides nothing, whichever the tensor turns out to be.
        return torch.full(shape, 0 if "type_ids" in name or 1 in self._tables else 1, dtype=dtype)

    def adapt(self, examples: Arguments, request: Request) -> Arguments:
        """Inputs that came with the model, at the sizes and dtype asked for."""
        items = examples.items()
        places = [index for index, (_, value) in enumerate(items) if isinstance(value, Tensor) and not value.is_nested]
        specs = [_spec_of(*items[index]) for index in places]
        for index, old, new in zip(places, specs, resized(specs, request)):
            name, value = items[index]
            if new != old:
                value = self.tensor(new, None if value.is_meta else value.device).requires_grad_(value.requires_grad)
            items[index] = name, value.to(self._cast) if self._cast and value.is_floating_point() else value
        return Arguments.of(items)


def check_room(what: str, nbytes: int) -> None:
    """For an input that is to be made with values."""
    if nbytes > _LARGEST_INPUT:
        raise AnalysisError(
            f"the input {what} needs values, and would take {format_bytes(nbytes)}; "
            f"keep it under {format_bytes(_LARGEST_INPUT)}"
        )


def resized(specs: Sequence[InputSpec], request: Request) -> list[InputSpec]:
    """Apply --batch, --seq and --resolution to the first tensor that has such dimensions, and those that match it."""
    result = list(specs)
    for option, (axes, ranks) in _AXES.items():
        if (wanted := getattr(request, option)) is None:
            continue
        found = {i: [spec.shape[axis] for axis in axes] for i, spec in enumerate(specs) if len(spec.shape) in ranks}
        if not found:
            shown = " ".join(map(str, specs)) or "(no tensor)"
            raise OptionRefused(option, f"the input {shown}", "it has no such dimension (--input sets any shape)")
        for index, sizes in found.items():
            if sizes == next(iter(found.values())):
                shape = list(result[index].shape)
                for axis, size in zip(axes, wanted if isinstance(wanted, tuple) else (wanted,)):
                    shape[axis] = size
                result[index] = result[index]._replace(shape=tuple(shape))
    return result


def swapped(value: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
    """A copy of some arguments, with ``swap`` applied to each ``kind`` in them, those in a cache included."""
    if isinstance(value, kind):
        return swap(value)
    if type(value) in (list, tuple):
        return type(value)(swapped(item, kind, swap) for item in value)
    if type(value) is dict:
        return {key: swapped(item, kind, swap) for key, item in value.items()}
    if any("Cache" in cls.__name__ for cls in type(value).__mro__):  # a cache, or one of its layers
        value = copy.copy(value)
        vars(value).update(swapped(vars(value), kind, swap))
    return value


def _device_of(model: Any) -> torch.device:
    devices = (weight.device for weight in itertools.chain(model.parameters(), model.buffers()))
    first = next(devices, None)
    return torch.device("cpu") if first is None or first.type == "meta" else first


def _spec_of(name: str | None, tensor: Tensor) -> InputSpec:
    return InputSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) and not value.is_nested:
        return str(_spec_of(None, value))
    if isinstance(value, (list, tuple)):
        shown = [_describe(item) for item in value]
        return f"[{len(shown)} of {shown[0]}]" if len(set(shown)) == 1 < len(shown) else f"[{', '.join(shown)}]"
    return repr(value) if value is None or isinstance(value, (bool, int, float)) else f"<{type(value).__name__}>"
