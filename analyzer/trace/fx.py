"""The fx tracer: step through an ExportedProgram or GraphModule under the dispatch tracer's recorder.

Scopes come from each node's ``nn_module_stack``, so that they are the original model's names.
"""

from __future__ import annotations

import functools
import inspect
import re
import threading
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Interpreter, _pytree

from analyzer.errors import AnalysisError
from analyzer.graph import Graph, Module, Parameter
from analyzer.trace.describe import spec_of, tensors_in
from analyzer.trace.dispatch import trace_dispatch
from analyzer.trace.job import Job
from analyzer.trace.modes import no_dispatch_modes
from analyzer.trace.modules import describe_modules, list_modules
from analyzer.trace.process import RandomState, collected_warnings
from analyzer.trace.sandbox import RealTensors, Sandbox
from analyzer.trace.scopes import Scopes, summary
from analyzer.trace.scripted import is_scripted

_BRANCH = re.compile(r"(true|false)_graph_\d+$")
_LOST = "getattr"  # what older releases make of such an expression when they save a program
_EXPORTING = threading.RLock()  # torch.export patches the process, and two at once leave it patched


def is_graph(model: Any) -> bool:
    return isinstance(model, (GraphModule, torch.export.ExportedProgram))


def trace_fx(job: Job) -> Graph:
    if job.module_handles:
        raise AnalysisError("a graph has no module objects for a handle by class to apply to; key it by operator")
    if job.method and is_graph(job.model):
        raise AnalysisError(f"a graph holds only the forward pass, so method={job.method!r} cannot be followed")
    graph_job = _GraphJob(**{field.name: getattr(job, field.name) for field in fields(job)})
    if isinstance(job.model, GraphModule):
        graph_job.name_modules(())
        return trace_dispatch(graph_job)
    if isinstance(job.model, nn.Module):
        program, modules, called = _export(job)
        graph_job.model, graph_job.method = _runnable(program), None
        graph_job.listed, graph_job.called, graph_job.numbers = modules, called, list_modules(job.model)[2]
        return trace_dispatch(graph_job)
    program = job.model
    graph_job.model = _runnable(program)
    if not job.args and not job.kwargs and program.example_inputs:
        graph_job.args, graph_job.kwargs = program.example_inputs
    graph_job.name_modules([entry.fqn for entry in program.module_call_graph])
    return trace_dispatch(graph_job)


def _runnable(program: Any) -> GraphModule:
    with collected_warnings():  # about how torch itself rebuilds the module
        return program.module()


def _export(job: Job) -> tuple[Any, list[Module], set[int]]:
    """Export a copy of the model, and see meanwhile which modules are called: an Identity leaves no node."""
    if job.method:
        raise AnalysisError('the fx tracer exports the forward pass; for method=, use tracer="dispatch"')
    if any(map(is_scripted, job.tree.objects)):
        raise AnalysisError('torch.export cannot name scopes inside a TorchScript module; use tracer="dispatch"')
    tensors = RealTensors(job.tree, private=False, meta=True)
    given = [*job.model.parameters(), *job.model.buffers(), *tensors_in((job.args, job.kwargs))]
    device = "meta" if any(tensor.is_meta for tensor in given) else None  # export takes no mix

    def take(tensor: torch.Tensor) -> torch.Tensor:
        if device is None or tensor.is_meta:
            return tensors(tensor)
        twin = torch.empty_like(tensor, device=device)
        return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin

    with (
        _EXPORTING,
        torch.inference_mode(False),
        no_dispatch_modes(),
        RandomState(),
        Sandbox(job.tree, job.args, job.kwargs, take, take) as sandbox,
    ):
        called: set[int] = set()
        for index, module in enumerate(sandbox.modules):
            module._forward_pre_hooks[-1] = functools.partial(_note_call, called, index)
        try:
            program = torch.export.export(sandbox.modules[0], sandbox.args, sandbox.kwargs, strict=False)
        except Exception as error:
            trace_dispatch(job)  # if the fault is the model's, this says where
            raise AnalysisError(
                f'torch.export cannot capture this model; use tracer="dispatch". {summary(error)}'
            ) from error
        return program, describe_modules(job.tree, sandbox.modules), called


def _note_call(called: set[int], index: int, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():  # as it is inside cond, where a side effect is an error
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
        own: dict[str, list[Parameter]] = {}
        for path, tensor in self.model.named_parameters():
            owner, _, name = path.rpartition(".")
            own.setdefault(owner, []).append(Parameter(name, spec_of(tensor), tensor.requires_grad))
        real = {
            name: type(module).__name__
            for name, module in zip(self.tree.names, self.tree.objects)
            if not isinstance(module, GraphModule) and not name.startswith("_guards_fn")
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
            self.listed.append(Module(name, parent, kind, tuple(own.get(name, ()))))
            pending += [(child, self.numbers[name]) for child in reversed(children.get(name, ()))]
        leaves = [name for name in declared if name not in children and name not in own and name not in kinds]
        self.called = {self.numbers[name] for name in leaves if name}  # nothing tells whether an Identity ran

    def attach(self, sandbox: Sandbox, scopes: Scopes) -> None:
        opened: list[tuple[str, int]] = []
        held = ((name, module._parameters.values()) for name, module in zip(self.tree.names, sandbox.modules))
        owners = {id(tensor): name for name, tensors in held for tensor in tensors if tensor is not None}
        for name, module in zip(self.tree.names, sandbox.modules):
            if isinstance(module, GraphModule):
                known = owners if _BRANCH.search(name) or _lost_its_scopes(module) else {}
                module.__dict__["forward"] = _Stepper(module, scopes, self.numbers, opened, known).forward
        # A graph calls torch.nn's own modules whole, and says nothing of their children.
        graph = self.tree.objects[0].graph
        leaves = tuple(f"{node.target}." for node in graph.nodes if node.op == "call_module")  # type: ignore[union-attr]
        inner = {name: module for name, module in zip(self.tree.names, sandbox.modules) if name.startswith(leaves)}
        inner = {name: module for name, module in inner.items() if name in self.numbers}
        scopes.attach(list(inner.values()), [self.numbers[name] for name in inner])
        self._scopes = scopes

    def modules(self, sandbox: Sandbox) -> list[Module]:
        scopes = self._scopes
        for module in sorted(self.called - {call.module for call in scopes.calls}):
            scopes.current = 0
            scopes.enter(module)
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
        self.extra_traceback = False
        self._scopes, self._numbers, self._opened = scopes, numbers, opened
        self._signature = inspect.signature(type(module).forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        spec = getattr(self.module, "_in_spec", None)
        if spec is not None and _is_args_and_kwargs(spec.unflatten([None] * spec.num_leaves)):
            flat = _pytree.tree_flatten_spec((args, kwargs), spec)
        else:
            bound = self._signature.bind(self.module, *args, **kwargs)
            bound.apply_defaults()
            flat = self.graph.process_inputs(*bound.args[1:], *bound.kwargs.values())
        self._outer = [(call, "", "") for call, _ in self._opened]  # a branch of cond starts inside its caller's scope
        result = self.run(*flat, enable_io_processing=False)
        self._move_to(self._outer)
        self._scopes.outputs.setdefault(self._scopes.module, self._scopes.describe(result))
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
            self._scopes.blame(error, self._scopes.module, self.fetch_args_kwargs_from_env(node))
            raise
        self._last = result
        return result

    def _move_to(self, path: list[tuple[str, str, str]]) -> None:
        scopes, opened = self._scopes, self._opened
        kept = 0
        while kept < min(len(path), len(opened)) and opened[kept][0] == path[kept][0]:
            kept += 1
        while len(opened) > kept:
            scopes.outputs.setdefault(scopes.module, scopes.describe(self.__dict__.get("_last")))
            scopes.current = scopes.calls[opened.pop()[1]].parent
            for listener in scopes.listeners:
                listener.left(scopes.current, None)
        for key, name, _ in path[kept:]:
            opened.append((key, scopes.enter(self._numbers.get(name, scopes.module))))
            for listener in scopes.listeners:
                listener.entered(scopes.current, (), {})
        self._last = None
