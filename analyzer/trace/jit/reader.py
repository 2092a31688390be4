"""Read a TorchScript graph, as it stands during tracing, into plain nodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from analyzer.errors import JitCannotTrace
from analyzer.graph import Graph, Node, Site
from analyzer.trace.dispatch.custom import only_allocates
from analyzer.trace.dispatch.functions import Watch
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.operators import Operator, operator_of
from analyzer.trace.outcomes import Obstacle, Settings
from analyzer.trace.recording import Recording
from analyzer.trace.standins.executor import StandInExecutor
from analyzer.trace.standins.twins import StandInTensors
from analyzer.trace.tensors import CPU, META, swap, torch_name
from handles import Op, TensorSpec
from handles.registry import HandleSet

CALL_SCOPE = "analyzer call "  # then its number; the model's own hooks may open scopes too
CELLS = frozenset({"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"})
_SIZES = ("aten::size", "aten::numel")
_CONVERSIONS = ("prim::NumToTensor", "aten::Int", "aten::ScalarImplicit", "aten::IntImplicit", "aten::FloatImplicit")
_SCALAR_TYPES = (  # in the order of torch's enumeration, since the graph holds a dtype as its number
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 qint32 "
    "bfloat16"
).split()
_NUMBER_TYPES = (torch.int64, torch.float64, torch.bool, torch.complex128)
_ENUMERATIONS: dict[str, list[Any]] = {
    "ScalarType": [getattr(torch, name) for name in _SCALAR_TYPES],
    "Layout": [torch.strided],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}


def _inputs(node: Any) -> list[Any]:
    """By index, since one of torch's iterators ends with a C++ exception, which costs more than all its items."""
    return list(map(node.inputsAt, range(node.inputsSize())))


def _outputs(node: Any) -> list[Any]:
    return list(map(node.outputsAt, range(node.outputsSize())))


def comes_from_sizes(value: Any) -> bool:
    """Whether a jit value is arithmetic on sizes, which outside the tracer would be a Python number."""
    pending, seen, sized = [value], set(), False
    while pending:
        value = pending.pop()
        node = value.node()
        if node.kind() in _SIZES:
            sized = True
        elif node.kind() == "prim::Param" or (value.isCompleteTensor() and value.type().dim()):
            return False
        elif value.unique() not in seen:
            seen.add(value.unique())
            pending.extend(_inputs(node))
    return sized


@functools.lru_cache(maxsize=4096)
def _operator(schema: str) -> tuple[Operator, list[list | None]] | None:
    """The operator with this schema, and for each argument the constants that its number stands for."""
    name, _, overload = schema.partition("(")[0].partition(".")
    namespace, _, bare = name.partition("::")
    try:
        func = getattr(getattr(getattr(torch.ops, namespace), bare), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    types = [str(argument.real_type) for argument in operator_of(func).schema.arguments]
    tables = [next((table for key, table in _ENUMERATIONS.items() if key in text), None) for text in types]
    return operator_of(func), tables


def _call(operator: Operator, args: list[Any]) -> Any:
    """A graph lists keyword-only arguments with the others."""
    positional = sum(not argument.kwarg_only for argument in operator.schema.arguments)
    return operator.func(*args[:positional], **dict(zip(operator.parameters[positional:], args[positional:])))


def _jit_values(node: Any, owner: Any) -> tuple[list[Any], list[Any]]:
    """``owner`` is the graph, without which its values would be gone."""
    return _inputs(node), _outputs(node)


class GraphReader:
    """``foreign`` names the autograd.Functions that ran code outside torch; ``replaced`` has an Op for some calls."""

    def __init__(self, graph: Graph, handles: HandleSet, foreign: Container[Any], replaced: dict[int, Op]) -> None:
        self._graph, self._handles, self._foreign, self._replaced = graph, handles, foreign, replaced
        self._sites: list[Site] = []
        graph.sites = self._sites
        self._values: dict[int, Any] = {}  # by a jit value's number: a TensorSpec, a constant, or a list of them
        self._sized: set[int] = set()  # the values that come from sizes
        self._functions: list[tuple[int, int]] = []  # open PythonOp sites, with the number of their first output

    def read(self, source: Any) -> None:
        self._source = source
        pending: list[tuple[Any, int, str | None]] = [(iter(source.nodes()), 0, None)]
        while pending:
            nodes, call, category = pending[-1]
            node = next(nodes, None)
            if node is None:
                pending.pop()
                continue
            kind = node.kind()
            if kind == "prim::TracedModuleForward":
                scope = node.s("scope")
                ours = scope.startswith(CALL_SCOPE)
                inner = int(scope.removeprefix(CALL_SCOPE)) if ours else call
                if ours and inner in self._replaced:
                    self._graph.nodes.append(Node(self._replaced[inner], inner))
                else:
                    pending.append((iter(next(node.blocks()).nodes()), inner, "recurrent" if scope in CELLS else None))
            elif kind not in ("prim::Constant", "prim::ListConstruct"):  # these are read where they are used
                self._close_functions(node)
                self._node(node, kind, call, category)
        self._close_functions(None)

    def _close_functions(self, node: Any) -> None:
        """A PythonOp's body follows it unmarked, but its outputs are numbered after all the values of the body."""
        while self._functions and (
            node is None or (node.outputsSize() and node.outputsAt(0).unique() > self._functions[-1][1])
        ):
            index, _ = self._functions.pop()
            site, nodes = self._sites[index], self._graph.nodes
            if site.kind in self._foreign or only_allocates(nodes[site.start :]):
                nodes.append(Node(Op(site.kind), site.call))
            self._sites[index] = site._replace(stop=len(nodes))

    def _value(self, value: Any) -> Any:
        number = value.unique()
        if number in self._values:
            return self._values[number]
        node = value.node()
        kind = node.kind()
        result: Any = None
        if kind == "prim::Constant":
            result = value.toIValue()
            if isinstance(result, Tensor):  # a Python number beside a tensor is wrapped as one
                wrapped = not result.dim() and result.dtype in _NUMBER_TYPES
                result = result.item() if wrapped else TensorSpec(tuple(result.shape), torch_name(result.dtype))
        elif kind == "prim::ListConstruct":
            result = [self._value(item) for item in _inputs(node)]
        elif value.isCompleteTensor():
            tensor = value.type()
            result = TensorSpec(tuple(tensor.sizes()), torch_name(tensor.dtype()))
        elif value.type().kind() == "ListType":
            unpacked = next((use.user for use in value.uses() if use.user.kind() == "prim::ListUnpack"), None)
            result = [self._value(item) for item in _outputs(unpacked)] if unpacked else None
        self._values[number] = result
        return result

    def _node(self, node: Any, kind: str, call: int, category: str | None) -> None:
        nodes = self._graph.nodes
        start = len(nodes)
        values = functools.partial(_jit_values, node, self._source)
        if kind == "prim::PythonOp":
            self._functions.append((len(self._sites), min((out.unique() for out in _outputs(node)), default=0)))
            self._sites.append(Site(f"{kind}.{node.pyname()}", call, start, start, values))
            return
        if self._fold_size(node, kind) or kind.startswith("prim::"):
            if kind in ("prim::CallFunction", "prim::CallMethod", "prim::TracedFork", "prim::fork"):
                raise JitCannotTrace('the jit tracer cannot see into a TorchScript function; use tracer="dispatch"')
            return
        args = [self._value(value) for value in _inputs(node)]
        outputs = [self._value(value) for value in _outputs(node)]
        found = _operator(node.schema())
        if found is None:
            nodes.append(Node(Op(kind), call, "forward", category))
        else:
            operator, tables = found
            args = [
                table[arg] if table and type(arg) is int and arg < len(table) else arg
                for arg, table in zip(args, tables)
            ]
            op = operator.describe(args, {}, outputs)
            op = self._as_written(op) if kind.startswith("aten::_convolution") else op
            pieces = None if self._handles.knows(op) else self._open(operator, args)
            for piece in [Node(op, 0)] if pieces is None else pieces:
                nodes.append(Node(piece.op, call, "forward", category or piece.category))
        self._sites.append(Site(kind, call, start, len(nodes), values))

    def _as_written(self, op: Op) -> Op:
        """The tracer records ``conv2d`` and its kin as ``_convolution``, which a handle for them must not miss."""
        name = f"aten::conv{'_transpose' * bool(op.args.get('transposed'))}{len(op.args['weight'].shape) - 2}d"
        return dataclasses.replace(op, name=name) if self._handles.overrides(name) else op

    def _fold_size(self, node: Any, kind: str) -> bool:
        """Work out arithmetic on sizes, which is no work of the model's, so that arguments made from it are known."""
        if node.outputsSize() != 1 or not (self._sized or kind in _SIZES):
            return kind in _CONVERSIONS
        output = node.output()
        inputs = _inputs(node)
        if kind in _SIZES:
            spec = self._value(inputs[0])
            spec = spec if isinstance(spec, TensorSpec) else TensorSpec(())
            result: Any = spec.numel if kind == "aten::numel" else spec.shape[self._value(inputs[1])]
        elif not any(value.unique() in self._sized for value in inputs):
            return kind in _CONVERSIONS
        elif kind in _CONVERSIONS:
            result = self._values[inputs[0].unique()]
        else:
            found = _operator(node.schema()) if output.isCompleteTensor() and not output.type().dim() else None
            args = [self._value(value) for value in inputs]
            if found is None or not all(isinstance(arg, (int, float, str, torch.device, type(None))) for arg in args):
                return False
            operator, tables = found
            for index, (value, table) in enumerate(zip(inputs, tables)):
                if value.isCompleteTensor():
                    args[index] = torch.tensor(args[index], dtype=value.type().dtype(), device=CPU)
                elif table and args[index] is not None:
                    args[index] = table[args[index]]
            result = _call(operator, args).item()
        self._values[output.unique()] = result
        self._sized.add(output.unique())
        return True

    def _open(self, operator: Operator, args: list[Any]) -> list[Node] | None:
        """The pieces of an operator that has no handle, from running it on stand-ins now that tracing is over."""
        recording = Recording()
        tensors = StandInTensors(recording, Settings())

        def stand_in(spec: TensorSpec) -> Tensor:
            return tensors.twin(torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=META))

        args = swap(args, TensorSpec, stand_in)
        try:
            with Recorder(recording, StandInExecutor(recording, tensors, Settings()), self._handles, Watch).active():
                _call(operator, args)
        except (Exception, Obstacle):
            return None
        self._graph.formulas.update(recording.formulas)
        return recording.nodes
