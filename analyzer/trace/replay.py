"""Skip the dispatcher for a torch function that is known to come down to one planned operator.

Reaching a Python dispatch mode costs more than all else that is done for an operator. The first call of a function with
given layouts and constants goes the long way and is watched; later ones apply the same plan directly.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from analyzer.trace.planned import Unkeyable
from analyzer.trace.plans import remember, replays
from analyzer.trace.simulator import Simulator
from analyzer.trace.standin import StandIn

_STATELESS = ("torch.nn.functional", "torch.functional", "torch._tensor")
_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_default_dtype = torch.get_default_dtype
_QUERIES = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "contiguous", "__len__")
_NEVER = frozenset(getattr(torch.Tensor, name) for name in _QUERIES)  # mostly they run no operator


def replayer(simulator: Simulator) -> Callable[[Any, tuple, Any], Any]:
    """A function that calls ``func(*args, **kwargs)``. Make it once the modes of the run are entered."""
    key_of, apply, nodes = simulator.key, simulator.apply, simulator.nodes
    # A user's handles and function modes, like autocast, change what a function comes down to.
    usual = simulator.handles.is_plain and torch._C._len_torch_function_stack() == 1

    def call(func: Any, args: tuple, kwargs: Any) -> Any:
        if func in _NEVER or not usual or _autocast() or _dispatch_modes() != 1:
            return func(*args, **kwargs)
        tensors: list[StandIn] = []
        try:
            key: tuple = (func, _default_dtype(), key_of(args, tensors))
            if kwargs:
                key += (tuple(kwargs), key_of(kwargs.values(), tensors))
        except Unkeyable:
            return func(*args, **kwargs)
        found = replays.get(key)
        if found is not None:
            plan, order = found
            if order is None:
                return apply(plan, func, args, kwargs, tensors)
            operands = [tensors[position] for position in order]
            if any(tensor._standin_storage.value is None for tensor in operands[: plan.reads]):
                return apply(plan, None, args, kwargs, operands)
            return func(*args, **kwargs)  # the result has a value, whose step needs the operator's own arguments
        start, reads = len(nodes), simulator.reads
        simulator.applied = applied = list[Any]()
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            simulator.doubt = error
            raise
        finally:
            simulator.applied = None
        if len(applied) == 1 == len(nodes) - start and simulator.reads == reads and _is_stateless(func):
            plan, operands, made = applied[0]
            if made is result and type(result) is StandIn and not result.requires_grad and not nodes[-1].category:
                _learn(key, plan, [id(tensor) for tensor in tensors], [id(tensor) for tensor in operands])
        return result

    return call


def _is_stateless(func: Any) -> bool:
    return type(func) is not types.FunctionType or func.__module__ in _STATELESS


def _learn(key: tuple, plan: Any, given: list[int], used: list[int]) -> None:
    if len(set(given)) == len(given) and set(used) <= set(given):  # with one tensor in two places, the order is unclear
        remember(replays, key, (plan, None if used == given else [given.index(number) for number in used]))
