"""Build a model without its weights, or with no more of them than a limit."""

from __future__ import annotations

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

UNASKED_LIMIT = 2 * 2**30  # bytes of weights that are allocated without --real-weights
_LARGE = 2**24  # elements
_LARGE_INDEX = 2**28  # elements of integers or booleans, whose values a model may need
_CREATORS = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class TooLarge(BaseException):
    """The weights pass the limit. It is no Exception, so that the builder's own handlers let it through."""


class TooManyParts(BaseException):
    """Likewise, for the number of modules or of parameter tensors."""


class Weightless(TorchFunctionMode):
    loads = False  # the builder has begun to load trained weights, and all is real from there on

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.loads and kwargs.get("out") is None and _is_large(func, args, kwargs):
            kwargs = {**kwargs, "device": "meta"}
        elif not self.loads and func in (torch.Tensor.to, torch.Tensor.cpu) and args[0].is_meta:
            # model.to(device) on a machine without a GPU would need the weights only to leave them where they are.
            func, args = torch.Tensor.to, tuple(map(_meta_for_cpu, args))
            kwargs = {name: _meta_for_cpu(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _meta_for_cpu(argument: Any) -> Any:
    is_cpu = isinstance(argument, (str, torch.device)) and torch.device(argument).type == "cpu"
    return torch.device("meta") if is_cpu else argument


def _is_large(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    if func is torch.arange and args and all(isinstance(bound, int) for bound in args) and 0 not in args[2:]:
        return len(range(*args)) >= _LARGE_INDEX
    if func not in _CREATORS:
        return False
    shape = kwargs.get("size", args[0] if len(args) == 1 and not isinstance(args[0], int) else args)
    floating = getattr(kwargs.get("dtype"), "is_floating_point", True)
    return isinstance(shape, (tuple, list)) and math.prod(shape) >= (_LARGE if floating else _LARGE_INDEX)


@contextmanager
def weightless() -> Iterator[Weightless]:
    """Parameters, and any large floating tensor, go to meta. All else keeps its values.

    Under ``torch.device("meta")`` a builder could not compute its widths with tensors, as RegNet's does, and index
    buffers and example inputs would be lost.

    A builder that lays a model out on meta by itself and then fills it, as ``from_pretrained`` does, is let be: it
    has read the weights already, and goes on to use their device.
    """
    mode = Weightless()
    register = nn.Module.register_parameter
    laid_out: set[tuple[int, str]] = set()
    twins: dict[int, tuple[weakref.ref, nn.Parameter]] = {}  # so that a parameter set in two places stays one

    def to_meta(module: nn.Module, name: str, weight: Any) -> nn.Parameter | None:
        if type(weight) is not nn.Parameter or weight.layout is not torch.strided:
            return None
        # accelerate's init_empty_weights, like its copy in transformers 4, lays a model out by replacing this method.
        replaced = nn.Module.register_parameter is not register
        if replaced or (weight.is_meta and torch.empty(0).is_meta):
            laid_out.add((id(module), name))
        if weight.is_meta:
            return None
        mode.loads = mode.loads or (not replaced and (id(module), name) in laid_out and hasattr(module, name))
        if mode.loads:
            return None
        if id(weight) not in twins or twins[id(weight)][0]() is not weight:
            twin = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
            twin.__dict__.update(weight.__dict__)
            twins[id(weight)] = weakref.ref(weight), twin
        return twins[id(weight)][1]

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, mode, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta parameter")  # load_state_dict, for each one
        yield mode


@contextmanager
def at_most(limit: float, when_large: Callable[[], None] | None = None) -> Iterator[None]:
    """Raise TooLarge once the parameters alive pass ``limit`` bytes. torch's layers set them before they fill them.

    ``when_large`` is called for each that is set beyond UNASKED_LIMIT.
    """
    alive: dict[int, int] = {}
    total = 0

    def forget(key: int) -> None:
        nonlocal total
        total -= alive.pop(key)

    def count(module: nn.Module, name: str, weight: Any) -> None:
        nonlocal total
        if type(weight) is nn.Parameter and weight.layout is torch.strided and not weight.is_meta:
            storage = weight.untyped_storage()
            if id(storage) not in alive:
                alive[id(storage)] = storage.nbytes()
                total += storage.nbytes()
                weakref.finalize(storage, forget, id(storage))
            if total > limit:
                raise TooLarge
            if total > UNASKED_LIMIT and when_large:
                when_large()

    with register_module_parameter_registration_hook(count):
        yield


@contextmanager
def at_most_parts(limit: int) -> Iterator[None]:
    """Raise TooManyParts once more than ``limit`` modules, or parameters, have been set."""

    def counter() -> Callable[..., None]:
        seen = itertools.count(1)

        def count(module: nn.Module, name: str, part: Any) -> None:
            if part is not None and next(seen) > limit:
                raise TooManyParts

        return count

    with register_module_module_registration_hook(counter()), register_module_parameter_registration_hook(counter()):
        yield


def weight_bytes(model: Any) -> int:
    return sum(p.numel() * p.element_size() for p in model.parameters() if not nn.parameter.is_lazy(p))
