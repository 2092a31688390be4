"""Tensors and operator calls as plain records."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from analyzer.errors import unknown_name
from analyzer.trace.modes import no_dispatch_modes
from handles import Op, TensorSpec

_OPERATORS_KEPT = 8192
ATOMS = frozenset({int, float, bool, complex, str, type(None)})


@lru_cache(maxsize=128)
def torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def spec_of(tensor: Tensor) -> TensorSpec:
    layout = getattr(tensor, "_standin_layout", None)
    if layout is not None:
        return layout.spec
    with torch._C.DisableTorchFunction():
        dtype = torch_name(tensor.dtype)
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            return TensorSpec((0,), dtype)
        if tensor.is_nested:
            return _nested_spec(tensor, dtype)
        if tensor.layout in (torch.strided, torch._mkldnn):
            return TensorSpec(tuple(tensor.shape), dtype)
        with torch._C._DisableTorchDispatch():
            values = tensor._values() if tensor.is_sparse else tensor.values()
        return TensorSpec(tuple(tensor.shape), dtype, stored=values.numel())


def _nested_spec(tensor: Any, dtype: str) -> TensorSpec:
    if tensor.layout != torch.jagged:
        with torch._C._DisableTorchDispatch():
            parts = tuple(map(tuple, tensor._nested_tensor_size().tolist())) if tensor.size(0) else ()
    elif tensor._offsets.is_meta:  # the dummy that torch passes along to have a jagged tensor made
        parts = ()
    else:
        with no_dispatch_modes():
            ends, given = tensor._offsets.tolist(), None if tensor._lengths is None else tensor._lengths.tolist()
        item, axis = tuple(tensor._values.shape), tensor._ragged_idx - 1
        lengths = given or [end - start for start, end in itertools.pairwise(ends)]
        parts = tuple((*item[:axis], length, *item[axis + 1 :]) for length in lengths)
    padded = (len(parts), *map(max, zip(*parts)))
    return TensorSpec(padded, dtype, stored=sum(TensorSpec(part).numel for part in parts), parts=parts)


def show_specs(specs: Iterable[TensorSpec]) -> str:
    return ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in specs)


def tensors_in(value: Any, *, objects: bool = False) -> list[Tensor]:
    """The tensors in nested containers and dataclasses, in order; with ``objects``, in any object's attributes too."""
    found = []
    seen = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) not in ATOMS and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, (list, tuple)):
                pending.extend(reversed(item))
            elif isinstance(item, Mapping):
                pending.extend(reversed(list(item.values())))
            elif isinstance(item, (type, torch.nn.Module, ModuleType, FunctionType, enum.Enum)):
                continue
            elif dataclasses.is_dataclass(item):
                pending.extend(getattr(item, field.name, None) for field in reversed(dataclasses.fields(item)))
            elif objects:
                pending.extend(reversed(getattr(item, "__dict__", {}).values()))
    return found


def plain(value: Any, specs: list[TensorSpec] | None = None) -> Any:
    """An argument as a handle sees it. Its tensors are added to ``specs``."""
    cls = type(value)
    if cls in ATOMS:
        return value
    if cls is TensorSpec or isinstance(value, Tensor):
        spec = value if cls is TensorSpec else spec_of(value)
        if specs is not None:
            specs.append(spec)
        return spec
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) in ATOMS else plain(item, specs) for item in value])
    if isinstance(value, dict):
        return {key: plain(item, specs) for key, item in value.items()}
    if cls in (torch.dtype, torch.layout, torch.memory_format, torch.device):
        return torch_name(value)
    return plain(unpack(value)[0], specs) if cls is torch.ScriptObject else None


def unpack(packed: Any) -> tuple[Any, Any]:
    """The weight and bias inside a quantized layer's packed parameters; for a recurrent cell, its two weights."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if packed._has_method("unpack"):
            return packed.unpack()[:2]
        kind = packed._type().name()
        if kind == "LinearPackedParamsBase":
            return packed.__getstate__()[0][:2]
        if kind == "CellParamsBase":
            _, tensors, _, _, linears = packed.__getstate__()[0]
            return [unpack(linear)[0] for linear in linears] or tensors[:2], None
    return None, None


def specs_in(value: Any) -> tuple[TensorSpec, ...]:
    specs: list[TensorSpec] = []
    plain(value, specs)
    return tuple(specs)


class Operator:
    """What is fixed about one overload of an operator."""

    def __init__(self, func: Any) -> None:
        schema = func._schema
        self.func = func
        self.name: str = schema.name
        self.parameters = [argument.name for argument in schema.arguments]
        self.defaults = {arg.name: plain(arg.default_value) for arg in schema.arguments}
        aliases = {arg.name: arg.alias_info for arg in schema.arguments if arg.alias_info is not None}
        self.written = [name for name, alias in aliases.items() if alias.is_write]
        tags = {tag.name for tag in func.tags}
        if self.written:
            tags.add("mutates")
        elif aliases:
            tags.add("view")
        self.tags = frozenset(tags)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The given arguments by name."""
        return {**dict(zip(self.parameters, args)), **kwargs}

    def writes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments that this call writes. The norms update their statistics though no schema says so."""
        if not self.written and "running_mean" not in self.defaults:
            return []
        named = self.bind(args, kwargs)
        updates = "backward" not in self.name and (named.get("training") or named.get("use_input_stats"))
        return [named.get(name) for name in (*self.written, *(("running_mean", "running_var") if updates else ()))]

    def describe(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Op:
        named, inputs = self.defaults.copy(), list[TensorSpec]()
        for name, value in self.bind(args, kwargs).items():
            named[name] = value if type(value) in ATOMS else plain(value, inputs)
            if type(value) is torch.ScriptObject and "bias" not in self.parameters:
                named["bias"] = plain(unpack(value)[1], inputs)
            elif name == "params":  # a quantized recurrent layer's are packed by cell
                named[name] = specs_in(named[name])
        return Op(self.name, tuple(inputs), specs_in(result), named, tags=self.tags)


_operators: dict[int, Operator] = {}


def operator_of(func: Any) -> Operator:
    operator = _operators.get(id(func))
    if operator is None:
        if len(_operators) >= _OPERATORS_KEPT:
            _operators.clear()
        operator = _operators[id(func)] = Operator(func)
    return operator


def check_operator_names(names: Iterable[str]) -> None:
    """A handle under a misspelt name would never be used."""
    for name in names:
        namespace, _, bare = name.partition("::")
        if namespace == "aten" and bare != "conv" and not hasattr(torch.ops.aten, bare):
            known = {full.partition(".")[0] for full in torch._C._dispatch_get_all_op_names()}
            raise unknown_name("operator", name, sorted(known))
