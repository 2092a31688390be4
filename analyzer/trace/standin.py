"""Stand-ins: tensors that have a shape, strides, a dtype and a device, but no memory."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.trace.describe import show_specs, torch_name
from analyzer.trace.signals import NeedsValues
from handles import TensorSpec

CPU, META = torch.device("cpu"), torch.device("meta")
_LAYOUTS_KEPT = 1 << 15
_make_wrapper = Tensor._make_wrapper_subclass
_forbid_pointer = torch._C._set_throw_on_mutable_data_ptr
SET_DATA = torch._C.TensorBase.data.__set__


class Layout:
    """All of a dense tensor but its values. Layouts are interned, so that they hash and compare by identity."""

    __slots__ = ("device", "dtype", "nbytes", "offset", "own_bytes", "shape", "spec", "strides")

    def __init__(self, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape: tuple[int, ...] = tuple(shape)
        self.strides: tuple[int, ...] = strides
        self.offset = offset
        self.dtype = dtype
        self.device = device
        self.spec = TensorSpec(self.shape, torch_name(dtype))
        self.own_bytes = math.prod(shape) * dtype.itemsize
        last = offset + sum(map(operator.mul, shape, strides)) - sum(strides)
        self.nbytes = (last + 1) * dtype.itemsize if self.own_bytes else 0  # of storage, up to the last element


_layouts: dict[tuple, Layout] = {}


def layout_of(tensor: Tensor, device: torch.device | None = None) -> Layout:
    key: tuple = (tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.dtype, device or tensor.device)
    layout = _layouts.get(key)
    if layout is None:
        if len(_layouts) >= _LAYOUTS_KEPT:
            _layouts.clear()
        # Meta tensors pass for CPU ones, so that fused kernels are chosen as in a real run.
        layout = _layouts[key] = layout_of(tensor, CPU) if key[4] == META else Layout(*key)
    return layout


class Storage:
    """The memory that a stand-in and its views would share. ``value`` says how to compute it, where that is known."""

    __slots__ = ("__weakref__", "nbytes", "value")

    def __init__(self, nbytes: int, value: Any = None) -> None:
        self.nbytes = nbytes
        self.value = value


class _Running(threading.local):
    simulator: Any = None


running = _Running()
_everywhere: list[Any] = []  # the simulators of all threads


@contextmanager
def simulating(simulator: Any) -> Iterator[None]:
    outer, running.simulator = running.simulator, simulator
    _everywhere.append(simulator)
    try:
        yield
    finally:
        _everywhere.remove(simulator)
        running.simulator = outer


class _Afterwards:
    """Answers for a stand-in that outlived its analysis, as one does in a model's ``lru_cache`` of position tables."""

    def real(self, tensor: StandIn) -> Tensor:
        storage = tensor._standin_storage
        for simulator in list(_everywhere):
            if simulator is not None and simulator.holds(storage):
                simulator.scopes.stray = simulator.scopes.stray or simulator.scopes.module
                raise AnalysisError("a stand-in tensor was used in another thread than that of its analysis")
        if storage.value is None:
            raise AnalysisError(
                "this tensor is a stand-in without values. A hook, or a cache outside the model, kept it from an "
                "analysis; clear that, and run the model again"
            )
        return storage.value[0].keep(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple, kwargs: Any) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(StandIn, self.real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def read(self, tensor: StandIn, method: str, **_: bool) -> Any:
        return getattr(self.real(tensor), method)()

    def stands_for(self, cls: type) -> None:
        raise self.stop(None)

    def stop(self, signal: NeedsValues | None) -> Exception:
        return AnalysisError("this tensor is a stand-in that was kept from an analysis; clone() gives one with memory")


def _simulator() -> Any:
    return running.simulator or _Afterwards()


def _need_memory(*_: Any, **__: Any) -> NoReturn:
    raise _simulator().stop(NeedsValues("the memory of a tensor", raw=True))


class StandIn(Tensor):
    """The methods here are those that read memory without going through the dispatcher."""

    __module__ = "torch"  # opt_einsum, for one, picks its backend by this
    __slots__ = ("_is_param", "_standin_layout", "_standin_storage")
    _is_param: bool  # what isinstance(tensor, nn.Parameter) looks at
    _standin_layout: Layout
    _standin_storage: Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and running.simulator is None:
            return stand_in(args[0]._standin_layout, args[0]._standin_storage)
        return _simulator().__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<stand-in for {show_specs([self._standin_layout.spec])}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def item(self) -> Any:
        return _simulator().read(self, "item", branch=self.dtype == torch.bool)

    def tolist(self) -> Any:
        return _simulator().read(self, "tolist")

    def __bool__(self) -> bool:
        return _simulator().read(self, "__bool__", branch=True)

    def __int__(self) -> int:
        return _simulator().read(self, "__int__")

    def __index__(self) -> int:
        if self.is_floating_point() or self.is_complex() or self.numel() != 1:  # torch tries this on any tensor
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self)

    def __float__(self) -> float:
        return _simulator().read(self, "__float__")

    def __complex__(self) -> complex:
        return complex(self.item())

    def numpy(self, *, force: bool = False) -> Any:
        # A copy that cannot be written: a write would not reach the stand-in, and so has to fail.
        array = _simulator().read(self, "numpy", raw=True).copy()
        array.flags.writeable = False
        return array

    data_ptr = __dlpack__ = __reduce_ex__ = _need_memory

    def untyped_storage(self) -> torch.UntypedStorage:
        storage = super().untyped_storage()
        storage.data_ptr = _need_memory  # type: ignore[method-assign]
        return storage

    def as_subclass(self, cls: type) -> Any:
        if cls is not Tensor:
            _simulator().stands_for(cls)
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)


def stand_in(layout: Layout, storage: Storage, requires_grad: bool = False) -> StandIn:
    tensor: Any = _make_wrapper(
        StandIn,
        layout.shape,
        layout.strides,
        layout.offset,
        None,
        layout.dtype,
        torch.strided,
        layout.device,
        False,
        requires_grad,
    )
    _forbid_pointer(tensor)  # compiled code gets an error, and not a null pointer
    tensor._standin_layout = layout
    tensor._standin_storage = storage
    return tensor


def become(tensor: StandIn, layout: Layout, storage: Storage) -> None:
    """Give a stand-in another layout and storage, as ``squeeze_`` or an assignment to ``data`` does."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        SET_DATA(tensor, stand_in(layout, storage))
    tensor._standin_layout = layout
    tensor._standin_storage = storage
