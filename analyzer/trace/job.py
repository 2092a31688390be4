"""What is to be traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.errors import AnalysisError
from analyzer.graph import Module
from analyzer.trace.devices.assumed import AssumedGpu
from analyzer.trace.operators import plain
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.scopes.tree import Tree, describe_modules, walk
from analyzer.trace.tensors import specs_of
from handles import Op
from handles.registry import Handle, HandleSet


def as_arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple, dict[str, Any]]:
    """A tuple is the positional arguments, and anything else is one. So is a named tuple, such as a packed batch."""
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise AnalysisError(f"kwargs must map argument names to values, not be a {type(kwargs).__name__}")
    positional = isinstance(inputs, tuple) and not hasattr(inputs, "_fields")
    return tuple(inputs) if positional else (inputs,), dict(kwargs or {})


@dataclass
class Job:
    model: Any  # a module, or an ExportedProgram
    args: tuple
    kwargs: dict[str, Any]
    handles: HandleSet = field(default_factory=HandleSet)
    method: str | None = None
    module_handles: Mapping[type, Handle] = field(default_factory=dict)
    backward: bool = False
    loss: Callable[[Any], Tensor] | None = None
    detail: bool = False  # list each operator's kernels, with the strides, devices and storages of their tensors
    device: str | None = None  # "cpu" or "cuda"; by default where the tensors are, or where the model asks to be
    gpu: AssumedGpu | None = None
    autocast: torch.dtype | None = None  # CUDA's, around the forward pass and the loss
    half_dtype: torch.dtype | None = None  # the dtype that the float32 tensors of the model and its inputs are given
    checkpointed: Sequence[int] = ()  # modules to run under a checkpoint

    tracer = "dispatch"

    def __post_init__(self) -> None:
        self.method = None if self.method == "forward" else self.method
        model = self.model
        if not isinstance(model, nn.Module) and not isinstance(model, torch.export.ExportedProgram):
            what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
            raise AnalysisError(f"the model must be a torch.nn.Module or an ExportedProgram, not {what}")

    @cached_property
    def tree(self) -> Tree:
        return walk(self.model)

    def attach(self, copies: Sequence[nn.Module], scopes: Scopes) -> None:
        """Make the copies of the modules report to ``scopes``."""
        scopes.attach(copies)

    def modules(self, copies: Sequence[nn.Module], scopes: Scopes) -> list[Module]:
        """After a run, the modules that the scopes' numbers refer to."""
        return describe_modules(self.tree, copies)

    def module_handle(self, module: int) -> Handle | None:
        """The user's handle for the nearest class of this module."""
        classes = type(self.tree.objects[module]).__mro__ if self.module_handles else ()
        return next((self.module_handles[cls] for cls in classes if cls in self.module_handles), None)

    def module_op(self, module: int, args: tuple, kwargs: dict[str, Any], output: Any) -> Op:
        """A whole call of a module as one operator, with its arguments under the names that ``forward`` gives them."""
        original = self.tree.objects[module]
        try:
            bound = inspect.signature(original.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
        except (TypeError, ValueError):  # a hook may rewrite the arguments, and a built-in has no signature
            named = {"args": args, **kwargs}
        return Op(f"module::{type(original).__name__}", specs_of(named), specs_of(output), plain(named))
