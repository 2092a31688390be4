"""Which sharded models a copy can keep from harm, and the refusal of the rest."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from analyzer.errors import AnalysisError
from analyzer.trace.plain_objects import cached_by_class
from analyzer.trace.torch_internals import fsdp
from analyzer.trace.torch_internals.dtensor import dtensor_class
from analyzer.trace.torch_internals.objects import SHARDING_PACKAGES, is_replicated_class, own_tensors, parameters_of
from analyzer.trace.torch_internals.process_groups import is_in_a_job


def is_sharded(modules: Sequence[nn.Module]) -> bool:
    """Whether any of these is under FSDP, tensor parallelism or DDP."""
    return is_in_a_job() and any(
        is_sharded_class(cls) or issubclass(cls, DistributedDataParallel) or is_replicated_class(cls)
        for cls in _classes_in(modules)
    )


def ranks_in_a_replica(modules: Sequence[nn.Module]) -> int:
    """Those that work on the same inputs: the ranks among which a weight is divided by other means than FSDP."""
    states = filter(None, map(fsdp.state_of, modules))
    parameters = [parameter for state in states for parameter in fsdp.parameters_of_state(state)]
    sizes = [fsdp.shard_of(parameter).device_mesh.size() // fsdp.replicas_of(parameter) for parameter in parameters]
    managed = {id(fsdp.registered(parameter)) for parameter in parameters}
    others = (weight for module in modules for weight in parameters_of(module).values() if id(weight) not in managed)
    sizes += [weight.device_mesh.size() for weight in others if isinstance(weight, dtensor_class())]
    return max(sizes, default=1)


@cached_by_class
def is_sharded_class(cls: type) -> bool:
    """For a module or a tensor."""
    return any(base.__module__.startswith(SHARDING_PACKAGES) for base in cls.__mro__)


def refuse_sharded(modules: Sequence[nn.Module]) -> None:
    for cls in filter(is_sharded_class, _classes_in(modules)):
        refuse_sharded_class(cls, on_stand_ins=False)


def refuse_sharded_class(cls: type, *, on_stand_ins: bool) -> None:
    """The dispatch tracer takes DTensor and ``fully_shard``, since on its stand-ins nothing is sent."""
    if not (issubclass(cls, dtensor_class()) or fsdp.is_fsdp2_class(cls)):
        raise AnalysisError(
            f"this sharded model has a {cls.__name__}, which cannot be analysed. Only fully_shard (FSDP2), DTensor and "
            "DDP can. Analyse the model before it is wrapped, or give estimate() a Parallel; meta weights will do"
        )
    if not on_stand_ins:
        raise AnalysisError(
            f"a sharded model, such as this one with its {cls.__name__}, cannot be run for real or by the jit and fx "
            "tracers, since that would send to the other ranks. Use analyze() with its default tracer, or estimate()"
        )


def _classes_in(modules: Sequence[nn.Module]) -> set[type]:
    return {type(item) for module in modules for item in (module, *dict(own_tensors(module)).values())}
