"""Run the model under the TorchScript tracer, with a scope for each call."""

from __future__ import annotations

from collections import defaultdict, deque
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from analyzer.errors import AnalysisError, JitCannotTrace, ModelError
from analyzer.graph import Graph, Node
from analyzer.notes import Note, NoteKind
from analyzer.trace.dispatch.functions import GRADIENTS
from analyzer.trace.dispatch.masks.watch import with_share
from analyzer.trace.dispatch.tracer import take_lifetimes
from analyzer.trace.isolation.process import collected_warnings
from analyzer.trace.isolation.real_tensors import ESCAPES, Guard, RealTensors, is_in_place
from analyzer.trace.isolation.sandbox import Sandbox, isolated
from analyzer.trace.jit.reader import CALL_SCOPE, CELLS, GraphReader, comes_from_sizes
from analyzer.trace.job import Job
from analyzer.trace.outcomes import NeedsTracedSizes, Outcome, Settings, WritesWeights
from analyzer.trace.retry import run_until_whole
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.tensors import is_dense, is_wrapper, own_copy, specs_of
from analyzer.trace.torch_internals import torchscript
from analyzer.trace.torch_internals.clues import enclosing_function, stack
from analyzer.trace.torch_internals.dispatcher import HigherOrderOperator, active_transform
from analyzer.trace.torch_internals.objects import GET_SHAPE, SET_DATA
from analyzer.trace.torch_internals.torchscript import tracing_into, tracing_state
from handles import Op, TensorSpec
from handles.names import operator_key
from handles.pairs import MASKED

_INSTEAD = 'use tracer="dispatch"'
_SIZE_READS = frozenset({Tensor.size, Tensor.numel, torch.numel, GET_SHAPE})


class JitModelError(ModelError, JitCannotTrace):
    """The model's own code failed, and that may be the jit tracer's doing."""


class _Finished(BaseException):
    """Leaves the tracer before it deletes unused operators or looks at the outputs."""


def trace_jit(job: Job) -> Graph:
    if not torchscript.HAS_TRACER:
        raise JitCannotTrace(f"this torch has no TorchScript tracer; {_INSTEAD}")
    if job.backward:
        raise JitCannotTrace(f"the jit tracer does not follow the backward pass; {_INSTEAD}")
    for name, module in zip(job.tree.names, job.tree.objects):
        if torchscript.is_scripted(module):
            raise JitCannotTrace(f"the jit tracer cannot name scopes inside TorchScript module {name!r}; {_INSTEAD}")
    # A traced size is a tensor, which rounds, hashes and passes type checks unlike an int, and so can change the work.
    # But it is also one of a PythonOp's inputs, which a handle written for TorchScript finds by position.
    traced_sizes = any(name.startswith("prim::PythonOp") for name in job.handles.given)
    return run_until_whole(lambda now: _Trace(job, now).run(), Settings(real=True, traced_sizes=traced_sizes))


def add_memory(graph: Graph, other: Graph) -> None:
    """A TorchScript graph says nothing of storages, copies or kernels. They come from a dispatch pass, ``other``."""
    take_lifetimes(graph, other)
    twins: dict[tuple[int, str], deque[Node]] = defaultdict(deque)
    for node in graph.lifetimes.nodes:
        twins[node.call, operator_key(node.op.name)].append(node)
    for index, node in enumerate(graph.nodes):
        candidates = twins[node.call, operator_key(node.op.name)]
        # The jit tracer also records a contiguous() or to() that does nothing, and that no dispatch mode sees.
        if candidates and candidates[0].op.outputs == node.op.outputs:
            twin = candidates.popleft()
            is_masked = MASKED in twin.op.args and node.op not in graph.formulas
            op = with_share(node.op, twin.op.args[MASKED]) if is_masked else node.op
            graph.nodes[index] = node._replace(op=op, copied=twin.copied, kernels=twin.kernels)
    for note in other.notes:
        if note.kind not in (NoteKind.MEMORY_ESCAPES, NoteKind.RAN_FOR_REAL):  # the jit tracer saw that for itself
            graph.add_note(note)


class _TracedTensors(RealTensors):
    def twin(self, tensor: Tensor, is_input: bool = False) -> Tensor:
        if is_lazy(tensor):  # once it has a size, it is taken in like any parameter from outside
            return own_copy(tensor)
        if tensor.is_meta or not is_dense(tensor) or is_wrapper(tensor):
            kind = "meta" if tensor.is_meta else "sparse, nested, quantized or wrapped"
            raise JitCannotTrace(f"the jit tracer cannot take {kind} tensors; {_INSTEAD}")
        return super().twin(tensor)

    def twin_outsider(self, tensor: Tensor) -> Tensor:
        with tracing_into(None):  # it is no input of the trace, and a constant may not require a gradient
            return super().twin_outsider(tensor).requires_grad_(False)

    def back_up(self, tensor: Tensor, made_in_run: Any = ()) -> None:
        with tracing_into(None):
            super().back_up(tensor, made_in_run)


def _describe(value: Any) -> tuple[TensorSpec, ...]:
    with tracing_into(None):
        return specs_of(value)


class _Trace(Guard):
    """The function mode and the scope listener of one trace."""

    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(_TracedTensors(job.tree, private=settings.private_weights))
        self._job, self._int_sizes = job, not settings.traced_sizes
        self._gave_ints = False
        self._scopes = Scopes(_describe)
        self._state: Any = None
        self._refusal: str | None = None
        self._escapes: dict[str | None, int] = {}  # the autograd.Function, if any, in which memory left torch -> module
        self._arguments: dict[int, tuple[tuple, dict[str, Any]]] = {}
        self._replaced: dict[int, Op] = {}

    def run(self) -> Outcome:
        job, scopes = self._job, self._scopes
        with isolated(job, self.tensors) as sandbox, collected_warnings() as caught:
            job.attach(sandbox.modules, scopes)
            scopes.listen(self)
            error = self._trace(sandbox)
            modules = job.modules(sandbox.modules, scopes)
        if self.tensors.wrote_weights:
            return Outcome(None, modules, WritesWeights())
        scopes.check_threads(modules)
        if self._refusal:
            raise JitCannotTrace(f"the jit tracer cannot follow {self._refusal}; {_INSTEAD}")
        if error is not None:
            if self._gave_ints:
                return Outcome(None, modules, NeedsTracedSizes())
            where = scopes.failure(error, sandbox.input_specs).explain(modules)
            raise JitModelError("forward", f"{where} (if it runs outside the jit tracer, {_INSTEAD})") from error
        graph = Graph("jit", modules, scopes.calls, [], sandbox.input_specs, scopes.outputs)
        graph.formulas = {op: job.module_handle(scopes.calls[call].module) for call, op in self._replaced.items()}  # type: ignore[misc]
        graph.tracer_warnings = list(dict.fromkeys(caught))
        if None in self._escapes:
            graph.add_note(Note(NoteKind.MEMORY_ESCAPES, self._escapes[None]))
        GraphReader(graph, job.handles, self._escapes, self._replaced).read(self._state.graph())
        return Outcome(graph, modules)

    def _trace(self, sandbox: Sandbox) -> Exception | None:
        """Gives the error that the model raised, if any."""

        def traced(*_: Tensor) -> None:
            self._state = tracing_state()
            with self:
                sandbox.run()
            if tracing_state() is None:
                self._refusal = self._refusal or "a model that catches an operator's error"
            raise _Finished

        try:
            with torch.no_grad():
                torchscript.run_traced(traced, tuple(t for t in (*sandbox.held, *sandbox.given) if not is_lazy(t)))
        except (_Finished, WritesWeights):
            pass
        except Exception as error:
            return error
        return None

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        self._state.push_scope(f"{CALL_SCOPE}{call}")
        if self._job.module_handle(self._scopes.module):
            self._arguments[call] = args, kwargs

    def left(self, call: int, output: Any) -> None:
        self._state.pop_scope()
        if call in self._arguments:
            with tracing_into(None):
                self._replaced[call] = self._job.module_op(self._scopes.module, *self._arguments.pop(call), output)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self._int_sizes and func in _SIZE_READS:
            self._gave_ints = True
            with tracing_into(None):
                return super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if func == SET_DATA and not is_lazy(args[0]) and len(set(_describe(args))) > 1:
            self._refuse("an assignment to .data that changes a shape or dtype")  # the graph would keep the old one
        if func in GRADIENTS or name == "_make_dual":
            self._refuse("a forward pass that takes gradients")
        if isinstance(func, HigherOrderOperator):
            self._refuse(f"the higher-order operator {func.name()}")
        if active_transform() is not None:
            self._refuse("vmap or another function transform")
        if func in ESCAPES:
            self._escapes.setdefault(enclosing_function(stack()), self._scopes.module)
        if is_in_place(func) and args and _is_size(args[0]):
            args = (args[0].clone(), *args[1:])  # `n += 1` makes a new int, and must not change other names for it
        if name in CELLS:  # the tracer records a cell's pieces, with nothing to say that they are one
            self._state.push_scope(name)
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        except BaseException:
            if tracing_state() is not None and type(func) is not MethodWrapperType:  # no operator got the arguments
                torchscript.drop_stashed_arguments()
            raise
        finally:
            if name in CELLS:
                self._state.pop_scope()
        if isinstance(result, Tensor) and not is_dense(result):
            self._refuse("sparse, nested or quantized tensors")
        return result

    def _refuse(self, what: str) -> None:
        self._refusal = self._refusal or what
        raise AnalysisError(what)


def _is_size(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.dim() or tracing_state() is None:
        return False
    return comes_from_sizes(torchscript.traced_value(tensor))
