"""A root module for a callable, so that all later code sees a model like any other."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from analyzer.errors import AnalysisError, unknown_name
from analyzer.trace.callables.reach import Path, Reach, Step
from analyzer.trace.plain_objects import is_plain_object
from analyzer.trace.torch_internals.objects import children_of, parameters_of


class Holder(nn.Module):
    """Stands in the module tree for a function, or for an object or container that holds modules."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False  # one without children would otherwise make the mode "train"


def function_of(model: Any, method: str | None) -> Any:
    """What to call, for a model that is no module."""
    if isinstance(model, torch.ScriptMethod):
        raise AnalysisError(f"a TorchScript method does not lead to its module; pass that, and method={model.name!r}")
    is_object = is_plain_object(type(model))
    if isinstance(model, type) or not (callable(model) or (method and is_object)):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise AnalysisError(
            f"the model must be a torch.nn.Module, an ExportedProgram, a function or a pipeline, not {what}"
        )
    if method is not None:
        if not callable(getattr(model, method, None)):
            raise unknown_name("method", method, (name for name in dir(type(model)) if not name.startswith("_")))
        return getattr(model, method)
    if inspect.iscoroutinefunction(model) or inspect.isgeneratorfunction(model) or inspect.isasyncgenfunction(model):
        raise AnalysisError(
            f"calling {title_of(model)} runs none of its code, since it is a generator or is async; pass a function "
            "that runs it to its end"
        )
    call = inspect.getattr_static(type(model), "__call__", None)
    return MethodType(call, model) if is_object and type(call) is FunctionType else model


def as_module_call(function: Any) -> tuple[nn.Module, str, tuple, dict[str, Any]] | None:
    """For a module's own method, perhaps in a ``partial``: the module, the method's name and the bound arguments."""
    args, kwargs = (), {}
    if type(function) is functools.partial:
        function, args, kwargs = function.func, function.args, function.keywords
    if isinstance(function, nn.Module):
        return function, "forward", args, kwargs
    module = function.__self__ if type(function) is MethodType else None
    if isinstance(module, nn.Module):
        for name in ("__call__", "forward", getattr(function, "__name__", "")):
            if getattr(module, name, None) == function:
                return module, "forward" if name == "__call__" else name, args, kwargs
    return None


def title_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__)).strip("<>")
    if type(function) is not MethodType:
        return name
    owner = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
    return owner.__name__ + ("" if name == "__call__" else f".{name}")


def root_for(function: Any, reach: Reach) -> nn.Module:
    """Its forward is the function. The user's modules are its descendants, and know nothing of that."""
    root = _holder_class(title_of(function))()
    root.__dict__["forward"] = function
    holders: dict[tuple[int, int], nn.Module] = {}  # by the ids of the holder above and of the user's object
    for *above, last in _outermost(list(reach.paths.values())):
        parent: nn.Module = root
        for step in above:
            if (key := (id(parent), id(step.value))) not in holders:
                kind = step.value.__name__ if isinstance(step.value, type) else type(step.value).__name__
                holders[key] = _holder_class(kind)()
                _add(parent, Step(step.name, holders[key]))
            parent = holders[key]
        _add(parent, last)
    return root


def _outermost(paths: list[Path]) -> Iterable[Path]:
    """Without what is also a part of another module, since it belongs under that one."""
    paths = [path for path in paths if path]
    parts = {
        id(module): {*map(id, module.modules()), *map(id, module.parameters())}
        for module in (path[-1].value for path in paths)
        if isinstance(module, nn.Module)
    }
    for path in paths:
        key = id(path[-1].value)
        # Two modules may hold each other. Then both stay.
        if not any(key in inside and other not in parts.get(key, ()) for other, inside in parts.items()):
            yield path


def _add(parent: nn.Module, step: Step) -> None:
    """Two functions may each have a ``model``, and the second is then ``model_2``."""
    taken: Mapping[str, Any] = {**children_of(parent), **parameters_of(parent)}
    base = step.name.replace(".", "_") or "_"
    names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in taken)
    (children_of if isinstance(step.value, nn.Module) else parameters_of)(parent)[name] = step.value


@functools.lru_cache(maxsize=256)
def _holder_class(kind: str) -> type[Holder]:
    """A module's row shows the name of its class."""
    return type(kind, (Holder,), {})
