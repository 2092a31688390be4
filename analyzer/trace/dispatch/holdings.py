"""The memory that is there before a pass, and the gradients and the cache that it leaves."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from analyzer.graph import Gradient, Lifetimes
from analyzer.notes import NoteKind
from analyzer.trace.dispatch.activity import active_shares
from analyzer.trace.dispatch.caches import CacheMeter
from analyzer.trace.dispatch.weight_uses import storage_of
from analyzer.trace.isolation.sandbox import Sandbox
from analyzer.trace.job import Job
from analyzer.trace.recording import Recording
from analyzer.trace.scopes.tree import distinct_parameters
from analyzer.trace.tensors import (
    footprint,
    footprints,
    is_dense,
    parameters_among,
    spec_of,
    storages_of,
    tensors_in,
)
from analyzer.trace.torch_internals.dtensor import local_part, local_parts
from analyzer.trace.torch_internals.fsdp import padded_shards, parameters_of_state
from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.objects import PARAMETER_FLAG
from analyzer.trace.weights.listing import list_weights
from analyzer.trace.weights.packed import hidden_weights
from analyzer.trace.weights.quantized import stored_sizes
from analyzer.trace.weights.survey import notes_on_parameters


class Holdings:
    """Fills in those fields of ``lifetimes``."""

    def __init__(self, job: Job, recording: Recording, executor: Any, lifetimes: Lifetimes, backward: bool) -> None:
        self._job, self._recording, self._executor = job, recording, executor
        self._lifetimes, self._backward = lifetimes, backward
        self._gradients: GradientLog | None = None
        self.buckets: list[int] = []  # the bytes of those that DDP keeps for the gradients
        self._caches = CacheMeter(recording, lifetimes)

    def measure_inputs(self, sandbox: Sandbox) -> None:
        self._lifetimes.inputs = footprint(local_parts(sandbox.given))
        weights = map(storage_of, [tensor for tensor in sandbox.held if _is_parameter(tensor)])
        self._recording.weights = {id(storage): storage for storage in weights if storage is not None}
        self._caches.before(sandbox)
        devices = (local_part(tensor).device.type for tensor in (*sandbox.held[:1], *sandbox.held[-1:], *sandbox.given))
        self._lifetimes.device = next((device for device in devices if device not in ("cpu", "meta")), "cpu")
        if self._executor.is_on_gpu or self._lifetimes.device == "cuda":
            self._lifetimes.device, self._lifetimes.resident = "cuda", _resident("inputs", sandbox.given)
        # The model may replace what a cache holds, and that frees memory.
        if inner := [tensor for tensor in sandbox.release_inner_inputs() if is_dense(tensor)]:
            self._executor.tensors.release(inner)
            for tensor in inner:
                for storage in storages_of(tensor)[:1]:
                    self._recording.storages.number(storage, frees=footprint([tensor]))

    def watch_gradients(self, sandbox: Sandbox) -> None:
        """Before the backward pass."""
        if self._lifetimes.device == "cuda":
            with no_function_modes():
                parameters = distinct_parameters(self._job.tree, sandbox.modules)
                # FSDP gives the gradients to the shards, and a module may hold its gathered weights at this point.
                shards = [item.sharded_param for state in sandbox.fsdp_states for item in parameters_of_state(state)]
                watched = {id(tensor): tensor for tensor in (*self._twins(parameters).values(), *shards)}
                self._gradients = GradientLog(list(watched.values()), self._recording)

    def _twins(self, parameters: list[tuple[int, str, Tensor]]) -> dict[int, Tensor]:
        """By the id of what each module holds. A lazy layer holds a parameter that is not yet its twin."""
        return {id(p): self._executor.adopt(p) if type(p) is nn.Parameter else p for _, _, p in parameters}

    def measure_outputs(self, output: Any) -> None:
        tensors, tracker = list(tensors_in(output, objects=True)), self._recording.storages
        self._lifetimes.outputs = footprint(tensors, whole=tracker)
        made = (storage for tensor in tensors for storage in storages_of(tensor) if storage in tracker)
        self._lifetimes.returned = list(map(tracker.number, made))
        self._caches.after(output, tensors)

    def measure_cache(self, cache: Any) -> None:
        """For one that the call makes and may drop before it returns, at its largest."""
        with no_function_modes():
            self._caches.see_inner(cache)

    def measure_weights(self, sandbox: Sandbox) -> None:
        lifetimes, modules, tree = self._lifetimes, sandbox.modules, self._job.tree
        parameters = distinct_parameters(tree, modules)
        held = self._twins(parameters)
        twins = list(held.values())
        others = [tensor for tensor in sandbox.held if id(tensor) not in held]
        if parameters_among(others):
            # The pass may have put new parameters in place of registered ones, as accelerate's hooks do.
            replaced = {id(self._executor.adopt(p)) for p in self._job.model.parameters()}
            others = [tensor for tensor in others if id(tensor) not in replaced]
        if tree.offloaded:
            self._recording.note(NoteKind.OFFLOADED_WEIGHTS)
            if any(place.store is None for place in tree.offloaded.values()):
                self._recording.note(NoteKind.UNTIED_ON_DISK)
        named_hidden = list(hidden_weights(tree.objects))
        hidden = [tensor for _, _, tensor in named_hidden]
        if self._recording.obstacle is None:
            lifetimes.active = active_shares(self._job, self._recording, modules, parameters, named_hidden)
        weights = {storage for tensor in twins for storage in storages_of(tensor)} if others else set()
        outsiders = self._executor.tensors.outsiders if self._executor.is_on_gpu else []
        # A layer may also hold its weight under another name, as bitsandbytes' do.
        buffers = [tensor for tensor in (*others, *outsiders) if weights.isdisjoint(storages_of(tensor))]
        sizes = stored_sizes([*twins, *hidden, *padded_shards(sandbox.fsdp_states)])
        lifetimes.params, lifetimes.buffers = sum(sizes), footprint(buffers) + sum(self.buckets)
        if lifetimes.device == "cuda":
            lifetimes.resident[:0] = (*(("parameters", nbytes) for nbytes in sizes), *_resident("buffers", buffers))
            lifetimes.resident += [("buffers", nbytes) for nbytes in self.buckets]
        for note in notes_on_parameters(modules, twins, others):
            self._recording.notes.setdefault(note.kind, note)
        if self._backward:
            trained = [p for p in twins if p.is_leaf and p.grad is not None]
            lifetimes.trained = list(map(spec_of, local_parts(trained)))
            padded = self._recording.storages if sandbox.fsdp_states else ()  # FSDP's lie in buffers, with gaps
            lifetimes.gradients = footprint(local_parts([p.grad for p in trained]), whole=padded)
            lifetimes.stored = self._gradients.of(trained) if self._gradients else []
        if lifetimes.device == "cuda":
            places = self._gradients.places(trained) if self._gradients else {}
            lifetimes.weights = list_weights(modules, held, named_hidden, places)


def _is_parameter(tensor: Tensor) -> bool:
    """Torch's own test is slow."""
    return issubclass(type(tensor), nn.Parameter) or getattr(tensor, PARAMETER_FLAG, False)


def _resident(kind: str, tensors: list[Tensor]) -> list[tuple[str, int]]:
    return [(kind, nbytes) for nbytes in footprints(tensors)]


class GradientLog:
    """Notes when each parameter's gradient is stored, and in which storage."""

    def __init__(self, parameters: list[Tensor], recording: Recording) -> None:
        self._storages = recording.storages
        self._found: dict[int, Gradient] = {}
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf:
                parameter.register_post_accumulate_grad_hook(self._note)

    def _note(self, parameter: Any) -> None:
        if id(parameter) not in self._found:
            number = self._storages.number(storages_of(parameter.grad)[0])
            self._found[id(parameter)] = Gradient(spec_of(local_part(parameter)), number, len(self._storages.log))

    def of(self, trained: list[Tensor]) -> list[Gradient]:
        return [self._found[id(parameter)] for parameter in trained if id(parameter) in self._found]

    def places(self, trained: list[Tensor]) -> dict[int, int]:
        """By the id of a parameter, its place in what ``of`` gives."""
        return {key: place for place, key in enumerate(key for key in map(id, trained) if key in self._found)}
