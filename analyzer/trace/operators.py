"""What is fixed about an operator, and one call of it as a plain record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from analyzer.errors import unknown_name
from analyzer.trace.tensors import ATOMS, spec_of, torch_name
from analyzer.trace.torch_internals import dispatcher
from analyzer.trace.torch_internals.modes import autocast_as_at_call
from analyzer.trace.torch_internals.objects import unpack
from handles import Op, TensorSpec

_OPERATORS_KEPT = 8192


class Operator:
    """One overload of an operator."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.schema = schema = dispatcher.schema_of(func)
        self.name: str = schema.name
        self.parameters = [argument.name for argument in schema.arguments]
        self.defaults = {arg.name: plain(arg.default_value) for arg in schema.arguments}
        aliases = {arg.name: arg.alias_info for arg in schema.arguments if arg.alias_info is not None}
        self.written = [name for name, alias in aliases.items() if alias.is_write]
        ours = {"mutates"} if self.written else {"view"} if aliases else set()
        self.tags = frozenset({tag.name for tag in func.tags} | ours)
        self.without_arguments = Op(self.name, tags=self.tags)
        self.is_builtin = self.name.startswith("aten::")
        self.is_view = "view" in self.tags  # its result may lie in an input's memory
        self.is_random = "nondeterministic_seeded" in self.tags
        # A composite operator has no kernel of its own, and calls other operators.
        self.is_composite = self.is_builtin and self.has_kernel(dispatcher.COMPOSITE) and not self.has_kernel("CPU")
        # A view makes at most its result, and a convolution's temporaries are the device's to tell.
        self.has_temporaries = self.is_composite and not self.is_view and not self.name.startswith("aten::conv")
        # This kernel's last step is a call of matmul, which autocast reaches although it has no rule for the operator.
        self.ends_in_matmul = self.name == "aten::linalg_pinv" and not self.is_composite and not self.written

    def has_kernel(self, key: Any) -> bool:
        return dispatcher.has_kernel(self.func, key)

    def has_autocast_rule(self, device_type: str) -> bool:
        """Whether autocast casts the operator's arguments, and so is off inside it."""
        return device_type in self._autocast_rules

    @cached_property
    def is_structured(self) -> bool:
        return self.is_builtin and self.has_kernel(dispatcher.STRUCTURED) and self.has_kernel("CPU")

    @cached_property
    def _autocast_rules(self) -> set[str]:
        return {device_type for device_type, key in dispatcher.AUTOCAST_KEYS.items() if self.has_kernel(key)}

    @cached_property
    def _autocast_keys(self) -> Any:
        return dispatcher.autocast_keys_except(self._autocast_rules)

    def autocast_inside(self) -> AbstractContextManager[None]:
        """For running the operator's body from a dispatch mode: autocast applies there as it does in a plain call."""
        return autocast_as_at_call(self._autocast_keys)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The given arguments by name."""
        return dict(zip(self.parameters, args), **kwargs)

    def writes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """The names of the arguments that this call writes. Norms update their statistics though no schema says so."""
        if "running_mean" not in self.defaults:
            return self.written
        named = self.bind(args, kwargs)
        updates = "backward" not in self.name and (named.get("training") or named.get("use_input_stats"))
        return [*self.written, "running_mean", "running_var"] if updates else self.written

    def describe(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Op:
        named = self.defaults.copy()
        inputs: list[TensorSpec] = []
        for name, value in (*zip(self.parameters, args), *kwargs.items()):
            if type(value) in ATOMS:
                named[name] = value
                continue
            named[name] = plain(value, inputs)
            if type(value) is torch.ScriptObject and "bias" not in self.parameters:
                named["bias"] = plain(unpack(value)[1], inputs)
            elif name == "params":  # a quantized recurrent layer's are packed by cell
                named[name] = _specs_in(named[name])
        return Op(self.name, tuple(inputs), _specs_in(result), named, tags=self.tags)


_operators: dict[int, Operator] = {}


def operator_of(func: Any) -> Operator:
    operator = _operators.get(id(func))
    if operator is None:
        if len(_operators) >= _OPERATORS_KEPT:
            _operators.clear()
        operator = _operators[id(func)] = Operator(func)
    return operator


def plain(value: Any, specs: list[TensorSpec] | None = None) -> Any:
    """An argument as a handle sees it. Its tensors are added to ``specs``."""
    cls = type(value)
    if cls in ATOMS:
        return value
    if cls is list and ATOMS.issuperset(map(type, value)):
        return tuple(value)
    if cls is TensorSpec or isinstance(value, Tensor):
        spec = value if cls is TensorSpec else spec_of(value)
        if specs is not None:
            specs.append(spec)
        return spec
    if isinstance(value, (list, tuple)):
        return tuple([plain(item, specs) for item in value])
    if isinstance(value, dict):
        return {key: plain(item, specs) for key, item in value.items()}
    if cls in (torch.dtype, torch.layout, torch.memory_format, torch.device):
        return torch_name(value)
    return plain(unpack(value)[0], specs) if cls is torch.ScriptObject else None


def _specs_in(value: Any) -> tuple[TensorSpec, ...]:
    specs: list[TensorSpec] = []
    plain(value, specs)
    return tuple(specs)


def check_operator_names(names: Iterable[str]) -> None:
    """A handle under a misspelt name would never be used."""
    for name in names:
        namespace, _, bare = name.partition("::")
        if namespace == "aten" and bare != "conv" and not hasattr(torch.ops.aten, bare):
            raise unknown_name("operator", name, sorted(dispatcher.operator_names()))
