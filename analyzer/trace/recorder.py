"""The dispatch mode that writes down operators. Subclasses say how one is run: on stand-ins, or for real."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from analyzer.graph import Event, Node
from analyzer.trace.describe import Operator, operator_of
from analyzer.trace.modes import dispatch_mode, unrecorded
from analyzer.trace.plans import ATTENTION, attention_is_fused
from analyzer.trace.scopes import Scopes
from analyzer.trace.scratch import COMPOSITE, has_kernel
from analyzer.trace.signals import NeedsAutograd, NeedsValues, Restart, enclosing_function, stack
from analyzer.trace.values import flat_tensors, swap
from handles import Cost, Op
from handles.names import category_within
from handles.registry import Handle, HandleSet

Route = Callable[[Any, tuple, dict[str, Any]], Any]
_PYTHON_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?: registered at .*?(?:\.py|<[^>]*>|/dev/null):\d+ ::", re.MULTILINE)
# Autograd does these in place, unless a dispatch mode is watching.
_WOULD_BE_IN_PLACE = frozenset(f"aten::{name}" for name in ("add", "index_add", "index_put", "scatter", "scatter_add"))
_ALLOCATION = re.compile(r"aten::(new_)?(empty|zeros)(_like|_strided)?")


class Recorder:
    def __init__(self, handles: HandleSet, *, autograd: bool = False) -> None:
        self.handles = handles
        self.autograd = autograd
        self.scopes = Scopes()
        self.nodes: list[Node] = []
        self.events: list[Event] = []
        self.reusable: list[int] = []  # events for results that a real run would write over an operand
        self.formulas: dict[Op, Handle] = {}
        self.phase = "forward"
        self.category: str | None = None
        self.signal: Restart | None = None
        self.unfused: int | None = None  # a module whose attention has no fused kernel
        self.escaped: list[tuple[int, str | None]] = []  # (call, autograd.Function) where memory left torch's hands
        self._restore: dict[Any, Callable[[], Any]] = {}  # puts back what was changed outside the sandbox
        self.irregular = 0  # counts what a remembered call would not do again: reading a value, unfused attention
        self.opaque: set[str] = set()  # custom operators whose bodies are not all torch operators
        # Where an operator does not simply belong to the current call, this gives (call, phase, category) for it.
        self.locate: Callable[[tuple], tuple[int, str, str | None]] | None = None
        self.claim: Callable[[int, str | None], None] | None = None  # is told of each operator's call and category
        self.functions: Any = None  # the function mode, to be entered again around a body written in Python
        self._routes: dict[int, Route] = {}

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run one operator whole, and record it."""
        raise NotImplementedError

    def adopt(self, tensor: Tensor) -> Tensor:
        """The tensor to use in place of one that the model reached from outside the sandbox."""
        raise NotImplementedError

    def release(self, inputs: list[Tensor]) -> None:
        """Let go of these inputs, and record their end: a model may replace what a cache holds."""
        raise NotImplementedError

    def settled_events(self) -> list[Event]:
        """The events so far, with the operand of a result that would be in place freed before it and not after."""
        events = self.events[:]
        for index in self.reusable:
            for later in range(index + 1, len(events)):
                if events[later][0] == -events[index][0]:
                    events[index], events[later] = events[later], events[index]
                    break
                if events[later][0] > 0:
                    break
        return events

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        route = self._routes.get(id(func))
        if route is None:
            route = self._routes[id(func)] = self._route(operator_of(func))
        if self.locate is None:
            return route(func, args, kwargs or {})
        scopes = self.scopes
        before = scopes.current, self.phase, self.category
        scopes.current, self.phase, self.category = self.locate(args)
        if self.claim is not None:
            self.claim(scopes.current, self.category)
        locate, self.locate = self.locate, None  # the pieces of an opened operator stay where it is
        try:
            first = len(self.events)
            result = route(func, args, kwargs or {})
            if self.phase == "backward" and len(self.events) > first and operator_of(func).name in _WOULD_BE_IN_PLACE:
                self.reusable.append(first)
            return result
        finally:
            self.locate = locate
            scopes.current, self.phase, self.category = before

    def close(self) -> None:
        """Undo changes outside the sandbox, and break the cycles, which would keep the user's tensors for a while."""
        self.functions = self.locate = self.claim = None
        while self._restore:
            self._restore.popitem()[1]()
        self._routes.clear()
        self.scopes.listeners.clear()

    def forget(self) -> None:
        """Let go of the run's tensors."""

    def escape(self) -> None:
        self.escaped.append((self.scopes.current, enclosing_function(stack())))

    def protect_generators(self, args: tuple, kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if type(value) is torch.Generator:
                with unrecorded():
                    self._restore.setdefault(value._cdata, functools.partial(value.set_state, value.get_state()))

    def unseen(self, result: Tensor) -> Tensor:
        """Take in a tensor that was computed out of the recorder's sight."""
        return result

    def record(self, op: Op) -> None:
        self.nodes.append(Node(op, self.scopes.current, self.phase, self.category))

    def stop(self, signal: Restart) -> Restart:
        """Keep ``signal`` and give it back to be raised."""
        if self.signal is None:
            self.signal = signal
            if isinstance(signal, NeedsValues):
                signal.module = self.scopes.module
        return signal

    def _route(self, operator: Operator) -> Route:
        name = operator.name
        if name == ATTENTION:
            return self._attention
        if name == "aten::_make_dual" and not self.autograd:
            return self._need_autograd
        if self.handles.knows(Op(name, tags=operator.tags)):
            return self.run
        builtin = name.startswith("aten::")
        if not builtin and operator.func.overloadpacket in _torch_formulas():
            return self._with_formula
        if builtin:
            return self._open_composite if has_kernel(operator.func, COMPOSITE) else self.run
        return self._open_custom

    def _need_autograd(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise self.stop(NeedsAutograd())

    def _attention(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        args, kwargs = swap((args, kwargs), Tensor, self.adopt)
        fused = attention_is_fused(args, kwargs)
        self.irregular += not fused
        if not fused and self.unfused is None:
            self.unfused = self.scopes.module
        return self.attend(func, args, kwargs, fused)

    def attend(self, func: Any, args: tuple, kwargs: dict[str, Any], fused: bool) -> Any:
        return self.run(func, args, kwargs)

    def _open_composite(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        outer = self.category
        self.category = outer or category_within(operator_of(func).name)
        try:
            with dispatch_mode(self), torch._C.DisableTorchFunction():
                return func._op_dk(COMPOSITE, *args, **kwargs)
        finally:
            self.category = outer

    def _with_formula(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A library told torch's own counter what this operator costs, in FLOPs at two per MAC."""
        start = len(self.nodes)
        try:
            result = self.run(func, args, kwargs)
        except (Exception, NeedsValues) as error:  # it has no meta kernel, but its body may run on stand-ins
            if not self.gives_up(error):
                raise
            result = self._open_custom(func, args, kwargs)
        flops = int(_torch_formulas()[func.overloadpacket](*args, **kwargs, out_val=result))
        op = operator_of(func).describe(args, kwargs, result)
        self.formulas[op] = lambda _: Cost(macs=flops // 2, flops=flops)
        del self.nodes[start:]
        self.record(op)
        return result

    def _open_custom(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Count the body of a custom operator if it is Python that only calls torch operators; else it is unknown.

        Compiled bodies are not opened: their own loops would be missed, and they would read a stand-in's null pointer.
        """
        operator = operator_of(func)
        key = None if operator.name in self.opaque else _python_kernel(func, flat_tensors(args))
        if key is None:
            return self.run(func, args, kwargs)
        start, escapes = len(self.nodes), len(self.escaped)
        try:
            with dispatch_mode(self), self.functions, torch.no_grad():
                result = func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        except (Exception, NeedsValues) as error:
            if (isinstance(error, NeedsValues) and not error.raw) or not self.gives_up(error):
                raise
            self.opaque.add(operator.name)
            del self.nodes[start:], self.escaped[escapes:]
            return self.run(func, args, kwargs)
        if len(self.escaped) > escapes or only_allocates(self.nodes[start:]):
            del self.nodes[start:], self.escaped[escapes:]
            self.record(operator.describe(args, kwargs, result))
        return result

    def gives_up(self, error: BaseException) -> bool:
        """Whether ``error`` may be the stand-ins' fault, and so is forgotten for another way to be tried."""
        return False


def only_allocates(body: list[Node]) -> bool:
    """Whether these operators make room for a result and never fill it, so that compiled code must have."""
    working = [node.op.name for node in body if "view" not in node.op.tags]
    return bool(working) and all(map(_ALLOCATION.fullmatch, working))


def _torch_formulas() -> dict:
    return getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})


def _python_kernel(func: Any, tensors: list[Tensor]) -> Any:
    """The backend for which the body of ``func`` is a Python function."""
    dump = torch._C._dispatch_dump(func.name())
    written = _PYTHON_KERNEL.findall(dump)
    device = next((tensor.device.type.upper() for tensor in tensors if not tensor.is_cpu), "CPU")
    for key in (device, "CompositeExplicitAutograd", "CompositeImplicitAutograd", "CUDA"):
        if key in written:
            return getattr(torch._C.DispatchKey, "CUDA" if key == "CUDA" else device)
        if re.search(rf"^{key}\b", dump, re.MULTILINE):
            return None
    return None
