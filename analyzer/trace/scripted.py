"""TorchScript modules inside a model. They are recognised by their parts, so that none of this needs torch.jit."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def is_script_class(cls: type) -> bool:
    return type(cls).__name__ == "ScriptMeta"


def is_scripted(module: nn.Module) -> bool:
    return is_script_class(type(module))


def copy_of(module: Any, copy_value: Callable[[Any], Any]) -> nn.Module:
    """A new TorchScript object over the same code, whose tensors and children went through ``copy_value``."""
    module = module.__dict__.get("_actual_script_module", module)
    native = copy.copy(module._c)
    children = {name: copy_value(child) for name, child in module._modules.items()}
    for name, child in children.items():
        native.setattr(name, child._c)
    names = [*dict(module._parameters.items()), *dict(module._buffers.items())]
    concrete: Any = module.__dict__.get("_concrete_type") or torch._C.ConcreteModuleType.from_jit_type(native._type())
    for name in {*names, *concrete.get_attributes()}:
        value = native.getattr(name)
        if isinstance(value, (torch.Tensor, list, dict)):
            native.setattr(name, _filled(value, copy_value))

    def adopt(twin: Any) -> None:
        twin._modules.update(children)
        twin._concrete_type = concrete

    return type(module)._construct(native, adopt)


def _filled(value: Any, copy_value: Callable[[Any], Any]) -> Any:
    """A container is converted when it is set, so it has to be whole by then."""
    if isinstance(value, list):
        return [_filled(item, copy_value) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, copy_value) for key, item in value.items()}
    return copy_value(value) if isinstance(value, torch.Tensor) else value


@contextmanager
def unfused() -> Iterator[None]:
    """Keep this thread's TorchScript interpreter from fusing operators, which would hide them."""
    switch = getattr(torch._C, "_set_graph_executor_optimize", None)
    if switch is None:
        yield
        return
    before = torch._C._get_graph_executor_optimize()
    switch(False)
    try:
        yield
    finally:
        switch(before)
