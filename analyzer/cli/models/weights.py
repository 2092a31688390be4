"""Build a model without its weights, or with no more of them than a limit."""

from __future__ import annotations

import math
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

UNASKED_LIMIT = 2 * 2**30  # bytes of weights that are allocated without --real-weights
_LARGE = 2**24  # elements
_CREATORS = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class TooLarge(BaseException):
    """The weights pass the limit. It is no Exception, so that the builder's own handlers let it through."""


class Weightless(TorchFunctionMode):
    loads = False  # the builder has begun to load trained weights, and all is real from there on

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CREATORS and not self.loads and kwargs.get("out") is None:
            shape = kwargs.get("size", args[0] if len(args) == 1 and not isinstance(args[0], int) else args)
            floating = getattr(kwargs.get("dtype"), "is_floating_point", True)
            if floating and isinstance(shape, (tuple, list)) and math.prod(shape) >= _LARGE:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


@contextmanager
def weightless() -> Iterator[Weightless]:
    """Parameters, and any large floating tensor, go to meta. All else keeps its values.

    Under ``torch.device("meta")`` a builder could not compute its widths with tensors, as RegNet's does, and index
    buffers and example inputs would be lost.

    A builder that lays a model out on meta by itself and then fills it, as ``from_pretrained`` does, is let be: it
    has read the weights already, and goes on to use their device.
    """
    mode = Weightless()
    laid_out: set[tuple[int, str]] = set()
    twins: dict[int, tuple[weakref.ref, nn.Parameter]] = {}  # so that a parameter set in two places stays one

    def to_meta(module: nn.Module, name: str, weight: Any) -> nn.Parameter | None:
        if type(weight) is not nn.Parameter or weight.layout is not torch.strided:
            return None
        if weight.is_meta:
            if torch.empty(0).is_meta:
                laid_out.add((id(module), name))
            return None
        mode.loads = mode.loads or ((id(module), name) in laid_out and hasattr(module, name))
        if mode.loads:
            return None
        if id(weight) not in twins or twins[id(weight)][0]() is not weight:
            twin = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
            twin.__dict__.update(weight.__dict__)
            twins[id(weight)] = weakref.ref(weight), twin
        return twins[id(weight)][1]

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, mode, at_most(physical_memory()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta parameter")  # load_state_dict, for each one
        yield mode


@contextmanager
def at_most(limit: float) -> Iterator[None]:
    """Raise TooLarge once the parameters alive pass ``limit`` bytes. torch's layers set them before they fill them."""
    alive: dict[int, int] = {}

    def count(module: nn.Module, name: str, weight: Any) -> None:
        if type(weight) is nn.Parameter and weight.layout is torch.strided and not weight.is_meta:
            storage = weight.untyped_storage()
            alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, alive.pop, id(storage), None)
            if sum(alive.values()) > limit:
                raise TooLarge

    with register_module_parameter_registration_hook(count):
        yield


def weight_bytes(model: Any) -> int:
    return sum(p.numel() * p.element_size() for p in model.parameters() if not nn.parameter.is_lazy(p))


def physical_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows does not say
        return math.inf
