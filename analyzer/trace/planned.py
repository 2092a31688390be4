"""Run operators on stand-ins from remembered plans: layouts and storages, and no arithmetic."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from analyzer.graph import Event, Node
from analyzer.trace.describe import Operator, operator_of
from analyzer.trace.modes import unrecorded
from analyzer.trace.plans import Output, Plan, make_plan, plans, remember
from analyzer.trace.recorder import Recorder
from analyzer.trace.standin import StandIn, Storage, become, stand_in
from analyzer.trace.values import Step, defer, flat_tensors, swap

_new = tuple.__new__
_KEYED_AS_IS = frozenset(
    {int, type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Unkeyable(Exception):
    """An argument is a sparse, nested or quantized tensor, or a packed weight."""


class _Activation(Storage):
    """A storage made during the run, which reports its own end."""

    __slots__ = ("end", "events")
    end: Event
    events: list[Event]

    def __del__(self) -> None:
        self.events.append(self.end)


class PlannedRecorder(Recorder):
    applied: list | None = None  # while set, gets each operator's plan, and its operands' storages, weakly

    def run_foreign(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool) -> Any:
        """Run an operator that has a tensor among its arguments which is no stand-in."""
        raise NotImplementedError

    def run_on_values(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn], error: Exception
    ) -> Any:
        """No plan could be made from layouts: the result depends on values, or the call is wrong."""
        raise NotImplementedError

    def allocate(self, nbytes: int) -> Storage:
        storage = object.__new__(_Activation)
        storage.nbytes, storage.value, call = nbytes, None, self.scopes.current
        storage.events, storage.end = self.events, (-nbytes, call, self.phase)
        self.events.append((nbytes, call, self.phase))
        return storage

    def key(self, values: Any, tensors: list[StandIn]) -> tuple:
        key: list[Any] = []
        for value in values:
            cls = type(value)
            if cls is StandIn:
                tensors.append(value)
                key.append(value._standin_layout)
            elif cls in _KEYED_AS_IS:
                key.append(value)
            elif (cls is tuple or cls is list) and _KEYED_AS_IS.issuperset(map(type, value)):
                key.append((cls, *value))
            elif cls is list or cls is tuple or cls is torch.Size:
                key.append((cls, self.key(value, tensors)))
            elif cls is float or cls is bool or cls is complex:  # 1, 1.0 and True are equal, but promote differently
                key.append((cls, value))
            elif cls is slice:
                key.append((cls, self.key((value.start, value.stop, value.step), tensors)))
            elif cls is torch.Generator:
                key.append(cls)
            else:
                raise Unkeyable
        return tuple(key)

    def attend(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool) -> Any:
        return self.run(func, args, kwargs, fused)

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool = False) -> Any:
        tensors: list[StandIn] = []
        try:
            key: tuple = (id(func), fused, torch.get_default_dtype(), self.key(args, tensors))
            if kwargs:
                key += (tuple(kwargs), self.key(kwargs.values(), tensors))
        except Unkeyable:
            return self.run_foreign(func, args, kwargs, fused)
        plan = plans.get(key)
        if plan is None:
            operator = operator_of(func)
            try:
                with unrecorded():
                    plan, _ = make_plan(operator, args, kwargs, fused=fused)
            except Exception as error:
                return self.run_on_values(operator, args, kwargs, tensors, error)
            remember(plans, key, plan)
        return self.apply(plan, func, args, kwargs, tensors)

    def apply(self, plan: Plan, func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[StandIn]) -> Any:
        call = self.scopes.current
        for op, category in plan.pieces:
            self.nodes.append(_new(Node, (op, call, self.phase, self.category or category)))
        single = plan.single
        made: Any
        if single is not None:
            layout = single[0]
            made = stand_in(layout, self.allocate(layout.nbytes)) if single[1] < 0 else self._output(single, tensors)
            result = made
        else:
            made = [self._output(output, tensors) for output in plan.outputs]
            returned = iter(made)
            result = swap(plan.result, Output, lambda _: next(returned))
        if self.applied is not None:
            self.applied.append((plan, [weakref.ref(tensor._standin_storage) for tensor in tensors]))
        if plan.scratch:
            self.allocate(plan.scratch)
        if plan.fresh or plan.written:
            reads = plan.reads
            for tensor in tensors[:reads]:
                if tensor._standin_storage.value is None:
                    reads = None
                    break
            if reads is not None:
                self._defer(plan, defer(func, args, kwargs, reads), flat_tensors(made), tensors)
            else:
                for index in plan.written:
                    tensors[index]._standin_storage.value = None
        return result

    def _output(self, output: Output, tensors: list[StandIn]) -> StandIn:
        layout, source, itself = output
        if source < 0:
            return stand_in(layout, self.allocate(layout.nbytes))
        tensor = tensors[source]
        if not itself:
            if self.autograd and torch.is_inference_mode_enabled() and not tensor.is_inference():
                with torch.inference_mode(False):  # a view must be as normal a tensor as its base
                    return stand_in(layout, tensor._standin_storage)
            return stand_in(layout, tensor._standin_storage)
        if layout is not tensor._standin_layout:
            grown = layout.nbytes > tensor._standin_layout.nbytes
            become(tensor, layout, self.allocate(layout.nbytes) if grown else tensor._standin_storage)
        return tensor

    def _defer(self, plan: Plan, step: Step, made: list[Any], tensors: list[StandIn]) -> None:
        step.fresh, step.written, step.random = plan.fresh, plan.written, plan.random
        step.varies = step.varies or plan.random
        if plan.random:
            self.protect_generators(step.args, step.kwargs or {})
        targets = [made[position] for position, _ in plan.fresh] + [tensors[index] for index in plan.written]
        for index, tensor in enumerate(targets):
            tensor._standin_storage.value = step, index
