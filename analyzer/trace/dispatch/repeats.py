"""Trace a denoiser once for all the steps in which it must do the same. The graph is that of tracing each step.

A remembered call would miss a function that is patched in mid-run. So only a pipeline of diffusers' own is replayed,
with no callback or other code of the user's that could run between its steps. There a call repeats an earlier one if
its inputs are alike, the denoiser's state is unchanged, and it looks at no values. The scheduler always runs.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from analyzer.trace.callables.code import home_of
from analyzer.trace.dispatch.replay import Mark, NotReplayable, Replay
from analyzer.trace.isolation.process import current_settings, host_random_state
from analyzer.trace.isolation.snapshot import Snapshot
from analyzer.trace.job import Job
from analyzer.trace.plain_objects import CONSTANTS
from analyzer.trace.recording import Recording
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.tensors import ATOMS, tensors_in
from analyzer.trace.torch_internals.objects import CALL_OVERRIDE, STANDARD_ATTRIBUTES, has_hooks

_LIBRARIES = {"torch", "diffusers", "peft", "numpy", "builtins", "collections"}
_SCOPE = ("forward", CALL_OVERRIDE)  # what a scope sets on a module
_TIMESTEP = "timestep"  # the argument that marks a denoiser, and the one whose value may differ between equal calls
_MOST_KEPT = 8  # replays of one denoiser


def replay_repeated_calls(job: Job, modules: Sequence[nn.Module], recording: Recording, executor: Any) -> None:
    """For the sandbox's copies, before they are given their scopes. Only a forward pass on stand-ins is replayed."""
    if executor.is_real or recording.autograd or job.module_handles or job.tracer != "dispatch":
        return
    if not _is_libraries_pipeline(job):
        return
    model_class = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    inside: set[int] = set()  # a UNet's transformers take a timestep too
    for module in modules:
        if id(module) in inside or not isinstance(module, model_class) or "forward" in vars(module):
            continue
        if _TIMESTEP in (names := list(inspect.signature(module.forward).parameters)):
            forward = functools.partial(_Denoiser(module, names, recording, executor).forward)
            module.__dict__["forward"] = functools.update_wrapper(forward, module.forward)
            inside.update(map(id, module.modules()))


def _is_libraries_pipeline(job: Job) -> bool:
    pipeline = getattr(job.subject and job.subject.function, "__self__", None)
    if job.subject is None or not home_of(type(pipeline)).startswith("diffusers.pipelines."):
        return False
    scheduler = type(getattr(pipeline, "scheduler", None))
    methods = [item for cls in (type(pipeline), scheduler) for item in vars(cls).values() if type(item) is FunctionType]
    has_callback = any(map(callable, (*job.args, *job.kwargs.values())))
    return not has_callback and not job.subject.reach.functions and _are_libraries((scheduler, *methods))


def _are_libraries(code: Iterable[Any]) -> bool:
    """For classes and functions."""
    return {home_of(item).partition(".")[0] for item in code} <= _LIBRARIES


class _Denoiser:
    def __init__(self, module: nn.Module, names: Sequence[str], recording: Recording, executor: Any) -> None:
        self._module, self._forward, self._names = module, module.forward, names
        self._recording, self._executor = recording, executor
        self._has_run = False  # the first call also fills caches, and numbers the weights' storages
        self._state: _State | None = None
        self._replays: dict[Hashable, Replay] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        key = None
        if self._has_run:
            with suppress(NotReplayable):
                key = self._key({**dict(zip(self._names, args)), **kwargs})
        self._has_run = True
        if key is None:
            return self._forward(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if key in self._replays:
            return self._replays[key].run(inputs)
        start, before = Mark.of(self._recording, inputs), self._side_effects(inputs)
        output = self._forward(*args, **kwargs)
        if self._side_effects(inputs) == before and not self._has_changed() and len(self._replays) < _MOST_KEPT:
            with suppress(NotReplayable):
                self._replays[key] = Replay(self._recording, start, output)
        return output

    def _key(self, arguments: dict[str, Any]) -> Hashable:
        """Equal for two calls that do the same."""
        if self._has_changed():
            self._state, self._replays = _State(self._module), {}
        if not (self._state and self._state.is_libraries) or has_hooks(vars(self._module)):
            raise NotReplayable
        storages: dict[int, int] = {}
        described = [(name, _described(item, storages, name == _TIMESTEP)) for name, item in arguments.items()]
        return *described, current_settings()

    def _has_changed(self) -> bool:
        return self._state is None or self._state.has_changed()

    def _side_effects(self, inputs: list[StandIn]) -> tuple:
        """What a replay would not do. If a call changes any of this, it has to run each time."""
        given = [(tensor.standin_layout, id(tensor.standin_storage), tensor.standin_storage.value) for tensor in inputs]
        return given, self._executor.value_reads, len(self._recording.escapes), host_random_state()


class _State:
    """All that a model holds, as it is now. A pipeline may change that between steps, and so may the model."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        own = (vars(module).items() for module in modules)
        held = [item for items in own for name, item in items if name not in STANDARD_ATTRIBUTES and name not in _SCOPE]
        held = [item for item in held if type(item) not in CONSTANTS]
        self._snapshot = Snapshot(modules, [], held)
        self._tensors = [x for x in (*model.parameters(), *model.buffers(), *tensors_in(held)) if type(x) is StandIn]
        self._layouts = list(self._read_layouts())
        classes = set(map(type, (*modules, *held)))
        methods = [
            getattr(cls, name, None) for cls in classes for name in ("forward", "__call__")
        ]  # people patch these
        functions = [item for item in (*methods, *held) if type(item) in (FunctionType, MethodType)]
        self.is_libraries = _are_libraries((*classes, *functions)) and all(map(_runs_only_its_class, modules[1:]))

    def has_changed(self) -> bool:
        return bool(self._snapshot.changes()) or self._layouts != list(self._read_layouts())

    def _read_layouts(self) -> Iterator[tuple]:
        return ((tensor.standin_layout, tensor.standin_storage.value) for tensor in self._tensors)


def _runs_only_its_class(module: nn.Module) -> bool:
    return not has_hooks(vars(module)) and getattr(vars(module).get("forward"), "own", True) is None


def _described(value: Any, storages: dict[int, int], is_timestep: bool) -> tuple:
    """``storages`` numbers those that were met, so that it shows which tensors share one."""
    cls = type(value)
    if cls is StandIn:
        layout, storage = value.standin_layout, value.standin_storage
        # A timestep is often a view of the schedule. Other inputs' values may make a mask, for effective_macs.
        contents = storage.value is None if is_timestep else (layout.offset, storage.value)
        return layout.spec, layout.strides, layout.device, storages.setdefault(id(storage), len(storages)), contents
    if cls in ATOMS or cls in (torch.dtype, torch.Size):
        return cls, value
    if cls in (tuple, list, dict):
        items = value.items() if cls is dict else enumerate(value)
        return cls, *((key, _described(item, storages, is_timestep)) for key, item in items)
    raise NotReplayable
