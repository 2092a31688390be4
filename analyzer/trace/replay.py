"""Skip the dispatcher for a torch function whose operators are already known.

Reaching a Python dispatch mode costs more than all else that is done for an operator. The first call of a function with
given layouts and constants goes the long way and is watched. Later ones apply one plan for the whole call.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import opt_einsum
from torch.nn import functional as F

from analyzer.graph import Event
from analyzer.trace.planned import Unkeyable
from analyzer.trace.plans import Output, Plan, remember, replays
from analyzer.trace.simulator import Simulator
from analyzer.trace.standin import StandIn, Storage
from analyzer.trace.values import flat_tensors, swap

_STATELESS = ("torch.nn.functional", "torch.functional", "torch._tensor")
_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_transform = torch._C._functorch.peek_interpreter_stack
_default_dtype = torch.get_default_dtype
_QUERIES = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "contiguous", "__len__")
_NEVER = frozenset(getattr(Tensor, name) for name in _QUERIES)  # mostly they run no operator
_Applied = list[tuple[Plan, list[Any]]]  # each operator's plan, and weak references to its operands' storages


def _attention_state(args: tuple) -> tuple:
    kernels = torch.backends.cuda
    enabled = (kernels.flash_sdp_enabled(), kernels.mem_efficient_sdp_enabled(), kernels.cudnn_sdp_enabled())
    return (args[0] is args[1], args[1] is args[2], *enabled)


def _determinism(args: tuple) -> tuple:
    return (torch.are_deterministic_algorithms_enabled(),)


# What decides a function's operators besides the layouts and constants of its arguments.
_STATE: dict[Any, Callable[[tuple], tuple]] = {
    F.multi_head_attention_forward: _attention_state,
    F.interpolate: _determinism,
    F.pad: _determinism,
    torch.einsum: lambda _: (opt_einsum.enabled, opt_einsum.strategy),
}


def replayer(simulator: Simulator) -> Callable[[Any, tuple, Any], Any]:
    """A function that calls ``func(*args, **kwargs)``. Make it once the modes of the run are entered."""
    key_of, apply = simulator.key, simulator.apply
    # A user's handles and function modes, like autocast and autograd, change what a function comes down to.
    usual = simulator.handles.is_plain and torch._C._len_torch_function_stack() == 1

    def call(func: Any, args: tuple, kwargs: Any) -> Any:
        if func in _NEVER or not usual or _autocast() or _dispatch_modes() != 1 or not _is_excluded(_AUTOGRAD):
            return func(*args, **kwargs)
        tensors: list[StandIn] = []
        try:
            key: tuple = (func, _default_dtype(), key_of(args, tensors))
            if kwargs:
                key += (tuple(kwargs), key_of(kwargs.values(), tensors))
        except Unkeyable:
            return func(*args, **kwargs)
        if func in _STATE:
            key += _STATE[func](args)
        plan = replays.get(key)
        if plan is not None and not (plan.random and _transform()):  # vmap may draw once for each item
            return apply(plan, func, args, kwargs, tensors)
        return _watch(simulator, key, func, args, kwargs, tensors)

    return call


def _watch(simulator: Simulator, key: tuple, func: Any, args: tuple, kwargs: Any, tensors: list[StandIn]) -> Any:
    nodes, events = simulator.nodes, simulator.events
    first_node, first_event, irregular = len(nodes), len(events), simulator.irregular
    before = [(tensor._standin_layout, tensor._standin_storage) for tensor in tensors]
    simulator.applied = applied = _Applied()
    try:
        result = func(*args, **kwargs)
    except Exception as error:
        simulator.doubt = error
        raise
    finally:
        simulator.applied = None
    if (
        0 < len(applied) == len(nodes) - first_node
        and tensors  # a factory's device and dtype may come from the process
        and simulator.irregular == irregular
        and (type(func) is not types.FunctionType or func.__module__ in _STATELESS)
        and before == [(tensor._standin_layout, tensor._standin_storage) for tensor in tensors]
        # A value is computed by calling the function again, and only a device object is then turned to the CPU.
        and not any(type(value) is str and "meta" in value for value in (*args, *kwargs.values()))
    ):
        plan = _whole(applied, tensors, result, events[first_event:])
        if plan is not None and _settle_reads(plan, func, applied, [storage for _, storage in before]):
            plan.pieces = tuple((node.op, node.category) for node in nodes[first_node:])
            remember(replays, key, plan)
            # As a replay would have them, so that a first report equals a second.
            sizes = [layout.nbytes for _, layout in plan.fresh] + [plan.scratch, -plan.scratch] * bool(plan.scratch)
            events[first_event:] = [(nbytes, simulator.scopes.current, simulator.phase) for nbytes in sizes]
    return result


def _whole(applied: _Applied, given: list[StandIn], result: Any, events: list[Event]) -> Plan | None:
    """One plan for all that a call did to the ``given`` tensors; None if that cannot be told for sure."""
    items = result if type(result) is tuple else (result,)
    if not all(item is None or type(item) is StandIn for item in items):
        return None
    storages = [tensor._standin_storage for tensor in given]
    plan = Plan()
    plan.outputs, plan.fresh, made = [], [], list[Storage]()
    for position, tensor in enumerate(flat_tensors(result)):
        layout, storage = tensor._standin_layout, tensor._standin_storage
        if storages.count(storage) > 1 or storage in made:
            return None
        source = storages.index(storage) if storage in storages else -1
        itself = source >= 0 and tensor is given[source]
        if source < 0:
            made.append(storage)
            plan.fresh.append((position, layout))
        if (source < 0 and storage.nbytes != layout.nbytes) or (tensor.requires_grad and not itself):
            return None
        plan.outputs.append(Output(layout, source, itself))
    written = {operands[index]() for step, operands in applied for index in step.written}
    plan.written = [index for index, storage in enumerate(storages) if storage in written]
    levels = [0, *itertools.accumulate(nbytes for nbytes, _, _ in events)]
    if levels[-1] != sum(storage.nbytes for storage in made) or len(written & set(storages)) < len(plan.written):
        return None
    outputs = iter(plan.outputs)
    plan.result = swap(result, StandIn, lambda _: next(outputs))
    plan.single = plan.result if type(plan.result) is Output else None
    plan.scratch, plan.random = max(levels) - levels[-1], any(step.random for step, _ in applied)
    return plan


def _settle_reads(plan: Plan, func: Any, applied: _Applied, storages: list[Storage]) -> bool:
    """Say which inputs the values depend on. False if a result may have a value though one of those has none."""
    used = [operand() for _, operands in applied for operand in operands]
    distinct = len(set(storages)) == len(storages)  # else an operand may be either of two inputs
    if len(applied) == 1 and used == (storages[: len(used)] if distinct else storages):
        plan.reads = applied[0][0].reads
        return True
    plan.reads = None if any(step.reads is None for step, _ in applied) else len(storages)
    return (
        (distinct or func is F.multi_head_attention_forward)
        and set(used).issuperset(storages)
        and all(step.reads in (None, len(operands)) for step, operands in applied)
    )
