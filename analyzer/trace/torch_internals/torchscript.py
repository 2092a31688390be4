"""TorchScript's modules and its tracer. Modules are recognised by their class's name, so torch.jit is not needed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, nn

HAS_TRACER = hasattr(_C, "_create_graph_by_tracing")
tracing_state = getattr(_C, "_get_tracing_state", lambda: None)
_ARGUMENTS_PER_OPERATOR = 32
# TorchScript knows an operator by its address for good. If one were freed, it would take the next object there for it.
_collectors: list[Any] = []


def is_script_class(cls: type) -> bool:
    return type(cls).__name__ == "ScriptMeta"


def is_scripted(module: nn.Module) -> bool:
    return type(type(module)).__name__ == "ScriptMeta"


def any_scripted(modules: Iterable[nn.Module]) -> bool:
    return any(map(is_script_class, set(map(type, modules))))


def original_class_path(module: Any) -> str:
    """The dotted path of the class that a module was scripted from, perhaps with a suffix that makes it unique."""
    return module._c.qualified_name.removeprefix("__torch__.")


def _concrete_type(module: Any) -> Any:
    return module.__dict__.get("_concrete_type") or _C.ConcreteModuleType.from_jit_type(module._c._type())


def attributes_of(module: Any) -> dict[str, Any]:
    module = module.__dict__.get("_actual_script_module", module)
    return {name: module._c.getattr(name) for name in _concrete_type(module).get_attributes()}


def copy_of(module: Any, copy_value: Callable[[Any], Any]) -> nn.Module:
    """A new TorchScript object over the same code, whose tensors and children went through ``copy_value``."""
    module = module.__dict__.get("_actual_script_module", module)
    native = copy.copy(module._c)
    children = {name: copy_value(child) for name, child in module._modules.items()}
    for name, child in children.items():
        native.setattr(name, child._c)
    names = [*dict(module._parameters.items()), *dict(module._buffers.items())]
    concrete = _concrete_type(module)
    for name in {*names, *concrete.get_attributes()}:
        value = native.getattr(name)
        if isinstance(value, (torch.Tensor, list, dict)):
            native.setattr(name, copy_value(value))

    def adopt(twin: Any) -> None:
        twin._modules.update(children)
        twin._concrete_type = concrete

    return type(module)._construct(native, adopt)


@contextmanager
def unfused() -> Iterator[None]:
    """Keep this thread's TorchScript interpreter from fusing operators, which would hide them."""
    before = _C._get_graph_executor_optimize()
    _C._set_graph_executor_optimize(False)
    try:
        yield
    finally:
        _C._set_graph_executor_optimize(before)


def run_traced(function: Callable[..., None], inputs: tuple) -> None:
    # Torch asks for each tensor's name in the middle of an operator. Python code there could be interrupted.
    _C._create_graph_by_tracing(function, inputs, "".format, False, False)


def traced_value(tensor: torch.Tensor) -> Any:
    return _C._get_value_trace(tensor)


@contextmanager
def tracing_into(state: Any) -> Iterator[None]:
    """With None the tracer is paused, as it must be even to read a shape without adding nodes."""
    before = tracing_state()
    _C._set_tracing_state(state)
    try:
        yield
    finally:
        _C._set_tracing_state(before)


def drop_stashed_arguments() -> None:
    """Call this in a trace in which a torch function failed.

    While torch parses a call, it stashes each traced integer under the argument's name for the operator to collect.
    After a failure nothing collects it, and every later trace in the thread trips over it. There is no way to empty
    the stash, so this traces operators that take an argument of every name.
    """
    arguments = {(str(arg.type), arg.name) for schema in _C._jit_get_all_schemas() for arg in schema.arguments}
    lists = sorted({name for kind, name in arguments if "List[int]" in kind})
    numbers = sorted({name for kind, name in arguments if any(word in kind for word in ("int", "number", "bool"))})
    with torch.library._scoped_library("flop_analyzer", "FRAGMENT") as library:
        for kind, value, names in (("int[]", [0] * 64, lists), ("int", 0, numbers)):
            for start in range(0, len(names), _ARGUMENTS_PER_OPERATOR):
                some, name = names[start : start + _ARGUMENTS_PER_OPERATOR], f"collect_{len(kind)}_{start}"
                library.define(f"{name}({', '.join(f'{kind} {arg}' for arg in some)}) -> ()")
                library.impl(name, lambda *_: None, "CompositeExplicitAutograd")
                _collectors.append(getattr(torch.ops.flop_analyzer, name))
                _collectors[-1](*[value] * len(some))
