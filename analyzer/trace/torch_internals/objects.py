"""The insides of tensors and modules, and torch's global tables."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.fx._pytree import tree_flatten_spec

from analyzer.trace.torch_internals.modes import no_dispatch_modes, no_function_modes, no_python_dispatch

__all__ = ["suggest_memory_format", "tree_flatten_spec"]

# Tensors

PARAMETER_FLAG = "_is_param"  # what isinstance(tensor, nn.Parameter) reads on a subclass
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
GET_DATA, SET_DATA = _C.TensorBase.data.__get__, _C.TensorBase.data.__set__
GET_REQUIRES_GRAD, GET_SHAPE = _C.TensorBase.requires_grad.__get__, _C.TensorBase.shape.__get__
GET_IS_CUDA = _C.TensorBase.is_cuda.__get__
make_wrapper, make_subclass = Tensor._make_wrapper_subclass, Tensor._make_subclass
forbid_data_pointer = _C._set_throw_on_mutable_data_ptr
is_transformed, untransformed = _C._functorch.is_functorch_wrapped_tensor, _C._functorch.get_unwrapped
generator_id = attrgetter("_cdata")  # the dispatcher hands out a new Python object for a generator each time


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The values, and then the indices."""
    with no_python_dispatch():
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def nested_shapes(tensor: Any) -> tuple[tuple[int, ...], ...]:
    """The shape of each item of a nested tensor."""
    if tensor.layout != torch.jagged:
        with no_python_dispatch():
            return tuple(map(tuple, tensor._nested_tensor_size().tolist())) if tensor.size(0) else ()
    if tensor._offsets.is_meta:  # the dummy that torch passes along to have a jagged tensor made
        return ()
    with no_dispatch_modes():
        ends, given = tensor._offsets.tolist(), None if tensor._lengths is None else tensor._lengths.tolist()
    item, axis = tuple(tensor._values.shape), tensor._ragged_idx - 1
    lengths = given or [end - start for start, end in itertools.pairwise(ends)]
    return tuple((*item[:axis], length, *item[axis + 1 :]) for length in lengths)


def packed_tensors(packed: Any) -> list[tuple[str, Tensor]]:
    """The weights and biases inside a quantized layer's packed parameters, with names that start with those words."""
    with no_python_dispatch(), no_function_modes():
        kind = packed._type().name()
        if kind == "CellParamsBase":  # of a recurrent layer
            _, tensors, _, _, linears = packed.__getstate__()[0]
            pairs = [dict(packed_tensors(linear)) for linear in linears]
            found = [pair.get(name) for name in ("weight", "bias") for pair in pairs] or tensors[:4]
            names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            return [(name, tensor) for name, tensor in zip(names, found) if tensor is not None]
        if packed._has_method("unpack"):
            found = [packed.unpack()] if kind == "EmbeddingPackedParamsBase" else packed.unpack()[:2]
        elif kind == "LinearPackedParamsBase":
            found = packed.__getstate__()[0][:2]
        else:
            return []
        return [(name, tensor) for name, tensor in zip(("weight", "bias"), found) if isinstance(tensor, Tensor)]


def unpack(packed: Any) -> tuple[Any, Any]:
    """The weight and bias, as a handle is to see them. A recurrent cell has two weights."""
    parts = dict(packed_tensors(packed))
    weights = [tensor for name, tensor in parts.items() if name.startswith("weight_")]
    return weights or parts.get("weight"), parts.get("bias")


# Modules

parameters_of, buffers_of, children_of = attrgetter("_parameters"), attrgetter("_buffers"), attrgetter("_modules")
call_with_hooks, compiled_child = attrgetter("_call_impl"), attrgetter("_orig_mod")
class_name = methodcaller("_get_name")  # as print(model) shows it
INPUT_SPEC = "_in_spec"  # how an exported module flattens its arguments
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
NON_PERSISTENT = "_non_persistent_buffers_set"
CALL_OVERRIDE = "_compiled_call_impl"  # if set, Module.__call__ runs it in place of the hooks and forward
CALL_WITH_HOOKS = "_call_impl"  # what Module.__call__ runs otherwise
EXPORT_GUARDS = "_guards_fn"  # a child that torch.export adds, which is no part of the model
STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))
HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "hooks" in name)
CALL_HOOK_TABLES = tuple(name for name in HOOK_TABLES if "state_dict" not in name)
_call_hooks = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REPLICATE = "torch.distributed._composable.replicate"
_global = nn.modules.module
# Packages whose objects stand for something outside themselves, so that a copy would not be the same thing.
UNCOPIED_PACKAGES = ("torch.fx", "torch._", "torch.distributed.", "torch.export", "torch.utils._")
SHARDING_PACKAGES = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._shard")


def has_hooks(attributes: dict[str, Any]) -> bool:
    """Whether a call of the module with these attributes runs more than its ``forward``."""
    return any(_call_hooks(attributes)) or bool(_global._global_forward_hooks or _global._global_forward_pre_hooks)


def is_replicated_class(cls: type) -> bool:
    """Whether ``replicate()`` made this class. That is data parallelism by hooks, without a wrapper module."""
    return any(base.__module__ == _REPLICATE for base in cls.__mro__)


def drop_replicating_hooks(module: nn.Module) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if getattr(hook, "__module__", None) == _REPLICATE]:
            del table[key]


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's parameters and buffers, without its children's."""
    pairs = (*parameters_of(module).items(), *buffers_of(module).items())
    return [(name, tensor) for name, tensor in pairs if tensor is not None]


# Global tables

PYTREE_LOGGER = "torch.utils._pytree"  # it warns when a library registers a class in an old way


def compiler() -> Any:
    """Dynamo's entry module, if something has loaded it."""
    return sys.modules.get("torch._dynamo.eval_frame")


def is_exported(module: nn.Module) -> bool:
    """Whether this is the module of an ExportedProgram, whose children only hold weights."""
    return isinstance(module, torch.fx.GraphModule) and getattr(module, INPUT_SPEC, None) is not None


def is_compiled(module: nn.Module) -> bool:
    if compiler() is None:
        return False
    forward = module.__dict__.get("forward") or type(module).__dict__.get("forward")
    compiled = module.__dict__.get(CALL_OVERRIDE) is not None or hasattr(forward, "get_compiler_config")
    return compiled or isinstance(module, compiler().OptimizedModule)


def compiler_stance(new: Any = None) -> Any:
    """The object that tells dynamo whether to compile, or None before dynamo is loaded. ``new`` replaces it."""
    if new is not None:
        compiler()._stance = new
    return getattr(compiler(), "_stance", None)


@contextmanager
def caches_restored() -> Iterator[None]:
    """Take the block's tensors out of the global caches where torch may put them."""
    parametrize = nn.utils.parametrize
    cached = set(parametrize._cache)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        for key in set(parametrize._cache) - cached:
            parametrize._cache.pop(key, None)
        nested: Any = sys.modules.get("torch.nested._internal.nested_tensor")
        dummy = getattr(nested, "_dummy_instance", None)
        if dummy is not None and not dummy._values.is_meta:
            nested._dummy_instance = None
