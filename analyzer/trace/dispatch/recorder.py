"""The dispatch mode that writes down operators. Its executor runs them: on stand-ins, or for real."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from analyzer.graph import Kernel
from analyzer.notes import NoteKind
from analyzer.trace.devices import device_named
from analyzer.trace.dispatch.collectives import Collectives
from analyzer.trace.dispatch.custom import CustomOperators
from analyzer.trace.dispatch.masks.watch import MaskWatch
from analyzer.trace.dispatch.weight_uses import WeightUses, storage_of
from analyzer.trace.kernels import Work, all_storages
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.outcomes import NeedsAutograd
from analyzer.trace.placements import own_kernel
from analyzer.trace.recording import Recording
from analyzer.trace.scopes.backward import NodeOwners
from analyzer.trace.scopes.calls import Position
from analyzer.trace.scopes.scripted import ScriptedOwners
from analyzer.trace.standins.shape_rules import ATTENTION
from analyzer.trace.standins.tensor import simulating
from analyzer.trace.torch_internals.dispatcher import COMPOSITE, call_kernel
from analyzer.trace.torch_internals.gpu_state import is_view
from analyzer.trace.torch_internals.modes import below_autograd, dispatch_mode, no_function_modes
from analyzer.trace.torch_internals.objects import generator_id
from analyzer.trace.torch_internals.process_groups import NAMESPACES
from handles import Op
from handles.names import category_within
from handles.registry import HandleSet

Route = Callable[[Operator, tuple, dict[str, Any]], Any]
Observer = Callable[[Operator, tuple, dict[str, Any], Any], Any]  # of a call that was recorded, and its result
# Autograd does these in place, unless a dispatch mode is watching.
_WOULD_BE_IN_PLACE = frozenset(f"aten::{name}" for name in ("add", "index_add", "index_put", "scatter", "scatter_add"))
_WRITES_A_PART = frozenset(f"aten::{name}" for name in ("copy_", "index_put_", "index_copy_", "scatter_"))


class Executor(Protocol):
    is_real: bool
    is_on_gpu: bool  # a pretended one
    tensors: Any  # the sandbox's

    def run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Work]:
        """Run one operator whole, and track the storages that it makes."""

    def kernels_on_gpu(
        self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any, start: int
    ) -> tuple[Kernel, ...] | None:
        """CUDA's own kernels, if it has any, for work that ran as the CPU's pieces from ``start`` in the log on."""

    def adopt(self, tensor: Tensor) -> Tensor:
        """The tensor to use in place of one that the model reached from outside the sandbox."""

    def integers(self, tensor: Tensor) -> list[int] | None:
        """The values of a tensor of one dimension, if they can be had without starting again."""

    def take_in(self, result: Tensor) -> Tensor:
        """The tensor to use for one that was computed out of the recorder's sight."""


class Recorder:
    """``watch`` makes the function mode. ``owners`` and ``scripted`` place operators outside the current call."""

    def __init__(
        self,
        recording: Recording,
        executor: Executor,
        handles: HandleSet,
        watch: Callable[[Recorder], AbstractContextManager],
        owners: NodeOwners | None = None,
        scripted: ScriptedOwners | None = None,
    ) -> None:
        self.recording, self.executor, self._handles = recording, executor, handles
        self._owners, self._scripted = owners, scripted
        self._locates = bool(owners or scripted)
        self._is_simple = not self._locates
        self._weights = WeightUses(recording, self._twin_of)
        self.masks = MaskWatch(recording, self._weights, self._twin_of)
        self._observers: dict[Operator, Observer | None] = {}
        self._watch = watch(self)
        self._routes: dict[int, tuple[Route | None, Operator, Observer | None]] = {}
        # The generators that were passed to operators, each with a copy of how it was.
        self._generators: dict[int, tuple[torch.Generator, torch.Generator]] = {}
        self._collectives = Collectives(recording, executor)
        self._custom = CustomOperators(
            recording, self._run, self._own_kernel, self.modes, recovers=not executor.is_real
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record all that runs in this block."""
        autograd = self.recording.autograd
        with ExitStack() as stack:
            stack.callback(self._close)
            if not self.executor.is_real:
                stack.enter_context(
                    simulating(self.executor, self, skips_views=not autograd and self._handles.is_plain)
                )
            stack.enter_context(torch.set_grad_enabled(autograd))
            # With autograd, one thread, so that scopes and node numbers mean the same on every device.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False) if autograd else below_autograd())
            stack.enter_context(self.modes())
            yield

    def _close(self) -> None:
        for generator, saved in self._generators.values():
            generator.set_state(saved.get_state())

    @contextmanager
    def modes(self) -> Iterator[None]:
        """Torch takes a mode off while it answers. These put both back, to record a body that is written in Python."""
        with self._watch, dispatch_mode(self):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        found = self._routes.get(id(func))
        if found is None:
            found = self._routes[id(func)] = self._route_for(operator_of(func))
        route, operator, observer = found
        try:
            if route is None:  # the commonest case, kept short
                result, work = self.executor.run(operator, args, kwargs or {})
                self.recording.add(*work)
                self._weights.see(operator, (*args, *kwargs.values()) if kwargs else args, result)
                if observer:
                    observer(operator, args, kwargs or {}, result)
                return result
            if self._locates:
                return self._run_in_its_place(route, operator, args, kwargs or {})
            return route(operator, args, kwargs or {})
        except Exception as error:
            self.recording.scopes.note_operator_error(error)
            raise

    def _run_in_its_place(self, route: Route, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        scopes, storages = self.recording.scopes, self.recording.storages
        before, start = scopes.position, len(storages.log)
        scopes.move_to(self._locate(args))
        self._locates = False  # the pieces of an opened operator stay where it is
        try:
            result = route(operator, args, kwargs)
            if scopes.phase == "backward" and len(storages.log) > start and operator.name in _WOULD_BE_IN_PLACE:
                # Autograd adds no gradient to one that is a view, such as a linear layer's for a weight that is tied.
                is_kept = self.executor.is_on_gpu and operator.name == "aten::add" and is_view(args[0])
                for operand in () if is_kept else all_storages(args[0])[:1]:
                    storages.mark_in_place(start, operand)
            return result
        finally:
            self._locates = True
            scopes.move_to(before)

    def _locate(self, args: tuple) -> Position:
        position = self._owners.locate() if self._owners else self.recording.scopes.position
        if self._scripted:
            position = self._scripted.refine(position, args)
        if self._owners:
            self._owners.claim(position[0], position[2])
        return position

    def stands_for(self, gathered: Tensor, shard: Tensor) -> None:
        self._weights.stands_for(gathered, shard)

    @contextmanager
    def on_behalf_of(self, module: int | None) -> Iterator[None]:
        """For work that only moves a module's weights or gradients. It goes to that module's latest call, if any."""
        scopes, uses = self.recording.scopes, self.recording.weight_uses
        before, locates, used = scopes.position, self._locates, len(uses)
        call, phase, _ = self._locate(()) if locates else before
        own = (index for index in reversed(range(len(scopes.calls))) if scopes.calls[index].module == module)
        scopes.move_to((next(own, call), "forward" if phase == "forward" else "backward", None))
        self._locates = False
        try:
            yield
        finally:
            self._locates = locates
            scopes.move_to(before)
            del uses[used:]

    def record_whole(self, start: int, op: Op, inputs: Any, result: Any) -> None:
        """Record one kernel that never reaches the dispatcher, in place of what was recorded since node ``start``."""
        recording, before = self.recording, self.recording.scopes.position
        recording.scopes.move_to(self._locate(()) if self._locates else before)
        recording.replace_since(start, op, kernels=self._own_kernel(op, inputs, result))
        self._weights.note_read(inputs)
        recording.scopes.move_to(before)

    def _own_kernel(self, op: Op, inputs: Any, result: Any) -> tuple[Kernel, ...]:
        if not self.recording.detail:
            return ()
        return own_kernel(op, inputs, result, self.recording.storages)

    def _route_for(self, operator: Operator) -> tuple[Route | None, Operator, Observer | None]:
        route = self._choose_route(operator)
        observer = self._note_write if operator.name in _WRITES_A_PART else self.masks.observer_for(operator)
        self._observers[operator] = observer
        return None if self._is_simple and route == self._run else route, operator, observer

    def _choose_route(self, operator: Operator) -> Route:
        if operator.name.startswith(NAMESPACES):
            return self._collectives.run
        if operator.name == ATTENTION or (operator.name == "aten::_safe_softmax" and self.recording.autograd):
            return self._run_attention
        if operator.name.startswith("torch_attn::_varlen_attn"):
            return self._run_packed_attention
        if operator.name == "aten::_make_dual" and not self.recording.autograd:
            return self._ask_for_autograd
        if self._handles.knows(operator.without_arguments):
            return self._run_random if operator.is_random else self._run
        if not operator.is_builtin:
            return self._custom.run
        return self._open_composite if operator.has_kernel(COMPOSITE) else self._run

    def _run(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        result, work = self.executor.run(operator, args, kwargs)
        self.recording.add(*work)
        self._weights.see(operator, (*args, *kwargs.values()) if kwargs else args, result)
        if observer := self._observers[operator]:
            observer(operator, args, kwargs, result)
        return result

    def _twin_of(self, tensor: Tensor) -> Tensor:
        """The stand-in that an operator was given in place of a tensor of the user's."""
        executor = self.executor
        return executor.adopt(tensor) if not executor.is_real and executor.tensors.has_twin(tensor) else tensor

    def _note_write(self, operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """A static cache shows itself so, and so does a mask that is assigned to the scores."""
        if (storage := storage_of(self._twin_of(args[0]))) not in self.recording.storages:
            self.recording.overwritten.add(id(storage))
        if observer := self.masks.observer_for(operator):
            observer(operator, args, kwargs, result)

    def _run_random(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._generators.setdefault(generator_id(value), (value, value.clone_state()))
        return self._run(operator, args, kwargs)

    def _run_attention(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """With autograd only the pieces of attention are seen, and that softmax is a piece of the unfused kernel."""
        device_type = "cuda" if args[0].is_cuda else args[0].device.type
        if operator.name != ATTENTION or not device_named(device_type).fuses_attention(args, kwargs):
            self.recording.note(NoteKind.UNFUSED_ATTENTION, device_type)
        return self._run(operator, args, kwargs)

    def _run_packed_attention(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Its cost depends on the lengths of its sequences, which are values. They are added to the Op."""
        recording, named, result = self.recording, operator.bind(args, kwargs), self._run(operator, args, kwargs)
        op = recording.nodes[-1].op
        given = (named.get(name) for name in ("cu_seq_q", "cu_seq_k", "seqused_k"))
        query_ends, key_ends, used = (tensor if tensor is None else self.executor.integers(tensor) for tensor in given)
        key_ends = query_ends if named.get("cu_seq_k") is None else key_ends
        if query_ends and (used or (key_ends and named.get("seqused_k") is None)):
            queries, keys = ([end - start for start, end in pairwise(ends or ())] for ends in (query_ends, key_ends))
            lengths = tuple(zip(queries, used or keys))
            op = replace(op, args={**op.args, "lengths": lengths})
            recording.replace_since(len(recording.nodes) - 1, op, kernels=self._own_kernel(op, (args, kwargs), result))
        else:
            recording.note(NoteKind.LONGEST_LENGTHS)
        return result

    def _ask_for_autograd(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise self.recording.stop(NeedsAutograd())

    def _open_composite(self, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A composite operator without a handle is counted by its pieces."""
        first, start = len(self.recording.nodes), len(self.recording.storages.log)
        with (
            self.recording.scopes.within(category_within(operator.name)),
            operator.autocast_inside(),
            dispatch_mode(self),
            no_function_modes(),
        ):
            result = call_kernel(operator.func, COMPOSITE, args, kwargs)
        if kernels := self.executor.kernels_on_gpu(operator, args, kwargs, result, start):
            self.recording.relist(first, kernels)
        return result
