"""Process groups as the dispatcher passes them, and the state of DistributedDataParallel."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from analyzer.trace.torch_internals.objects import is_replicated_class

# Every operator of these may talk to other processes.
NAMESPACES = ("c10d::", "_c10d_functional::", "_c10d_functional_autograd::", "_dtensor::shard_dim", "symm_mem::")
WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
_MIB = 2**20


def is_in_a_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if is_in_a_job() else None


def size_of_group(arguments: dict[str, Any]) -> int:
    """From a collective's arguments by name; 0 if they name no group."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return 0 if group is None else group.size()


def finished_work() -> Any:
    """What a ``c10d`` operator returns to be waited for."""
    c10d: Any = torch._C._distributed_c10d
    if hasattr(c10d, "FakeWork"):
        return c10d.FakeWork().boxed()
    return c10d.FakeProcessGroup(0, 1).barrier(c10d.BarrierOptions()).boxed()  # an older torch has it without a name


def with_meta_kernel(func: Any) -> Any:
    """The differentiable forms of the functional collectives only call the plain ones."""
    is_differentiable = func.namespace == "_c10d_functional_autograd"
    return getattr(torch.ops._c10d_functional, func._opname).default if is_differentiable else func


class Replication(NamedTuple):
    """How DDP keeps a module the same on every rank."""

    group_size: int
    bucket_bytes: tuple[int, int]  # at which the first bucket of gradients is full, and each later one
    gradients_are_buckets: bool = False
    broadcasts_buffers: bool = True
    has_hook: bool = False  # which may send something else than the gradients
    finds_unused: bool = False  # the ranks then tell each other which parameters got a gradient
    ignored: frozenset[int] = frozenset()  # the ids of parameters and buffers


def replication_of(module: nn.Module) -> Replication | None:
    """For a DistributedDataParallel, or a module under ``replicate()``."""
    if isinstance(module, DistributedDataParallel):
        named: list[tuple[str, Tensor]] = [*module.module.named_parameters(), *module.module.named_buffers()]
        ignored = frozenset(id(tensor) for name, tensor in named if name in module.parameters_to_ignore)
        return _of_wrapper(module)._replace(ignored=ignored)
    if not is_replicated_class(type(module)):
        return None
    state = sys.modules["torch.distributed._composable.replicate"].replicate.state(module)
    if state.has_initialized:
        held = set(map(id, state._param_list))
        found = _of_wrapper(state._ddp)._replace(ignored=frozenset(map(id, module.parameters())) - held)
    else:
        options = state._init_kwargs
        mesh, cap = options.get("device_mesh"), options.get("bucket_cap_mb")
        left_out = (tensor for child in state._init_args[1] for tensor in child.parameters())
        found = Replication(
            mesh.size() if mesh is not None else dist.get_world_size(options.get("process_group")),
            (_MIB, 25 * _MIB) if cap is None else (int(cap * _MIB),) * 2,
            options.get("gradient_as_bucket_view", False),
            has_hook=bool(state._comm_hook_args),
            finds_unused=options.get("find_unused_parameters", False) and not options.get("static_graph", False),
            ignored=frozenset(map(id, left_out)),
        )
    return found._replace(broadcasts_buffers=False)


def _of_wrapper(ddp: Any) -> Replication:
    cap = ddp.bucket_bytes_cap
    return Replication(
        ddp.process_group.size(),
        (_MIB if getattr(ddp, "bucket_bytes_cap_default", True) else cap, cap),
        ddp.gradient_as_bucket_view,
        getattr(ddp, "forward_sync_buffers", ddp.broadcast_buffers),
        bool(ddp._comm_hooks),
        ddp.find_unused_parameters and not ddp.static_graph,
    )
