"""What is to be traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from analyzer.graph import Module
from analyzer.trace.describe import plain, spec_of, tensors_in
from analyzer.trace.modules import Tree, describe_modules, walk
from analyzer.trace.sandbox import Sandbox
from analyzer.trace.scopes import Scopes
from handles import Op
from handles.registry import Handle, HandleSet


@dataclass
class Job:
    model: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    handles: HandleSet
    method: str | None = None
    module_handles: Mapping[type, Handle] = field(default_factory=dict)
    backward: bool = False
    loss: Callable[[Any], Tensor] | None = None

    tracer = "dispatch"

    @cached_property
    def tree(self) -> Tree:
        return walk(self.model)

    def attach(self, sandbox: Sandbox, scopes: Scopes) -> None:
        """Make the sandbox's modules report to ``scopes``."""
        scopes.attach(sandbox.modules)

    def modules(self, sandbox: Sandbox) -> list[Module]:
        """The modules that the scopes' numbers refer to."""
        return describe_modules(self.tree, sandbox.modules)

    def module_handle(self, module: int) -> Handle | None:
        """The user's handle for the nearest class of this module."""
        classes = type(self.tree.objects[module]).__mro__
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
        inputs, outputs = (tuple(map(spec_of, tensors_in(value))) for value in (named, output))
        return Op(f"module::{type(original).__name__}", inputs, outputs, plain(named))
