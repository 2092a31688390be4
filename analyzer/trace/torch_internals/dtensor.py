"""The insides of DTensor and of device meshes. None of their modules is imported here; they are looked up if loaded."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.torch_internals.modes import no_function_modes
from analyzer.trace.torch_internals.objects import PARAMETER_FLAG

_PACKAGE = "torch.distributed.tensor"
_MESHES = "torch.distributed.device_mesh"
# What works out shapes, placements and ranks. It runs operators on tensors of its own, and caches what it finds.
_PLANNING = {
    (f"{_PACKAGE}._dispatch", "OpDispatcher"): ("_propagate_op_sharding_dispatch_slow_path",),
    (f"{_PACKAGE}._sharding_prop", "ShardingPropagator"): ("propagate", "_propagate_tensor_meta_non_cached"),
    (f"{_PACKAGE}._redistribute", ""): ("_gen_transform_infos_non_cached",),
    (f"{_PACKAGE}._utils", ""): ("_compute_local_shape_and_global_offset",),
    (_MESHES, "DeviceMesh"): ("__getitem__", "__repr__", "mesh"),
}
# With these false, a random operator neither agrees on a seed with the other ranks nor moves their shared offset.
_SHARED_RANDOMNESS = {
    (f"{_PACKAGE}._dispatch", ""): ("is_rng_supported_mesh",),
    (f"{_PACKAGE}._random", ""): ("is_rng_supported_mesh",),
    (f"{_PACKAGE}._random", "_RNGStateTracker"): ("distribute_region_enabled",),
}


def dtensor_class() -> Any:
    """An empty tuple, of which nothing is an instance, until something has loaded DTensor."""
    return getattr(sys.modules.get(f"{_PACKAGE}._api"), "DTensor", ())


def local_part(tensor: Any) -> Any:
    """What this rank holds of a DTensor. Any other tensor is its own."""
    return tensor._local_tensor if isinstance(tensor, dtensor_class()) else tensor


def local_parts(tensors: Sequence[Any]) -> Sequence[Any]:
    """The same for many, and quick where none is a DTensor."""
    cls = dtensor_class()
    return list(map(local_part, tensors)) if any(issubclass(kind, cls) for kind in set(map(type, tensors))) else tensors


def around(local: Tensor, like: Any) -> Tensor:
    """A DTensor that is placed as ``like`` is, with another local part, and of that one's dtype."""
    spec, is_parameter = like._spec, getattr(like, PARAMETER_FLAG, False)
    with no_function_modes():
        tensor = dtensor_class()(local, with_dtype(spec, local.dtype), requires_grad=like.requires_grad)
    if is_parameter:
        setattr(tensor, PARAMETER_FLAG, True)
    return tensor


def with_dtype(spec: Any, dtype: torch.dtype) -> Any:
    meta = spec.tensor_meta
    return spec if meta.dtype is dtype else dataclasses.replace(spec, tensor_meta=meta._replace(dtype=dtype))


def planning_functions() -> Iterator[tuple[Any, str]]:
    return _loaded(_PLANNING)


def shared_randomness() -> Iterator[tuple[Any, str]]:
    return _loaded(_SHARED_RANDOMNESS)


def mesh_device_types() -> Iterator[tuple[Any, str]]:
    return _loaded({(_MESHES, "DeviceMesh"): ("device_type",)})


@contextmanager
def mesh_device_type_as_property() -> Iterator[None]:
    """An older torch keeps it as an attribute of each mesh, which cannot be replaced for all of them at once."""
    lacking = [(cls, name) for cls, name in mesh_device_types() if not hasattr(cls, name)]
    for cls, name in lacking:
        setattr(cls, name, _property_for_attribute(name))
    try:
        yield
    finally:
        for cls, name in lacking:
            delattr(cls, name)


def _property_for_attribute(name: str) -> property:
    return property(lambda item: vars(item)[name], lambda item, value: vars(item).update({name: value}))


def result_wrappers() -> Iterator[tuple[Any, str]]:
    """What wraps a collective's result until it is waited for. A newer torch has an operator for that instead."""
    found = _loaded({("torch.distributed._functional_collectives", ""): ("_maybe_wrap_tensor",)})
    return ((module, name) for module, name in found if not hasattr(module, "_wrap_tensor_autograd"))


def _loaded(table: dict[tuple[str, str], Any]) -> Iterator[tuple[Any, str]]:
    """Each name with the module or class that has it."""
    for (module, cls), names in table.items():
        owner = getattr(sys.modules.get(module), cls, None) if cls else sys.modules.get(module)
        yield from ((owner, name) for name in names if owner is not None)
