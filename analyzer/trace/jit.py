"""The jit tracer: a TorchScript trace with real arithmetic. Nothing outside this file and jit_graph.py needs one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.nn.parameter import is_lazy

from analyzer.errors import AnalysisError
from analyzer.graph import Graph, Lifetimes
from analyzer.trace.describe import spec_of
from analyzer.trace.functions import ESCAPES, GRADIENTS, Guard, is_in_place
from analyzer.trace.jit_graph import CALL_SCOPE, CELLS, GraphReader, comes_from_sizes
from analyzer.trace.job import Job
from analyzer.trace.modes import no_dispatch_modes
from analyzer.trace.process import RandomState, collected_warnings
from analyzer.trace.sandbox import RealTensors, Sandbox, is_dense, is_wrapper
from analyzer.trace.scopes import Scopes, describe
from analyzer.trace.scripted import is_scripted
from analyzer.trace.signals import JitCannotTrace, WritesWeights, enclosing_function, stack
from analyzer.trace.standin import SET_DATA
from handles import Op, TensorSpec

_INSTEAD = 'use tracer="dispatch"'
_SIZE_READS = frozenset({Tensor.size, Tensor.numel, torch.numel, torch._C.TensorBase.shape.__get__})


class _Finished(BaseException):
    """Leaves the tracer before it deletes unused operators or looks at the outputs."""


class _NeedsTracedSizes(Exception):
    """The forward pass failed with ints for sizes; its branches for the tracer may count on tensors."""


def trace_jit(job: Job) -> Graph:
    if not hasattr(torch._C, "_create_graph_by_tracing"):
        raise JitCannotTrace(f"this torch has no TorchScript tracer; {_INSTEAD}")
    if job.backward:
        raise JitCannotTrace(f"the jit tracer does not follow the backward pass; {_INSTEAD}")
    for name, module in zip(job.tree.names, job.tree.objects):
        if is_scripted(module):
            raise JitCannotTrace(f"the jit tracer cannot name scopes inside TorchScript module {name!r}; {_INSTEAD}")
    # A traced size is a tensor, which rounds, hashes and passes type checks unlike an int, and so can change the work.
    # But it is also one of a PythonOp's inputs, which a handle written for TorchScript finds by position.
    private, int_sizes = False, not any(name.startswith("prim::PythonOp") for name in job.handles.given)
    while True:
        try:
            return _Trace(job, private=private, int_sizes=int_sizes).graph()
        except WritesWeights:
            if private:
                raise
            private = True
        except _NeedsTracedSizes:
            int_sizes = False


@contextmanager
def _paused() -> Iterator[None]:
    """While tracing, even reading a shape adds nodes."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


class _TracedTensors(RealTensors):
    def take_in(self, parameter: Tensor) -> Tensor:
        with _paused():  # it is no input of the trace, and a constant may not require a gradient
            return super().take_in(parameter).requires_grad_(False)


class _Trace(Guard):
    """The function mode and the scope listener of one trace."""

    def __init__(self, job: Job, *, private: bool, int_sizes: bool) -> None:
        super().__init__(_TracedTensors(job.tree, private=private))
        self._job = job
        self._int_sizes = int_sizes
        self._gave_ints = False
        self._scopes = Scopes()
        self._scopes.listeners.append(self)
        self._scopes.describe = self._describe
        self._state: Any = None
        self._refusal: str | None = None
        self._foreign: set[str] = set()
        self._arguments: dict[int, tuple[tuple, dict[str, Any]]] = {}
        self._replaced: dict[int, Op] = {}
        self._notes: list[str] = []

    def graph(self) -> Graph:
        job, scopes = self._job, self._scopes
        with (
            torch.inference_mode(False),
            no_dispatch_modes(),
            RandomState(),
            Sandbox(job.tree, job.args, job.kwargs, self._take, self._take) as sandbox,
        ):
            inputs = tuple(map(spec_of, sandbox.inputs))
            job.attach(sandbox, scopes)
            error, caught = self._run(sandbox)
            modules = job.modules(sandbox)
        if self.wrote:
            raise WritesWeights
        scopes.check_threads(modules)
        if self._refusal:
            raise JitCannotTrace(f"the jit tracer cannot follow {self._refusal}; {_INSTEAD}")
        if error is not None:
            if self._gave_ints:
                raise _NeedsTracedSizes
            where = scopes.explain(error, modules, inputs)
            raise JitCannotTrace(
                f"forward failed in {where} (if it runs outside the jit tracer, {_INSTEAD})"
            ) from error
        graph = Graph("jit", modules, scopes.calls, [], inputs, scopes.outputs, self._notes, Lifetimes())
        graph.formulas = {op: job.module_handle(scopes.calls[call].module) for call, op in self._replaced.items()}  # type: ignore[misc]
        graph.tracer_warnings = caught
        GraphReader(graph, job.handles, self._foreign, self._replaced).read(self._state.graph())
        return graph

    def _take(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta or not is_dense(tensor) or is_wrapper(tensor):
            kind = "meta" if tensor.is_meta else "sparse, nested, quantized or wrapped"
            raise JitCannotTrace(f"the jit tracer cannot take {kind} tensors; {_INSTEAD}")
        return self.tensors(tensor)

    def _run(self, sandbox: Sandbox) -> tuple[Exception | None, list[tuple[type[Warning], str]]]:
        failure: list[Exception] = []

        def traced(*_: Tensor) -> None:
            self._state = torch._C._get_tracing_state()
            try:
                with self:
                    sandbox.entry(self._job.method)(*sandbox.args, **sandbox.kwargs)
                if torch._C._get_tracing_state() is None:
                    self._refusal = self._refusal or "a model that catches an operator's error"
            except Exception as error:
                failure.append(error)
            raise _Finished

        tensors = tuple(tensor for tensor in sandbox.copier.tensors if not is_lazy(tensor))
        with torch.no_grad(), collected_warnings() as caught:
            try:
                torch._C._create_graph_by_tracing(traced, tensors, lambda _: "", False, False)
            except (_Finished, WritesWeights):
                pass
            except Exception as error:
                failure.append(error)
        return next(iter(failure), None), list(dict.fromkeys(caught))

    def _describe(self, value: Any) -> tuple[TensorSpec, ...]:
        with _paused():
            return describe(value)

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        self._state.push_scope(f"{CALL_SCOPE}{call}")
        if self._job.module_handles and self._job.module_handle(self._scopes.calls[call].module):
            self._arguments[call] = args, kwargs

    def left(self, call: int, output: Any) -> None:
        self._state.pop_scope()
        if call in self._arguments:
            with _paused():
                module = self._scopes.calls[call].module
                self._replaced[call] = self._job.module_op(module, *self._arguments.pop(call), output)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self._int_sizes and func in _SIZE_READS:
            self._gave_ints = True
            with _paused():
                return super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if func == SET_DATA and not is_lazy(args[0]) and len(set(self._describe(args))) > 1:
            self._refuse("an assignment to .data that changes a shape or dtype")  # the graph would keep the old one
        if func in GRADIENTS or name == "_make_dual":
            self._refuse("a forward pass that takes gradients")
        if isinstance(func, HigherOrderOperator):
            self._refuse(f"the higher-order operator {func.name()}")
        if torch._C._functorch.peek_interpreter_stack() is not None:
            self._refuse("vmap or another function transform")
        if func in ESCAPES:
            self._escape()
        if is_in_place(func) and args and self._is_size(args[0]):
            args = (args[0].clone(), *args[1:])  # `n += 1` makes a new int, and must not change other names for it
        if name not in CELLS:
            result = super().__torch_function__(func, types, args, kwargs)
        else:  # the tracer records a cell's pieces, with nothing to say that they are one
            self._state.push_scope(name)
            try:
                result = super().__torch_function__(func, types, args, kwargs)
            finally:
                self._state.pop_scope()
        if isinstance(result, Tensor) and not is_dense(result):
            self._refuse("sparse, nested or quantized tensors")
        return result

    def _refuse(self, what: str) -> None:
        self._refusal = self._refusal or what
        raise AnalysisError(what)

    def _escape(self) -> None:
        function = enclosing_function(stack())
        if function is not None:
            self._foreign.add(function)
        elif not self._notes:
            self._notes.append(
                "A tensor's memory goes to code outside torch, such as NumPy or a kernel of its own; work done there "
                "is not counted."
            )

    def _is_size(self, tensor: Any) -> bool:
        if type(tensor) is not Tensor or tensor.dim() or torch._C._get_tracing_state() is None:
            return False
        return comes_from_sizes(torch._C._get_value_trace(tensor))
