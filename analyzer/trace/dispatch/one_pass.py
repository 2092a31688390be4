"""One run of a model under the recorder, and the graph that it gives."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.graph import Graph, Kernel, Lifetimes, Node
from analyzer.notes import Note, NoteKind
from analyzer.trace.devices.assumed import AssumedGpu
from analyzer.trace.dispatch import triton
from analyzer.trace.dispatch.dtensors import DTensorRecorder
from analyzer.trace.dispatch.fast_path import FastPath, has_fast_path
from analyzer.trace.dispatch.fully_sharded import fully_sharded
from analyzer.trace.dispatch.functions import Watch
from analyzer.trace.dispatch.holdings import Holdings
from analyzer.trace.dispatch.loose_tensors import LooseReads
from analyzer.trace.dispatch.loss import scalar_loss
from analyzer.trace.dispatch.module_handles import ModuleHandles
from analyzer.trace.dispatch.on_cuda import as_on_cuda, until_cuda_is_asked_for
from analyzer.trace.dispatch.packed import reading_packed
from analyzer.trace.dispatch.real import RealExecutor
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.dispatch.repeats import replay_repeated_calls
from analyzer.trace.dispatch.replicated import SYNCHRONISED_NORMS, follow_replicas
from analyzer.trace.generation.checking import close_fatal_gap, close_unsound_gaps
from analyzer.trace.generation.schedule import Schedule
from analyzer.trace.generation.watch import GenerationWatch, generating_models
from analyzer.trace.isolation.process import host_random_state, no_collection
from analyzer.trace.isolation.real_tensors import RealTensors
from analyzer.trace.isolation.sandbox import Sandbox, isolated
from analyzer.trace.isolation.sharded import is_sharded
from analyzer.trace.job import Job
from analyzer.trace.outcomes import Failed, NeedsCuda, Obstacle, Outcome, Settings, WritesWeights
from analyzer.trace.pretence.running import Pretence
from analyzer.trace.recording import Recording
from analyzer.trace.scopes.backward import NodeOwners, PhasesOnly
from analyzer.trace.scopes.blocks import apply_checkpoints
from analyzer.trace.scopes.scripted import ScriptedOwners
from analyzer.trace.standins.exact_types import exact_type_test
from analyzer.trace.standins.executor import StandInExecutor
from analyzer.trace.standins.twins import StandInTensors
from analyzer.trace.tensors import (
    torch_name,
)
from analyzer.trace.torch_internals.dispatcher import run_backward
from analyzer.trace.torch_internals.dtensor import dtensor_class
from analyzer.trace.torch_internals.modes import no_autocast, no_function_modes
from analyzer.trace.torch_internals.objects import compiler
from analyzer.trace.torch_internals.process_groups import is_in_a_job, rank_and_world
from analyzer.trace.torch_internals.script_graphs import expose_hidden_work
from analyzer.trace.torch_internals.torchscript import any_scripted, is_scripted, unfused
from analyzer.trace.weights.offloaded import skip_loading
from handles import Op

_PRODUCT = re.compile(r"mm$|convolution|attention")


def run_pass(job: Job, settings: Settings, *, backward: bool) -> Outcome:
    """The outcome's result is a Graph. Where steps of decoding were wrongly left out, the pass is made again."""
    schedule = Schedule(for_time=job.detail)
    while True:
        one_pass = _Pass(job, settings, backward, schedule)
        outcome, loops = _outcome_of(one_pass, settings), one_pass.generation.loops
        if isinstance(outcome.obstacle, Failed) and close_fatal_gap(loops, schedule):
            continue
        with no_collection:
            if outcome.obstacle or not close_unsound_gaps(loops, outcome.result, job.handles, schedule):
                return outcome


def _outcome_of(one_pass: _Pass, settings: Settings) -> Outcome:
    had_compilers, loaded = _compilers_loaded(), len(sys.modules)
    with nullcontext() if settings.real else no_collection:
        graph = one_pass.run()
    recording, tensors = one_pass.recording, one_pass.executor.tensors
    recording.scopes.check_threads(graph.modules)
    outcome = Outcome(graph, graph.modules, recording.obstacle)
    if not settings.real:
        tensors.assumptions.conclude(outcome)
        outcome.can_run_for_real, outcome.can_assume_ones = not tensors.has_meta, tensors.has_meta_integers
        outcome.is_sharded = tensors.is_sharded
        outcome.may_differ = NoteKind.MAY_DIFFER in recording.notes or NoteKind.CAUGHT_ERROR in recording.notes
        if tensors.real_gpu is not None:
            outcome.real_gpu, outcome.has_weights_on_gpu = AssumedGpu.like(tensors.real_gpu), tensors.has_weights_on_gpu
            outcome.obstacle = NeedsCuda() if settings.device is None else outcome.obstacle
    elif tensors.wrote_weights and not settings.private_weights:
        outcome.obstacle = WritesWeights()
    # A module that is imported during the pass can hold on to its tensors, which raises the peak. The compiler, once
    # imported there, is too late to be held off, and may run operators as it loads. Likewise Triton.
    kept_tensors = len(sys.modules) > loaded and recording.storages.any_alive()
    outcome.disturbed_by_import = kept_tensors or _compilers_loaded() != had_compilers
    return outcome


def _compilers_loaded() -> tuple[bool, bool]:
    return compiler() is not None, triton.is_loaded()


class _Pass:
    def __init__(self, job: Job, settings: Settings, backward: bool, schedule: Schedule) -> None:
        self._job, self._backward = job, backward
        # Only the pass that gives the lifetimes lists kernels, and not those that a training step's counts come from.
        detail = job.detail and backward == job.backward and settings.fuses
        self.recording = recording = Recording(autograd=settings.autograd or backward, detail=detail)
        self.executor: Any
        if settings.real:
            self.executor = RealExecutor(recording, RealTensors(job.tree, private=settings.private_weights))
        else:
            self.executor = StandInExecutor(recording, StandInTensors(recording, settings, job), settings)
        self._pretence: Pretence | None = None
        if self.executor.is_on_gpu:
            # Where the forward pass takes gradients itself, its counts come from the pieces, which must be the CPU's.
            fuses = settings.fuses and not settings.autograd
            self._pretence = Pretence(settings.gpu, fuses=fuses, computes_values=settings.weight_values)
        self._settings = settings
        self._lifetimes = Lifetimes(nodes=recording.nodes)
        self._holdings = Holdings(job, recording, self.executor, self._lifetimes, backward)
        self._module_handles = ModuleHandles(job, recording)
        has_values = settings.real or settings.weight_values  # the text may then end at any step
        self.generation = GenerationWatch(
            job, recording, None if has_values else schedule, self._holdings.measure_cache
        )
        self._stage = "forward"
        # Work outside the dispatcher that is known by name: (module, operator).
        self._hidden = [settings.compiled_function] if settings.compiled_function else []

    def run(self) -> Graph:
        job, recording, scopes = self._job, self.recording, self.recording.scopes
        with isolated(job, self.executor.tensors, takes_sharded=not self.executor.is_real) as sandbox:
            self._holdings.measure_inputs(sandbox)
            try:
                if not (self._settings.device or self.executor.is_real) and self.executor.tensors.has_gpu_mesh:
                    raise NeedsCuda("its device mesh is of GPUs")
                # With a tensor that is really on a GPU, the pass is to start again as on CUDA.
                if self._settings.device or self.executor.is_real or self.executor.tensors.real_gpu is None:
                    self._record(sandbox)
            except Obstacle as obstacle:
                recording.stop(obstacle)
            except Exception as error:
                recording.stop(scopes.failure(error, sandbox.input_specs, self._stage))
            self._lifetimes.tf32 = recording.tf32.allowed()  # before the flags that the model set are put back
            self._holdings.measure_weights(sandbox)
            modules = job.modules(sandbox.modules, scopes)
        graph = Graph(job.tracer, modules, scopes.calls, recording.nodes[:], sandbox.input_specs, scopes.outputs)
        graph.notes, graph.lifetimes, graph.formulas = [*recording.notes.values()], self._lifetimes, recording.formulas
        self._lifetimes.differs_from_cpu = self._pretence is not None and self._pretence.differs_from_cpu
        self._note_rank(graph)
        self._report_escapes(graph)
        self.generation.describe(graph)
        return graph

    def _record(self, sandbox: Sandbox) -> None:
        job, recording, scopes = self._job, self.recording, self.recording.scopes
        if job.tree.offloaded and not self.executor.is_real:
            skip_loading(sandbox.modules)
        has_script = any_scripted(sandbox.modules)
        for index, (module, parent) in enumerate(zip(sandbox.modules, job.tree.parents) if has_script else ()):
            if is_scripted(module) and not (index and is_scripted(sandbox.modules[parent])):
                self._hidden += [(index, name) for name in expose_hidden_work(module)]
        if job.checkpointed:
            apply_checkpoints(sandbox.modules, job.checkpointed, sandbox.kwargs)
        if not self._settings.weight_values:
            replay_repeated_calls(job, sandbox.modules, recording, self.executor)
        job.attach(sandbox.modules, scopes)
        if not self.executor.is_real and (name := exact_type_test(sandbox.modules, sandbox.functions)):
            recording.note(NoteKind.MAY_DIFFER, f"{name}() tests for the exact type of a tensor")
        owners = scripted = None
        if recording.autograd:
            kind = PhasesOnly if self._settings.totals_only else NodeOwners
            scopes.listen(owners := kind(scopes, self.executor.adopt))
        if job.module_handles and not self._backward:
            scopes.listen(self._module_handles)
        elif job.module_handles and any(map(job.module_handle, range(len(sandbox.modules)))):
            recording.note(NoteKind.HANDLE_IS_FORWARD_ONLY)
        if self._pretence and job.tracer == "dispatch" and has_fast_path(sandbox.modules):
            scopes.listen(FastPath(recording, self.executor, sandbox.modules))
        if has_script:
            scripted = ScriptedOwners(scopes, sandbox.modules, job.tree.parents)
            if scripted.has_children:
                recording.note(NoteKind.SCRIPTED_CHILDREN)
        executor = reading_packed(self.executor, recording, sandbox.held)
        if sandbox.loose:
            executor = LooseReads(executor, sandbox.loose)
        may_meet_dtensors = dtensor_class() and (is_in_a_job() or self._is_sharded)
        parts = recording, executor, job.handles, Watch, owners, scripted
        recorder = DTensorRecorder(*parts) if may_meet_dtensors else Recorder(*parts)
        shards = self._among_ranks(sandbox, recorder)
        launches = triton.recording_launches(recorder)
        steps = self.generation.watching(self._generating_models(sandbox))
        with unfused() if scripted else nullcontext(), self._device(), launches, steps, shards, recorder.active():
            self._call_model(sandbox, owners if self._backward else None)
        if sandbox.loose:
            sandbox.held = executor.in_use(sandbox.held)
        if scripted:
            scripted.assume_called()

    @contextmanager
    def _among_ranks(self, sandbox: Sandbox, recorder: Recorder) -> Iterator[None]:
        with ExitStack() as stack:
            if is_in_a_job():
                replicas = follow_replicas(self._job.tree.objects, sandbox.modules, recorder, backward=self._backward)
                self._holdings.buckets = stack.enter_context(replicas)
                stack.enter_context(SYNCHRONISED_NORMS.applied(recorder))
            if sandbox.fsdp_states:
                stack.enter_context(fully_sharded(sandbox.fsdp_states, sandbox.modules, recorder))
            yield

    @property
    def _is_sharded(self) -> bool:
        return not self.executor.is_real and self.executor.tensors.is_sharded

    def _generating_models(self, sandbox: Sandbox) -> list[nn.Module]:
        """Spans divide the nodes of one forward pass, so they cannot be had where those are joined or replaced."""
        job = self._job
        if job.backward or job.tracer != "dispatch":
            return []
        models = generating_models(sandbox.modules)
        last = max(map(sandbox.modules.index, models), default=0)  # its ancestors are among those before it
        return [] if any(map(job.module_handle, range(last))) else models

    def _device(self) -> AbstractContextManager[None]:
        if self._pretence is not None:
            return as_on_cuda(self._pretence, self.recording)
        return nullcontext() if self.executor.is_real else until_cuda_is_asked_for(self.recording)

    def _call_model(self, sandbox: Sandbox, owners: NodeOwners | None) -> None:
        """With ``owners``, the backward pass follows."""
        job, recording, draws = self._job, self.recording, host_random_state()
        casts = job.autocast is not None and self._lifetimes.device == "cuda"
        with torch.autocast("cuda", job.autocast) if casts else nullcontext():
            if torch.is_autocast_enabled("cuda"):
                self._lifetimes.autocast = torch_name(torch.get_autocast_dtype("cuda"))
            output = sandbox.run()
            skipped_modules = len({call.module for call in recording.scopes.calls}) < len(sandbox.modules)
            if skipped_modules and host_random_state() != draws:
                recording.note(NoteKind.RANDOM_BRANCH, "a number from Python or NumPy")
            with no_function_modes():
                self._holdings.measure_outputs(output)
            loss = self._loss(output) if owners else None
        if owners is None or loss is None:
            self._lifetimes.events = recording.events()
            return
        del output
        self._holdings.watch_gradients(sandbox)
        self._differentiate(loss, owners)

    def _loss(self, output: Any) -> Tensor:
        self._stage, start = "loss=", len(self.recording.nodes)
        loss = scalar_loss(output, self._job.loss)
        if any(_PRODUCT.search(node.op.name) for node in self.recording.nodes[start:]):
            self.recording.note(NoteKind.PRODUCTS_IN_LOSS)
        return loss

    def _differentiate(self, loss: Tensor, owners: NodeOwners) -> None:
        """The backward pass. What it frees of the forward pass's tensors is what was saved for it."""
        recording, lifetimes = self.recording, self._lifetimes
        torch.clear_autocast_cache()  # under the caller's autocast, the cast weights would outlive the forward pass
        self._stage, start = "backward", len(recording.storages.log)
        owners.start_backward()
        with no_autocast():
            run_backward(loss)
        lifetimes.events, lifetimes.repeats = recording.events(), owners.repeated_calls()
        lifetimes.overwrites = recording.storages.overwrites() if lifetimes.device == "cuda" else {}
        for nbytes, _, node in lifetimes.events[start:]:
            if nbytes < 0 and node >= 0 and recording.nodes[node].phase == "forward":
                lifetimes.saved[node] = lifetimes.saved.get(node, 0) - nbytes

    def _note_rank(self, graph: Graph) -> None:
        if self._is_sharded:  # its mesh may be a fake one, outside any job
            graph.rank = rank_and_world() or (0, self.executor.tensors.ranks)
        elif self.recording.communicates:
            graph.rank = rank_and_world()
            if not is_sharded(self._job.tree.objects):
                graph.add_note(Note(NoteKind.OWN_COLLECTIVES))

    def _report_escapes(self, graph: Graph) -> None:
        """Code outside torch was handed a tensor's memory, and may have done any amount of work with it."""
        escapes = list(self.recording.escapes)
        for module, name in self._hidden:
            escapes += [(call, name) for call, made in enumerate(graph.calls) if call and made.module == module]
        for call, function in dict.fromkeys(escapes):
            if call in self._module_handles.covered:
                continue
            if function is not None:
                graph.nodes.append(Node(op := Op(function), call))
                if self.recording.detail:
                    own = (position for position, node in enumerate(self.recording.nodes) if node.call >= call)
                    self.recording.add_kernel(Kernel(op, (), ()), after=next(own, -1))
            else:
                graph.add_note(Note(NoteKind.MEMORY_ESCAPES, graph.calls[call].module))
