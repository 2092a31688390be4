"""``isolated()``: a throwaway copy of a model and its inputs, to run while all else is watched and then put back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from analyzer.errors import AnalysisError
from analyzer.trace.callables.subject import Subject
from analyzer.trace.interrupts import guarded_interrupts, raise_pending
from analyzer.trace.isolation.callables import CallableCopier
from analyzer.trace.isolation.copying import Copier
from analyzer.trace.isolation.process import process_restored, uncompiled
from analyzer.trace.isolation.progress_bars import quiet_pipelines
from analyzer.trace.isolation.snapshot import Snapshot
from analyzer.trace.isolation.strays import Strays
from analyzer.trace.job import Job
from analyzer.trace.tensors import spec_of, swap
from analyzer.trace.torch_internals import objects
from analyzer.trace.torch_internals.modes import no_function_modes

_FABRIC, _FABRIC_HOOK = "_FabricModule", "_register_backward_hook"  # of Lightning


class Tensors(Protocol):
    """What a sandbox's tensors are: stand-ins, or real ones."""

    used_rng: bool  # whether the run may have drawn from torch's generators

    def twin(self, tensor: Tensor, is_input: bool) -> Tensor:
        """The tensor to use in place of one of the user's."""

    def originals(self) -> list[Tensor]:
        """The user's tensors that have a twin."""

    def back_up(self, tensor: Tensor) -> None:
        """The run may write to this tensor, which has no twin."""

    def close(self) -> None:
        """Undo the run's writes to the user's memory, and let go of all tensors."""


@contextmanager
def isolated(job: Job, tensors: Tensors, *, compiles: bool = False, takes_sharded: bool = False) -> Iterator[Sandbox]:
    """Every tracer and every measured pass runs the model inside this. Only torch.export needs the compiler on."""
    with guarded_interrupts(), process_restored(lambda: tensors.used_rng), nullcontext() if compiles else uncompiled():
        with no_function_modes():
            subject = job.subject
            copier = CallableCopier(tensors.twin, subject.reach) if subject else Copier(tensors.twin)
            copier.takes_sharded = takes_sharded
            sandbox = Sandbox(job, copier)
            # The copy keeps most changes from the originals, but a registry or a global can lead back to them.
            originals = Snapshot(*copier.originals(), backs_up_others=subject is not None)
            watch = _watching(subject, copier, tensors)
            del copier  # it holds the inputs, which the model must be able to free
            for tensor in originals.bystanders:
                tensors.back_up(tensor)
        try:
            raise_pending()
            with watch, quiet_pipelines() if subject else nullcontext():
                yield sandbox
        finally:
            # A root's own forward is its callable. The scope around it is ours, and leads back to the originals.
            forward = vars(sandbox.modules[0]).get("forward")
            ran = [*sandbox.modules, getattr(forward, "own", forward)]
            sandbox.close()
            with no_function_modes():
                tensors.close()
                originals.restore(ran)


def _watching(subject: Subject | None, copier: Any, tensors: Tensors) -> AbstractContextManager[None]:
    """Only a callable is watched for strays. What a module calls outside itself is no part of it."""
    return Strays(subject, copier, tensors.back_up).watched(tensors.originals) if subject else nullcontext()


class Sandbox:
    """``modules`` are the copies of ``job.tree.objects``. ``held`` are the tensors in them, ``given`` in the inputs."""

    def __init__(self, job: Job, copier: Copier) -> None:
        try:
            self.modules: list[nn.Module] = copier.copy_model(job.tree.objects)
            self.held, self.loose = copier.tensors[:], copier.loose_tensors()
            self.args, self.kwargs = copier.copy_inputs((job.args, job.kwargs))
        except AnalysisError:
            raise
        except Exception as error:
            raise AnalysisError(
                f"the model and its inputs are run as a copy, and making that failed: {type(error).__name__}: {error}"
            ) from error
        self.given, self.functions = copier.tensors[len(self.held) :], copier.functions
        self.input_specs = tuple(map(spec_of, self.given))
        self._method, self._all_modules = job.method, copier.modules
        self.fsdp_states = copier.fsdp_states
        _unwrap(copier.modules)

    def run(self) -> Any:
        root = self.modules[0]
        return (getattr(root, self._method) if self._method else root)(*self.args, **self.kwargs)

    def release_inner_inputs(self) -> list[Tensor]:
        """Stop holding the inputs that lie inside a container or object, so that the model can free them."""
        direct = {id(value) for value in (*self.args, *self.kwargs.values())}
        given, self.given = self.given, []
        return [tensor for tensor in given if id(tensor) not in direct and not tensor.requires_grad]

    def close(self) -> None:
        """Break the cycles through the scopes, so that memory is freed now and not at some later collection."""
        for module in self._all_modules:
            module.__dict__[objects.CALL_OVERRIDE] = module.__dict__["forward"] = None


def _unwrap(modules: list[nn.Module]) -> None:
    """Make wrappers that spread, synchronise or compile a module simply call it."""
    optimized = getattr(objects.compiler(), "OptimizedModule", ())
    spreading = (nn.DataParallel, DistributedDataParallel)
    special = (spreading, optimized, nn.RNNBase)
    classes = {
        cls
        for cls in set(map(type, modules))
        if issubclass(cls, special) or objects.is_replicated_class(cls) or cls.__name__ == _FABRIC
    }
    for module in modules if classes else ():
        if type(module) in classes:
            objects.drop_replicating_hooks(module)
        if type(module).__name__ == _FABRIC:  # its hook insists that the backward pass is started by Fabric
            module.__dict__[_FABRIC_HOOK] = lambda tensor: tensor
        elif isinstance(module, spreading):
            module.__dict__["forward"] = _call_child(module.module, getattr(module, "device_ids", None))
        elif isinstance(module, optimized):
            module.__dict__["forward"] = _call_child(objects.compiled_child(module), None)
        elif isinstance(module, nn.RNNBase):
            module.__dict__["flatten_parameters"] = lambda: None


def _call_child(child: nn.Module, devices: list | None) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if devices:  # on a GPU the parallel wrappers also move the inputs to it
            args, kwargs = swap((args, kwargs), torch.Tensor, lambda tensor: tensor.to(devices[0]))
        return child(*args, **kwargs)

    return forward
