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
from analyzer.trace.callables.root import as_module_call, function_of
from analyzer.trace.callables.subject import Subject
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
    model: Any  # a module or an ExportedProgram; any other callable is given a root module here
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
    static_cache: bool = False  # transformers' generate is given one, unless the user chose a cache
    every_step: bool = False  # of decoding is traced, for a reader of the graph that does not go by its spans
    subject: Subject | None = None  # the callable that the root module stands for

    tracer = "dispatch"

    def __post_init__(self) -> None:
        if not isinstance(self.model, (nn.Module, torch.export.ExportedProgram)):
            self._take_callable(function_of(self.model, self.method))
        self.method = None if self.method == "forward" else self.method

    def _take_callable(self, function: Any) -> None:
        if call := as_module_call(function):
            self.model, self.method, args, kwargs = call
            self.args, self.kwargs = (*args, *self.args), {**kwargs, **self.kwargs}
        else:
            self.subject = Subject(function, self.args, self.kwargs)
            self.model, self.method = self.subject.root, None

    def take_in_strays(self) -> bool:
        """Add the modules that a callable ran and that were not found beforehand. Gives whether there were any."""
        if self.subject is None or not self.subject.take_in_strays():
            return False
        if self.checkpointed:
            raise AnalysisError(
                "the function runs a module that is found only as it runs, which is too late to checkpoint it; "
                "pass that module as an input"
            )
        self.model = self.subject.root
        del self.tree
        return True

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
