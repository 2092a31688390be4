"""The fx tracer: step through an ExportedProgram or GraphModule under the dispatch tracer's recorder.

Scopes come from each node's ``nn_module_stack``, so that they are the original model's names.
"""

from __future__ import annotations

import functools
import inspect
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter

from analyzer.errors import AnalysisError
from analyzer.graph import Graph, Module
from analyzer.trace.dispatch.tracer import trace_dispatch
from analyzer.trace.interrupts import held_interrupts, raise_pending
from analyzer.trace.isolation.process import collected_warnings
from analyzer.trace.isolation.real_tensors import Guard, RealTensors
from analyzer.trace.isolation.sandbox import isolated
from analyzer.trace.job import Job
from analyzer.trace.outcomes import Outcome, Settings, WritesWeights, summary
from analyzer.trace.retry import run_until_whole
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.scopes.tree import describe_modules, list_modules
from analyzer.trace.tensors import is_dense, is_wrapper, specs_of, tensors_in, view_of
from analyzer.trace.torch_internals.objects import EXPORT_GUARDS, INPUT_SPEC, parameters_of, tree_flatten_spec
from analyzer.trace.torch_internals.torchscript import is_scripted

_BRANCH = re.compile(r"(true|false)_graph_\d+$")
_LOST = "getattr"  # what older releases make of such an expression when they save a program
_EXPORTING = threading.RLock()  # torch.export patches the process, and two at once leave it patched


def trace_fx(job: Job) -> Graph:
    is_plain = isinstance(job.model, nn.Module) and not isinstance(job.model, GraphModule)
    if job.module_handles:
        raise AnalysisError("a graph has no module objects for a handle by class to apply to; key it by operator")
    if job.method and is_plain:
        raise AnalysisError('the fx tracer exports the forward pass; for method=, use tracer="dispatch"')
    if job.method:
        raise AnalysisError(f"a graph holds only the forward pass, so method={job.method!r} cannot be followed")
    graph_job = _GraphJob(**{field.name: getattr(job, field.name) for field in fields(job)})
    graph_job.subject = None  # its part ends with the export
    if is_plain:
        if any(map(is_scripted, job.tree.objects)):
            raise AnalysisError('torch.export cannot name scopes inside a TorchScript module; use tracer="dispatch"')
        program, graph_job.listed, graph_job.called = run_until_whole(functools.partial(_export, job), Settings())
        graph_job.model, graph_job.numbers = runnable(program), list_modules(job.model)[2]
    elif isinstance(job.model, GraphModule):
        graph_job.name_modules(())
    else:
        graph_job.model = runnable(job.model)
        if not job.args and not job.kwargs and job.model.example_inputs:
            graph_job.args, graph_job.kwargs = job.model.example_inputs
        graph_job.name_modules([entry.fqn for entry in job.model.module_call_graph])
    return trace_dispatch(graph_job)


def runnable(program: Any) -> GraphModule:
    with held_interrupts(), collected_warnings():  # about how torch itself rebuilds the module
        return program.module()


class _MetaTensors(RealTensors):
    """For a model or inputs that are partly on meta, since torch.export takes no mix of devices."""

    def _make_twin(self, tensor: Tensor) -> Tensor:
        if is_dense(tensor) and not is_wrapper(tensor):  # tensors that share a storage still do
            real = tensor.untyped_storage()
            storage = self._clones.setdefault(real, torch.UntypedStorage(real.nbytes(), device="meta"))
            twin = view_of(storage, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
        else:
            twin = torch.empty_like(tensor, device="meta")
        return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


class _ExportGuard(Guard):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in a branch of cond, where dynamo reads this code and runs nothing
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def _export(job: Job, settings: Settings) -> Outcome:
    """Export a copy of the model, and see meanwhile which modules are called: an Identity leaves no node."""
    given = [*job.model.parameters(), *job.model.buffers(), *tensors_in((job.args, job.kwargs))]
    kind = _MetaTensors if any(tensor.is_meta for tensor in given) else RealTensors
    tensors, called, failure = kind(job.tree, private=settings.private_weights), set[int](), None
    with _EXPORTING, isolated(job, tensors, compiles=True) as sandbox:
        for index, module in enumerate(sandbox.modules):
            module.register_forward_pre_hook(functools.partial(_note_call, called, index))
        _give_forward_code(sandbox.modules[0])
        try:
            with held_interrupts(), _ExportGuard(tensors):  # export leaves its patches in place if it stops half-way
                program = torch.export.export(sandbox.modules[0], sandbox.args, sandbox.kwargs, strict=False)
        except (Exception, WritesWeights) as error:
            failure = error
        modules = describe_modules(job.tree, sandbox.modules)
    if tensors.wrote_weights:
        return Outcome(None, modules, WritesWeights())
    if failure is not None:
        trace_dispatch(job)  # if the fault is the model's, this says where
        message = f'torch.export cannot capture this model; use tracer="dispatch". {summary(failure)}'
        raise AnalysisError(message) from failure
    return Outcome((program, modules, called), modules)


def _give_forward_code(root: torch.nn.Module) -> None:
    """In torch 2.6, export reads the code of ``forward``, which a partial or a callable object lacks."""
    if not hasattr(forward := root.forward, "__code__"):
        vars(root)["forward"] = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


def _note_call(called: set[int], index: int, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():  # as it is inside cond, where a side effect is an error
        raise_pending()
        called.add(index)


def _module_name(source: str) -> str:
    """Dynamo gives the expression that reaches a module, such as ``getattr(L['self'].layers, '0')``."""
    if "L['" not in source:
        return "" if source == _LOST else source
    path = re.sub(r"getattr\(|L\['\w+'\]|\._modules", "", source)
    return ".".join(re.findall(r"[^\[\]'(),. ]+", path))


def _scopes_of(node: torch.fx.Node) -> Iterator[tuple[str, str, str]]:
    """(call, module name, class name) of each module around a node, outermost first."""
    for call, (source, kind) in (node.meta.get("nn_module_stack") or {}).items():
        if name := _module_name(source):
            yield call, name, kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__


class _GraphJob(Job):
    tracer = "fx"
    listed: list[Module]
    numbers: dict[str, int]
    called: set[int]  # modules to take as called, whether or not they left a node

    def name_modules(self, declared: Any) -> None:
        """Rebuild the original hierarchy from the declared names, the nodes' scopes and the parameters' names."""
        graphs = [module for module in self.tree.objects if isinstance(module, GraphModule)]
        nodes = [node for graph in graphs for node in graph.graph.nodes]
        kinds = {name: kind for node in nodes for _, name, kind in _scopes_of(node)}
        described = describe_modules(self.tree, self.tree.objects)
        own = {module.name: module.parameters for module in described if module.parameters}
        tied = {module.name: module.tied for module in described}
        real = {
            name: type(module).__name__
            for name, module in zip(self.tree.names, self.tree.objects)
            if not isinstance(module, GraphModule) and not name.startswith(EXPORT_GUARDS)
        }
        children: dict[str, dict[str, None]] = {}
        for name in (*declared, *real, *kinds, *own):
            while name:
                owner = name.rpartition(".")[0]
                children.setdefault(owner, {})[name] = None
                name = owner
        self.listed, self.numbers = [], {}
        pending = [("", -1)]
        while pending:
            name, parent = pending.pop()
            self.numbers[name] = len(self.listed)
            kind = kinds.get(name) or real.get(name) or ("Module" if name else type(self.model).__name__)
            self.listed.append(Module(name, parent, kind, own.get(name, ()), tied=tied.get(name, ())))
            pending += [(child, self.numbers[name]) for child in reversed(children.get(name, ()))]
        leaves = [name for name in declared if name not in children and name not in own and name not in kinds]
        self.called = {self.numbers[name] for name in leaves if name}  # nothing tells whether an Identity ran

    def attach(self, copies: Sequence[nn.Module], scopes: Scopes) -> None:
        opened: list[tuple[str, int]] = []
        held = ((name, parameters_of(module).values()) for name, module in zip(self.tree.names, copies))
        owners = {id(tensor): name for name, tensors in held for tensor in tensors if tensor is not None}
        for name, module in zip(self.tree.names, copies):
            if isinstance(module, GraphModule):
                known = owners if _BRANCH.search(name) or _lost_its_scopes(module) else {}
                module.__dict__["forward"] = _Stepper(module, scopes, self.numbers, opened, known).forward
        # A graph calls torch.nn's own modules whole, and says nothing of their children.
        graph = self.tree.objects[0].graph
        leaves = tuple(f"{node.target}." for node in graph.nodes if node.op == "call_module")  # type: ignore[union-attr]
        inner = {name: module for name, module in zip(self.tree.names, copies) if name.startswith(leaves)}
        inner = {name: module for name, module in inner.items() if name in self.numbers}
        scopes.attach(list(inner.values()), [self.numbers[name] for name in inner])

    def modules(self, copies: Sequence[nn.Module], scopes: Scopes) -> list[Module]:
        for module in sorted(self.called - {call.module for call in scopes.calls}):
            scopes.leave(scopes.enter(module, (), {}), None)
        return self.listed


def _lost_its_scopes(module: GraphModule) -> bool:
    stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
    return any(source == _LOST for stack in stacks for source, _ in stack.values())


def _is_args_and_kwargs(inputs: Any) -> bool:
    return isinstance(inputs, tuple) and [type(part) for part in inputs] == [tuple, dict]


class _Stepper(Interpreter):
    def __init__(
        self, module: GraphModule, scopes: Scopes, numbers: dict[str, int], opened: list, owners: dict[int, str]
    ) -> None:
        super().__init__(module, graph=module.graph)
        self._owners = owners
        self._last: Any = None  # the latest node's result, which is the output of the modules that end with it
        self.extra_traceback = False
        self._scopes, self._numbers, self._opened = scopes, numbers, opened
        self._signature = inspect.signature(type(module).forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        spec = getattr(self.module, INPUT_SPEC, None)
        if spec is not None and _is_args_and_kwargs(spec.unflatten([None] * spec.num_leaves)):
            flat = tree_flatten_spec((args, kwargs), spec)
        else:
            bound = self._signature.bind(self.module, *args, **kwargs)
            bound.apply_defaults()
            flat = self.graph.process_inputs(*bound.args[1:], *bound.kwargs.values())
        self._outer = [(call, "", "") for call, _ in self._opened]  # a branch of cond starts inside its caller's scope
        result = self.run(*flat, enable_io_processing=False)
        self._move_to(self._outer)
        self._scopes.outputs.setdefault(self._scopes.module, specs_of(result))
        self.env = {}
        return self.graph.process_outputs(result)

    def run_node(self, node: torch.fx.Node) -> Any:
        if not node.op.startswith("call_") or "_assert_tensor_metadata" in str(node.target):
            return None if node.op.startswith("call_") else super().run_node(node)
        path = list(_scopes_of(node))
        if node.op == "call_module" and not path and node.target in self._numbers:
            path = [(node.name, str(node.target), "")]
        path = path or self._outer
        # Where export lost the scopes, as it may inside a branch of cond, a weight tells whose an operator is.
        owner = next(filter(None, (self._owners.get(id(self.env[arg])) for arg in node.all_input_nodes)), None)
        if (
            owner
            and owner in self._numbers
            and node.target is not torch.ops.higher_order.cond
            and len(path) <= len(self._outer)
        ):
            path = [*path, (node.name, owner, "")]
        self._move_to(path)
        try:
            result = super().run_node(node)
        except Exception as error:
            self._scopes.blame(error, self.fetch_args_kwargs_from_env(node))
            raise
        self._last = result
        return result

    def _move_to(self, path: list[tuple[str, str, str]]) -> None:
        scopes, opened = self._scopes, self._opened
        kept = 0
        while kept < min(len(path), len(opened)) and opened[kept][0] == path[kept][0]:
            kept += 1
        while len(opened) > kept:
            scopes.leave(opened.pop()[1], self._last)
        for key, name, _ in path[kept:]:
            opened.append((key, scopes.enter(self._numbers.get(name, scopes.module), (), {})))
        self._last = None
