"""Stand-ins: tensors that have a shape, strides, a dtype and a device, but no memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import MethodDescriptorType
from typing import Any, NoReturn

import torch
from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.trace.outcomes import NeedsValues
from analyzer.trace.standins.layout import Layout, Storage
from analyzer.trace.standins.values import ASSUMED, keep
from analyzer.trace.standins.views import ITSELF, VIEW_METHODS, view_layout
from analyzer.trace.tensors import show_specs, swap
from analyzer.trace.torch_internals.clues import is_alignment_check, is_asked_past_function_modes
from analyzer.trace.torch_internals.modes import is_below_autograd, no_function_modes, no_python_dispatch
from analyzer.trace.torch_internals.objects import (
    NO_TORCH_FUNCTION,
    PARAMETER_FLAG,
    SET_DATA,
    forbid_data_pointer,
    make_wrapper,
)


class _Afterwards:
    """Answers for a stand-in that outlived its analysis, as one does in a model's ``lru_cache`` of position tables."""

    def real(self, tensor: StandIn) -> Tensor:
        storage = tensor.standin_storage
        if any(executor.note_other_thread(storage) for executor in list(_all_executors)):
            raise AnalysisError("a stand-in tensor was used in another thread than that of its analysis")
        if storage.value is None or storage.value[0].origins & ASSUMED:
            raise AnalysisError(
                "this tensor is a stand-in without values. A hook, or a cache outside the model, kept it from an "
                "analysis; clear that, and run the model again"
            )
        return keep(tensor.standin_layout, storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple, kwargs: Any) -> Any:
        if func is torch.ops.aten.detach.default:
            return stand_in(args[0].standin_layout, args[0].standin_storage)
        return func(*swap(args, StandIn, self.real), **swap(kwargs or {}, StandIn, self.real))

    def read(self, tensor: StandIn, method: str, **_: bool) -> Any:
        return getattr(self.real(tensor), method)()

    def stop(self, *_: Any) -> NoReturn:
        raise AnalysisError("this tensor is a stand-in that was kept from an analysis; clone() gives one with memory")

    note_subclass = stop


class _Running(threading.local):
    """Who answers for this thread's stand-ins."""

    executor: Any = _Afterwards()
    recorder: Any = executor
    skips_views = False


_running = _Running()
_all_executors: list[Any] = []  # of all threads


@contextmanager
def simulating(executor: Any, recorder: Any, *, skips_views: bool) -> Iterator[None]:
    outer = _running.executor, _running.recorder, _running.skips_views
    _running.executor, _running.recorder, _running.skips_views = executor, recorder, skips_views
    _all_executors.append(executor)
    try:
        yield
    finally:
        _all_executors.remove(executor)
        _running.executor, _running.recorder, _running.skips_views = outer


def _need_memory(*_: Any, **__: Any) -> NoReturn:
    raise _running.executor.stop(NeedsValues("the memory of a tensor", raw_memory=True))


class StandIn(Tensor):
    """Most of the methods here are those that read memory without going through the dispatcher."""

    __module__ = "torch"  # opt_einsum, for one, picks its backend by this
    __slots__ = (PARAMETER_FLAG, "standin_layout", "standin_storage")
    standin_layout: Layout
    standin_storage: Storage
    __torch_function__ = NO_TORCH_FUNCTION

    # Models ask these all the time, and torch's own would each take a trip through the function mode.
    shape: Any = property(attrgetter("standin_layout.size"))
    dtype: Any = property(attrgetter("standin_layout.dtype"))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """A GPU's name must not reach torch's C++. Where no function mode can replace it, this gives its carrier."""
        layout = self.standin_layout
        return layout.carrier if layout.device_type == "cuda" and is_asked_past_function_modes() else layout.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.standin_layout.device_type == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.standin_layout.device_type == "cpu"

    def get_device(self) -> int:
        return -1 if self.is_cpu else self.standin_layout.device.index

    def type(self, *args: Any, **kwargs: Any) -> Any:
        result = super().type(*args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if self.is_cuda and isinstance(result, str) else result

    def record_stream(self, stream: Any) -> None:
        """There is one stream."""

    def dim(self) -> int:
        return len(self.standin_layout.shape)

    def size(self, dim: Any = None) -> Any:
        return self.standin_layout.size if dim is None else self.standin_layout.size[dim]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _running.recorder.__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<stand-in for {show_specs([self.standin_layout.spec])}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def item(self) -> Any:
        return _running.executor.read(self, "item", yes_or_no=self.dtype == torch.bool)

    def tolist(self) -> Any:
        return _running.executor.read(self, "tolist")

    def __bool__(self) -> bool:
        return _running.executor.read(self, "__bool__", yes_or_no=True)

    def __int__(self) -> int:
        return _running.executor.read(self, "__int__")

    def __index__(self) -> int:
        if self.is_floating_point() or self.is_complex() or self.numel() != 1:  # torch tries this on any tensor
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self)

    def __float__(self) -> float:
        return _running.executor.read(self, "__float__")

    def __complex__(self) -> complex:
        return complex(self.item())

    def numpy(self, *, force: bool = False) -> Any:
        # A copy that cannot be written: a write would not reach the stand-in, and so has to fail.
        array = _running.executor.read(self, "numpy", raw_memory=True).copy()
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        if is_alignment_check():  # torch's allocators align every storage
            return self.standin_layout.offset * self.standin_layout.dtype.itemsize
        return _need_memory(self)

    __dlpack__ = __reduce_ex__ = _need_memory

    def untyped_storage(self) -> torch.UntypedStorage:
        storage = super().untyped_storage()
        storage.data_ptr = _need_memory  # type: ignore[method-assign]
        return storage

    def as_subclass(self, cls: Any) -> Any:
        if cls is not Tensor:
            _running.executor.note_subclass(cls)
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)


def _skipping_views(name: str) -> Any:
    original = getattr(Tensor, name)

    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        current = getattr(Tensor, name)  # someone may have patched it
        if _running.skips_views and current is original and not kwargs and is_below_autograd():
            layout = view_layout(original, self.standin_layout, args)
            if layout is not None:
                return self if layout is ITSELF else stand_in(layout, self.standin_storage)
        return current(self, *args, **kwargs)

    return method


for _name in VIEW_METHODS:
    if isinstance(getattr(Tensor, _name), MethodDescriptorType):  # not patched already
        setattr(StandIn, _name, _skipping_views(_name))


def stand_in(layout: Layout, storage: Storage, requires_grad: bool = False) -> StandIn:
    tensor: Any = make_wrapper(StandIn, *layout.wrapper, requires_grad)
    forbid_data_pointer(tensor)  # compiled code gets an error, and not a null pointer
    tensor.standin_layout = layout
    tensor.standin_storage = storage
    return tensor


def become(tensor: StandIn, layout: Layout, storage: Storage) -> None:
    """Give a stand-in another layout and storage, as ``squeeze_`` or an assignment to ``data`` does."""
    with no_python_dispatch(), no_function_modes():
        SET_DATA(tensor, stand_in(layout, storage))
    tensor.standin_layout = layout
    tensor.standin_storage = storage
