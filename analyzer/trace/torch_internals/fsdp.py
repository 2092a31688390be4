"""The state of ``fully_shard``: what of it a copy takes, and how the copy is started afresh."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.trace.torch_internals.dtensor import with_dtype

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_STATE, _GROUP, _PARAMETER = "FSDPState", "FSDPParamGroup", "FSDPParam"
# The steps of a group of parameters in which it runs operators.
STEPS = ("unshard", "wait_for_unshard", "reshard", "post_backward")


def _module(name: str) -> Any:
    return sys.modules.get(f"{_PACKAGE}._fsdp_{name}")


def kind_of_state(cls: type) -> str | None:
    """For the classes whose objects belong to one model. The rest describe meshes and policies, and can be shared."""
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith(_PACKAGE))
    return next((name for name in names if name in (_STATE, _GROUP, _PARAMETER, "ParamModuleInfo")), None)


def is_fsdp2_class(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get(_PACKAGE), "FSDPModule", ()))


def lasting_attributes(item: Any) -> dict[str, Any]:
    """The object's attributes as they are before its first step: without streams, buffers or gathered weights."""
    kind, attributes = kind_of_state(type(item)), dict(vars(item))
    if kind == _STATE:
        fresh = vars(type(item)())
        kept_for_a_step = ("_is_root", "_state_ctx", "_comm_ctx", "_training_state")
        attributes |= {name: fresh[name] for name in kept_for_a_step}
    elif kind == _GROUP:
        in_flight = "_all_gather_result _post_reduce_event _reshard_after_forward_event _partial_reduce_output"
        attributes |= dict.fromkeys([*in_flight.split(), "_all_reduce_state", "_all_reduce_hook_stream"])
        attributes |= {
            "comm_ctx": _module("param_group").FSDPCommContext(),
            "_training_state": _module("common").TrainingState.IDLE,
            "_sharded_state": _module("param").ShardedState.SHARDED,
            "_post_forward_indices": [],
            "_all_gather_output": None,
            "_reset_sharded_params": True,  # or it would look at the shards' addresses
            "_register_state_dict_hooks": lambda: None,  # a copy of a module shares those tables with the original
            "reduce_grads": True,  # a training step is a whole one, even if it is analysed between two micro-batches
            "all_reduce_grads": True,
        }
    elif kind == _PARAMETER:
        for name in ("_unsharded_param", "_sharded_post_forward_param", "_sharded_post_forward_param_data"):
            attributes.pop(name, None)
        attributes |= dict.fromkeys(("unsharded_accumulated_grad", "grad_offload_event", "_sharded_param_data"))
        attributes |= {"all_gather_outputs": [], "sharded_state": _module("param").ShardedState.SHARDED}
        attributes["sharded_param"] = shard_of(item)
    return attributes


def state_of(module: nn.Module) -> Any:
    """For one of the user's modules; None unless ``fully_shard`` was called on it."""
    return _module("state")._get_module_fsdp_state(module) if _module("state") else None


def modules_of(state: Any) -> Sequence[nn.Module]:
    return state._modules


def groups_of(state: Any) -> list[Any]:
    groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    return [group for group in groups if group is not None]


def parameters_of_state(state: Any) -> list[Any]:
    return [parameter for group in groups_of(state) for parameter in group.fsdp_params]


def replicas_of(parameter: Any) -> int:
    """The ranks of the mesh that ``fully_shard`` was given."""
    return parameter.mesh_info.mesh.size()


def registered(parameter: Any) -> Tensor:
    """What the module holds now. Between a forward pass and its backward pass, that may be the gathered weight."""
    return getattr(parameter._module_info.module, parameter._module_info.param_name)


def shard_of(parameter: Any) -> Tensor:
    """Until the first step, FSDP has not seen a shard that the user put in the place of its own."""
    is_sharded = parameter.sharded_state is _module("param").ShardedState.SHARDED
    return registered(parameter) if is_sharded else parameter.sharded_param


def gathered(parameter: Any) -> Tensor | None:
    return getattr(parameter, "_unsharded_param", None)


def gathered_shape(parameter: Any) -> tuple[int, ...]:
    """Under tensor parallelism, that of this rank's part."""
    return tuple(parameter._orig_size)


def gathers_another_form(parameter: Any) -> bool:
    """As float8 training does, whose weights are a tensor subclass with an all-gather of its own."""
    return hasattr(shard_of(parameter)._local_tensor, "fsdp_pre_all_gather")


def start_afresh(state: Any, device: torch.device, padded: Callable[[Tensor, int], Tensor]) -> None:
    """For a copy. ``device`` is a CPU, so it has no streams. ``padded`` gives a shard's memory, flat and so long."""
    for module in state._modules:
        sys.modules["torch.distributed._composable_state"]._insert_module_state(module, state)
    state._device, state._device_handle = device, torch.cpu
    getattr(state, "_modules_to_run_forward", set()).clear()
    collectives = _module("collectives")
    for group in groups_of(state):
        group.device, group.device_handle = device, torch.cpu
        if hasattr(collectives, "DefaultAllGather"):  # others take their buffers from the process group
            group._all_gather_comm = collectives.DefaultAllGather()
            group._reduce_scatter_comm = collectives.DefaultReduceScatter()
        for parameter in group.fsdp_params:
            local, parameter.device, parameter.pin_memory = parameter.sharded_param._local_tensor, device, False
            parameter._sharded_param_data = padded(local, parameter.padded_sharded_param_size.numel())
            parameter._sharding_spec = parameter.sharded_param._spec
            if (spec := vars(parameter).get("_tp_spec")) is not None:
                parameter._tp_spec = with_dtype(spec, local.dtype)


def padded_shards(states: Sequence[Any]) -> list[Tensor]:
    """Of copies that were started afresh."""
    held = (parameter._sharded_param_data for state in states for parameter in parameters_of_state(state))
    return [tensor for tensor in held if tensor is not None]


def register_shards(states: Sequence[Any]) -> None:
    """Have the modules hold their shards again."""
    for parameter in (parameter for state in states for parameter in parameters_of_state(state)):
        parameter._setattr_on_modules(parameter.sharded_param)


def body_of_compiled_copy(name: str, kwargs: dict[str, Any]) -> Callable[..., None] | None:
    """A newer torch has compiled the copy of gradients into their buffer, and it does not run on meta."""
    is_plain_copy = name == "fsdp::chunk_cat_mixed_dtype" and not any(kwargs.get("num_leading_dims") or ())
    return _copy_gradients if is_plain_copy else None


def _copy_gradients(tensors: list[Tensor], dim: int, num_chunks: int, *, out: Tensor, **_: Any) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        tensors = [tensor.to(out.dtype) for tensor in tensors]
    torch._chunk_cat(tensors, dim, num_chunks, out=out)


def resizing_functions() -> Iterator[tuple[Any, str, bool]]:
    """Each with whether it allocates. They resize a tensor's storage, which the dispatcher does not see."""
    for owner in filter(None, (_module("param"), _module("param_group"))):
        yield from ((owner, "alloc_storage", True), (owner, "free_storage", False))
