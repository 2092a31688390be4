"""Which module is running. Scopes are set on a sandbox's modules only, so other threads and models see nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

from torch import nn

from analyzer.errors import AnalysisError
from analyzer.graph import Call, Module
from analyzer.trace import interrupts
from analyzer.trace.outcomes import Failed, summary
from analyzer.trace.tensors import specs_of
from analyzer.trace.torch_internals.objects import CALL_OVERRIDE, call_with_hooks, has_hooks
from analyzer.trace.torch_internals.torchscript import is_scripted
from handles import TensorSpec

Position = tuple[int, str, str | None]  # call, phase, category


class Listener(Protocol):
    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None: ...

    def left(self, call: int, output: Any) -> None:
        """The call is still the current one. ``output`` is None too if the module raised."""


class Scopes:
    """The calls made so far, and the position that an operator is charged to now."""

    def __init__(self, describe: Callable[[Any], tuple[TensorSpec, ...]] = specs_of, *, outputs: bool = True) -> None:
        self.calls = [Call(0, -1)]
        self.current = 0
        self.phase = "forward"
        self.category: str | None = None  # set while the pieces of a larger operator run
        self.outputs: dict[int, tuple[TensorSpec, ...]] = {}  # module -> what its first call returned
        self._listeners: list[Listener] = []
        self.thread = get_ident()
        self._describe, self._keeps_outputs = describe, outputs
        self._in_other_thread: int | None = None  # a module
        self._blamed: tuple[int, int, tuple[TensorSpec, ...]] | None = None  # id of an error, module, its inputs
        self._operator_error = ""

    @property
    def module(self) -> int:
        return self.calls[self.current].module

    @property
    def position(self) -> Position:
        return self.current, self.phase, self.category

    def move_to(self, position: Position) -> None:
        self.current, self.phase, self.category = position

    @contextmanager
    def within(self, category: str | None) -> Iterator[None]:
        """The operators in this block are pieces of one of ``category``, unless they already are of another."""
        outer, self.category = self.category, self.category or category
        try:
            yield
        finally:
            self.category = outer

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def attach(self, modules: Sequence[nn.Module], numbers: Sequence[int] | None = None) -> None:
        for index, module in zip(numbers or range(len(modules)), modules):
            scope, attributes = _Scope(self, index, module), module.__dict__
            attributes[CALL_OVERRIDE] = scope.call
            if not is_scripted(module):
                attributes["forward"] = scope

    def enter(self, module: int, args: tuple, kwargs: dict[str, Any]) -> int:
        if interrupts.pending:
            interrupts.raise_pending()
        call = len(self.calls)
        self.calls.append(tuple.__new__(Call, (module, self.current)))
        self.current = call
        for listener in self._listeners:
            listener.entered(call, args, kwargs)
        return call

    def leave(self, call: int, output: Any) -> None:
        module, caller = self.calls[call]
        try:
            for listener in self._listeners:
                listener.left(call, output)
        finally:
            self.current = caller
        if self._keeps_outputs and module not in self.outputs and output is not None:
            self.outputs[module] = self._describe(output)

    def blame(self, error: BaseException, inputs: Any) -> None:
        """The innermost module that an error passes through is its culprit."""
        if self._blamed is None or self._blamed[0] != id(error):
            self._blamed = id(error), self.module, self._describe(inputs)

    def note_operator_error(self, error: Exception) -> None:
        """Only its text is kept: the error itself would keep tensors alive if the model goes on."""
        self._operator_error = summary(error)

    def failure(self, error: Exception, inputs: Sequence[TensorSpec], stage: str = "forward") -> Failed:
        """``inputs`` are the root's, which is the culprit if no other module is."""
        culprit = self._blamed[1:] if self._blamed and self._blamed[0] == id(error) else (0, inputs)
        return Failed(error, stage, *culprit, self._operator_error)

    def note_other_thread(self, module: int) -> None:
        self._in_other_thread = self._in_other_thread or module

    def check_threads(self, modules: Sequence[Module]) -> None:
        if self._in_other_thread is not None:
            raise AnalysisError(
                f"the forward pass runs {modules[self._in_other_thread].place} in another thread, where its work "
                "cannot be followed; call it in the same thread, or analyse it by itself"
            )


class _Scope:
    """Stands as a module's ``forward``, so that a direct call of that is seen too."""

    __slots__ = ("index", "module", "own", "scopes")

    def __init__(self, scopes: Scopes, index: int, module: nn.Module) -> None:
        self.scopes = scopes
        self.index = index
        self.module = module
        self.own = module.__dict__.get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict) -> _Scope:
        twin = _Scope(self.scopes, self.index, memo.get(id(self.module), self.module))
        twin.own = copy.deepcopy(self.own, memo)
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.scopes.module == self.index:
            return self.__wrapped__(*args, **kwargs)
        return self.call(*args, _without_hooks=True, **kwargs)

    def call(self, /, *args: Any, _without_hooks: bool = False, **kwargs: Any) -> Any:
        scopes, module = self.scopes, self.module
        # Going straight to forward where there are no hooks keeps a deep model's stack as shallow as in a plain run.
        if _without_hooks or (module.__dict__.get("forward") is self and not has_hooks(module.__dict__)):
            run = self.own or type(module).forward.__get__(module)
        else:
            run = call_with_hooks(module)
        if get_ident() != scopes.thread:
            scopes.note_other_thread(self.index)
            return run(*args, **kwargs)
        call, output = scopes.enter(self.index, args, kwargs), None
        try:
            output = run(*args, **kwargs)
        except Exception as error:
            scopes.blame(error, (args, kwargs))
            raise
        finally:
            scopes.leave(call, output)
        return output


def is_scope_frame(frame: FrameType) -> bool:
    return frame.f_code is _Scope.call.__code__
