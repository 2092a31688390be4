"""One run of a model under the dispatch tracer."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn

from analyzer.graph import Graph, Lifetimes, Node
from analyzer.trace.backward import Ledger, differentiate, scalar_loss
from analyzer.trace.describe import spec_of, tensors_in
from analyzer.trace.exact_types import exact_type_test
from analyzer.trace.footprint import footprint, packed_bytes
from analyzer.trace.functions import Watch
from analyzer.trace.job import Job
from analyzer.trace.listeners import ModuleHandles, ScriptedOwners
from analyzer.trace.modes import dispatch_mode, no_dispatch_modes
from analyzer.trace.process import RandomState, torch_caches, uncompiled
from analyzer.trace.real import RealRecorder
from analyzer.trace.recorder import Recorder
from analyzer.trace.sandbox import RealTensors, Sandbox
from analyzer.trace.scopes import place
from analyzer.trace.scripted import is_script_class, unfused
from analyzer.trace.signals import Restart, enclosing_function
from analyzer.trace.simulator import Simulator
from analyzer.trace.standin import simulating
from handles import Op

_PRODUCT = re.compile(r"mm$|convolution|attention")


def _end_autocast() -> None:
    """Under the caller's autocast, its cache of cast weights would outlive the forward pass, and the analysis."""
    if torch._C._is_any_autocast_enabled():
        torch.clear_autocast_cache()


@dataclass
class Settings:
    """How a pass is run. Each failure that can be overcome changes one of these."""

    real: bool = False
    private: bool = False  # a real run has its own copy of the parameters
    autograd: bool = False
    assume_ones: bool = False
    opaque: set[str] = field(default_factory=set)
    foreign: tuple[int, str] | None = None  # a module, and an autograd.Function in it that runs compiled code


class Pass:
    """After ``run``, ``graph`` is whole if there is neither an ``error`` nor a ``recorder.signal``."""

    def __init__(self, job: Job, settings: Settings, *, backward: bool) -> None:
        self._job, self._settings, self._backward = job, settings, backward
        self.error: Exception | None = None
        self.failed_in = "forward"
        autograd = settings.autograd or backward
        self.recorder: Recorder
        self._weight: Callable[[torch.Tensor], torch.Tensor]
        self._given: Callable[[torch.Tensor], torch.Tensor]
        if settings.real:
            self._weight = self._given = tensors = RealTensors(job.tree, private=settings.private)
            self.recorder = RealRecorder(job.handles, tensors, autograd=autograd)
        else:
            self.recorder = simulator = Simulator(job.handles, autograd=autograd, assume_ones=settings.assume_ones)
            self._weight, self._given = simulator.weight, simulator.given
        self.recorder.opaque = settings.opaque
        self._watch = Watch(self.recorder)
        self._lifetimes = Lifetimes()
        self._notes: list[str] = []
        self._covered: set[int] = set()  # the calls that a handle for a module class replaced

    def run(self) -> None:
        job, recorder = self._job, self.recorder
        with torch.inference_mode(False), no_dispatch_modes(), RandomState() as random, uncompiled(), torch_caches():
            with torch._C.DisableTorchFunction():
                sandbox = Sandbox(job.tree, job.args, job.kwargs, self._weight, self._given)
            with sandbox:
                inputs = tuple(map(spec_of, sandbox.inputs))
                self._measure_inputs(sandbox)
                if inner := sandbox.loosen():
                    recorder.release(inner)
                del inner
                try:
                    self._traced(sandbox)
                except Restart as signal:
                    recorder.stop(signal)
                except Exception as error:
                    self.error = error
                finally:
                    _end_autocast()
                    recorder.close()
                    random.drew = not isinstance(recorder, Simulator) or recorder.drew
                self._measure_weights(sandbox)
                self.graph = Graph(
                    job.tracer,
                    job.modules(sandbox),
                    recorder.scopes.calls,
                    recorder.nodes,
                    inputs,
                    recorder.scopes.outputs,
                    self._notes,
                    self._lifetimes,
                    recorder.formulas,
                )
        self._report_foreign_work()
        recorder.forget()

    def foreign_function(self) -> str | None:
        """The autograd.Function in which ``error`` was raised."""
        assert self.error is not None
        return enclosing_function(reversed([frame for frame, _ in traceback.walk_tb(self.error.__traceback__)]))

    def _traced(self, sandbox: Sandbox) -> None:
        job, recorder = self._job, self.recorder
        scopes = recorder.scopes
        job.attach(sandbox, scopes)
        if isinstance(recorder, Simulator) and (name := exact_type_test(sandbox.modules, sandbox.copier.functions)):
            recorder.unlike = f"{name}() tests for the exact type of a tensor"
        ledger = scripted = None
        if recorder.autograd:
            ledger = Ledger(recorder)
            scopes.listeners.append(ledger)
            recorder.locate, recorder.claim = ledger.locate, ledger.claim
        if job.module_handles and not self._backward:
            module_handles = ModuleHandles(job, recorder)
            scopes.listeners.append(module_handles)
            self._covered = module_handles.covered
        elif job.module_handles and any(map(job.module_handle, range(len(sandbox.modules)))):
            self._notes.append(
                "A handle for a module class replaces its forward work only; its backward and recompute work is "
                "counted from the operators that ran."
            )
        if any(map(is_script_class, set(map(type, sandbox.modules)))):
            scripted = ScriptedOwners(job, sandbox, recorder)
            recorder.locate = scripted.locate
            if scripted.has_children:
                self._notes.append(
                    "Inside a TorchScript module, an operator counts toward the child whose weight it uses, and "
                    "otherwise toward that module itself."
                )
        with ExitStack() as modes:
            modes.enter_context(simulating(recorder if isinstance(recorder, Simulator) else None))
            if scripted:
                modes.enter_context(unfused())
            modes.enter_context(torch.set_grad_enabled(recorder.autograd))
            if recorder.autograd:  # one thread, so that scopes and node numbers mean the same on every device
                modes.enter_context(torch.autograd.set_multithreading_enabled(False))
            else:  # below autograd, composite operators reach the mode whole
                modes.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            modes.enter_context(self._watch)
            modes.enter_context(dispatch_mode(recorder))
            output = sandbox.entry(job.method)(*sandbox.args, **sandbox.kwargs)
            with torch._C.DisableTorchFunction():
                self._lifetimes.outputs = footprint(tensors_in(output, objects=True))
            if ledger is not None and self._backward:
                self.failed_in, start = "loss=", len(recorder.nodes)
                loss = scalar_loss(output, job.loss)
                del output
                if any(_PRODUCT.search(node.op.name) for node in recorder.nodes[start:]):
                    self._notes.append("The products in loss= are not in the forward count, but their gradients count.")
                self._step(loss, ledger)
            self._lifetimes.events = recorder.settled_events()
        if scripted:
            scripted.assume_called()

    def _step(self, loss: torch.Tensor, ledger: Ledger) -> None:
        """The backward pass. What it frees of the forward pass's tensors is what was saved for it."""
        recorder, saved = self.recorder, self._lifetimes.saved
        _end_autocast()
        self.failed_in, ledger.in_backward, start = "backward", True, len(recorder.events)
        differentiate(loss)
        for nbytes, call, phase in recorder.events[start:]:
            if phase == "forward" and nbytes < 0:
                module = recorder.scopes.calls[call].module
                saved[module] = saved.get(module, 0) - nbytes

    def _measure_inputs(self, sandbox: Sandbox) -> None:
        lifetimes = self._lifetimes
        lifetimes.inputs = footprint(sandbox.inputs)
        devices = (tensor.device for tensor in (*sandbox.held[:1], *sandbox.held[-1:], *sandbox.inputs))
        lifetimes.device = next((device.type for device in devices if device.type not in ("cpu", "meta")), "cpu")

    def _measure_weights(self, sandbox: Sandbox) -> None:
        lifetimes = self._lifetimes
        held = {id(p): p for module in sandbox.modules for _, p in module._parameters.items() if p is not None}
        packed = packed_bytes(sandbox.modules)
        lifetimes.params = footprint(held.values()) + packed
        lifetimes.buffers = footprint(tensor for tensor in sandbox.held if id(tensor) not in held)
        if packed:
            self._notes.append("Packed quantized weights are in memory.params, but torch counts them as no parameters.")
        if self._backward:
            twins = [self.recorder.adopt(p) if type(p) is nn.Parameter else p for p in held.values()]
            trained = [p for p in twins if p.is_leaf and p.grad is not None]
            lifetimes.trained = [spec_of(p) for p in trained]
            lifetimes.gradients = footprint(tensors_in([p.grad for p in trained]))

    def _report_foreign_work(self) -> None:
        """Code outside torch was handed a tensor's memory, and may have done any amount of work with it."""
        graph = self.graph
        escaped = list(self.recorder.escaped)
        if self._settings.foreign:
            module, name = self._settings.foreign
            escaped += [(call, name) for call, made in enumerate(graph.calls) if call and made.module == module]
        noted = False
        for call, function in dict.fromkeys(escaped):
            if call in self._covered:
                continue
            if function is not None:
                graph.nodes.append(Node(Op(function), call))
            elif not noted:
                noted = True
                graph.notes.append(
                    f"In {place(graph.modules[graph.calls[call].module])} a tensor's memory goes to code outside "
                    "torch, such as NumPy or a kernel of its own; work done there is not counted."
                )
