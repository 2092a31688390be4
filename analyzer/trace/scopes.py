"""Which module is running. Scopes are set on a sandbox's modules only, so other threads and models see nothing."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Callable, Sequence
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

from torch import nn
from torch.nn.modules import module as torch_module

from analyzer.errors import AnalysisError
from analyzer.graph import Call, Module
from analyzer.trace.describe import show_specs, spec_of, tensors_in
from analyzer.trace.scripted import is_scripted
from analyzer.trace.standin import StandIn
from handles import TensorSpec

_SUMMARY_WIDTH = 400


class Listener(Protocol):
    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None: ...

    def left(self, call: int, output: Any) -> None:
        """``output`` is None too if the module raised."""


class Scopes:
    """The calls made so far, and the current one."""

    def __init__(self) -> None:
        self.calls = [Call(0, -1)]
        self.current = 0
        self.outputs: dict[int, tuple[TensorSpec, ...]] = {}  # module -> what its first call returned
        self.listeners: list[Listener] = []
        self.describe: Callable[[Any], tuple[TensorSpec, ...]] = describe
        self.stray: int | None = None  # a module that ran in another thread
        self._thread = get_ident()
        self._failure: tuple[int, int, tuple[TensorSpec, ...]] | None = None  # id of the error, module, inputs

    @property
    def module(self) -> int:
        return self.calls[self.current].module

    def attach(self, modules: Sequence[nn.Module], numbers: Sequence[int] | None = None) -> None:
        for index, module in zip(numbers or range(len(modules)), modules):
            scope = _Scope(self, index, module)
            state = module.__dict__
            state["_compiled_call_impl"] = scope.call  # what Module.__call__ runs in place of hooks and forward
            if not is_scripted(module):
                state["forward"] = scope

    def enter(self, module: int) -> int:
        self.calls.append(tuple.__new__(Call, (module, self.current)))
        self.current = len(self.calls) - 1
        return self.current

    def blame(self, error: BaseException, module: int, inputs: Any) -> None:
        if self._failure is None or self._failure[0] != id(error):
            self._failure = (id(error), module, self.describe(inputs))

    def culprit(self, error: BaseException) -> int:
        return self._failure[1] if self._failure and self._failure[0] == id(error) else 0

    def explain(self, error: BaseException, modules: Sequence[Module], inputs: Sequence[TensorSpec]) -> str:
        """Where ``error`` came from, and what it says."""
        if self._failure and self._failure[0] == id(error):
            inputs = self._failure[2]
        given = f"inputs {show_specs(inputs)}" if inputs else "no input tensors"
        return f"{place(modules[self.culprit(error)])} on {given}: {summary(error)}"

    def check_threads(self, modules: Sequence[Module]) -> None:
        if self.stray is not None:
            raise AnalysisError(
                f"the forward pass runs {place(modules[self.stray])} in another thread, where its work cannot be "
                "followed; call it in the same thread, or analyse it by itself"
            )


def describe(value: Any) -> tuple[TensorSpec, ...]:
    if type(value) is StandIn:
        return (value._standin_layout.spec,)
    return tuple(map(spec_of, tensors_in(value)))


def summary(error: BaseException) -> str:
    """An error on one line. Some of torch's go on to print a whole graph or tensor; the cause keeps all that."""
    return f"{type(error).__name__}: {textwrap.shorten(str(error), _SUMMARY_WIDTH, placeholder=' ...')}"


def place(module: Module) -> str:
    return f"module {module.name!r} ({module.kind})" if module.name else f"the root module ({module.kind})"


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
        return self.call(*args, _bare=True, **kwargs)

    def call(self, /, *args: Any, _bare: bool = False, **kwargs: Any) -> Any:
        scopes, module, index = self.scopes, self.module, self.index
        state = module.__dict__
        # Going straight to forward where there are no hooks keeps a deep model's stack as shallow as in a plain run.
        if _bare or not (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or state.get("forward") is not self
            or torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
        ):
            run = self.own or type(module).forward.__get__(module)
        else:
            run = module._call_impl
        if get_ident() != scopes._thread:
            scopes.stray = index
            return run(*args, **kwargs)
        caller, output = scopes.current, None
        call = scopes.current = len(scopes.calls)
        scopes.calls.append(tuple.__new__(Call, (index, caller)))
        for listener in scopes.listeners:
            listener.entered(call, args, kwargs)
        try:
            output = run(*args, **kwargs)
        except BaseException as error:
            scopes.blame(error, index, (args, kwargs))
            raise
        finally:
            scopes.current = caller
            for listener in scopes.listeners:
                listener.left(call, output)
        if index not in scopes.outputs:
            scopes.outputs[index] = scopes.describe(output)
        return output


def is_scope_frame(frame: FrameType) -> bool:
    return frame.f_code is _Scope.call.__code__
