"""Tensors for a run with real arithmetic, and the guard that keeps such a run off the user's memory."""

from __future__ import annotations

from collections.abc import Container
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from analyzer.errors import NeedsRealWeights
from analyzer.trace.operators import operator_of
from analyzer.trace.outcomes import WritesWeights
from analyzer.trace.scopes.tree import Tree
from analyzer.trace.tensors import is_dense, is_wrapper, own_copy, storages_of, swap, tensors_in, view_of
from analyzer.trace.torch_internals.dispatcher import OpOverload, OpOverloadPacket, schema_of
from analyzer.trace.torch_internals.modes import no_function_modes, unrecorded
from analyzer.trace.torch_internals.objects import GET_DATA, is_transformed, make_subclass, own_tensors, untransformed

_AS_ARRAY = frozenset({Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})
_AS_ADDRESS = frozenset({Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage})
ESCAPES = _AS_ARRAY | {Tensor.data_ptr}  # these hand a tensor's memory to code outside torch
EXPOSES_MEMORY = _AS_ARRAY | _AS_ADDRESS
UNTRACKED_ALIASES = frozenset({GET_DATA, Tensor.detach})  # what code takes before it writes behind torch's back
_AUGMENTED = frozenset(
    f"__i{name}__" for name in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()
)


class RealTensors:
    """Parameters share the user's memory unless they are ``private``. All other tensors are cloned."""

    used_rng = True

    def __init__(self, tree: Tree, *, private: bool) -> None:
        self.strayed = False  # the run used a tensor of the user's that it did not reach through the copy
        self.wrote_weights = False
        self._private, self._offloaded = private, tree.offloaded
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of an original, and of its twin
        self._clones: dict[Any, Any] = {}  # the user's storage -> its clone
        self._backups: dict[Any, Tensor] = {}  # the user's storage -> its bytes
        held = (tensor for module in (() if private else tree.objects) for _, tensor in own_tensors(module))
        with no_function_modes():
            self._shared = {part for tensor in held if isinstance(tensor, nn.Parameter) for part in storages_of(tensor)}
        self._shared.update(place.store for place in (() if private else tree.offloaded.values()))

    def twin(self, tensor: Tensor, is_input: bool = False) -> Tensor:
        twin = own_copy(tensor) if is_lazy(tensor) else self._make_twin(tensor)
        self._twins[id(tensor)] = tensor, twin
        self._twins[id(twin)] = twin, twin
        return twin

    def _make_twin(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta and id(tensor) not in self._offloaded:
            raise NeedsRealWeights(
                "a real run needs real tensors, but the model or its inputs hold some on the meta device"
            )
        if is_wrapper(tensor) and isinstance(tensor, nn.Parameter) and not self._private:
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        if is_wrapper(tensor) or not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return own_copy(tensor)
        storage = tensor.untyped_storage()
        if storage not in self._shared:
            if storage not in self._clones:
                self._clones[storage] = storage.clone()
            storage = self._clones[storage]
        twin = view_of(storage, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
        if type(tensor) is Tensor:
            return twin.requires_grad_(tensor.requires_grad)
        return make_subclass(type(tensor), twin, tensor.requires_grad)

    def redirect(self, tensor: Tensor) -> Tensor:
        """For a tensor reached from outside the sandbox: its twin, if it has one or is somebody's parameter."""
        found = self._twins.get(id(tensor))
        if self._offloaded and not found and (tensor.is_meta or not self._private):
            return tensor  # accelerate's hooks make new parameters for each call, and twins would hold all of them
        twin = found[1] if found else self.twin_outsider(tensor) if type(tensor) is nn.Parameter else tensor
        self.strayed = self.strayed or twin is not tensor
        return twin

    def twin_outsider(self, tensor: Tensor) -> Tensor:
        with unrecorded():
            return self.twin(tensor)

    def originals(self) -> list[Tensor]:
        """The user's tensors that have a twin, those that the pass reached from outside the sandbox included."""
        return [tensor for tensor, twin in self._twins.values() if tensor is not twin]

    def owns(self, tensor: Tensor) -> bool:
        """Whether this is a twin, or lies in the memory of one that was cloned."""
        return id(tensor) in self._twins or any(part in self._clones.values() for part in storages_of(tensor))

    def release(self, twins: list[Tensor]) -> None:
        ids, storages = set(map(id, twins)), {part for twin in twins for part in storages_of(twin)}
        self._twins = {key: pair for key, pair in self._twins.items() if id(pair[1]) not in ids}
        self._clones = {storage: clone for storage, clone in self._clones.items() if clone not in storages}

    def is_shared(self, value: Any) -> bool:
        """Whether ``value`` is, or lists, a tensor in the memory of the user's weights."""
        for tensor in tensors_in(value):
            while is_transformed(tensor):
                tensor = untransformed(tensor)
            with no_function_modes():
                if not self._shared.isdisjoint(storages_of(tensor)):
                    return True
        return False

    def before_write(self, value: Any) -> None:
        if self.is_shared(value):
            self.wrote_weights = True  # kept, since the model may swallow the obstacle
            raise WritesWeights

    def before_exposing(self, func: Any, tensor: Tensor) -> None:
        """Nothing shows a write through an array or an address.

        Code asks for addresses and aliases all the time and seldom writes through them. For those, a backup on the
        host takes the place of a second set of weights.
        """
        if func in _AS_ARRAY:
            self.before_write(tensor)
        elif self.is_shared(tensor):
            self.back_up(tensor)

    def back_up(self, tensor: Tensor, made_in_run: Container[Any] = ()) -> None:
        with unrecorded():
            for storage in () if hasattr(tensor, "standin_storage") else storages_of(tensor):
                if storage not in self._backups and storage not in made_in_run and storage.device.type != "meta":
                    self._backups[storage] = _bytes_of(storage).to("cpu", copy=True)

    def close(self) -> None:
        for storage, saved in self._backups.items():
            if storage.nbytes() != saved.nbytes or not torch.equal(_bytes_of(storage).cpu(), saved):
                self.wrote_weights = self.wrote_weights or storage in self._shared
                _bytes_of(storage).resize_(saved.shape).copy_(saved)
        self._twins, self._clones, self._backups, self._shared = {}, {}, {}, set()


def _bytes_of(storage: Any) -> Tensor:
    return view_of(storage, (storage.nbytes(),), (1,), 0, torch.uint8)


class Guard(TorchFunctionMode):
    """Keeps a real run that has no dispatch mode away from the user's tensors."""

    def __init__(self, tensors: RealTensors) -> None:
        super().__init__()
        self.tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = swap((args, kwargs or {}), Tensor, self.tensors.redirect)
        if func in EXPOSES_MEMORY or func in UNTRACKED_ALIASES:
            self.tensors.before_exposing(func, args[0])
        elif written := _written_by(func, args, kwargs):
            self.tensors.before_write(written)
        return func(*args, **kwargs)


class OperatorGuard:
    """A dispatch mode that does the same for what no function mode sees, such as a TorchScript function."""

    def __init__(self, tensors: RealTensors) -> None:
        self._tensors = tensors

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if "inplace_view" not in operator.tags and (written := operator.writes(args, kwargs)):
            self._tensors.before_write([*map(operator.bind(args, kwargs).get, written)])
        return func(*args, **kwargs)


def is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return (name.endswith("_") and not name.endswith("__") and name != "requires_grad_") or name in _AUGMENTED


def _written_by(func: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch function may write to."""
    everything = [*args, *kwargs.values()]
    if isinstance(func, (OpOverload, OpOverloadPacket)):
        overloads = [func] if isinstance(func, OpOverload) else [getattr(func, name) for name in func.overloads()]
        return everything if any(schema_of(overload).is_mutable for overload in overloads) else []
    name = getattr(func, "__name__", "")
    if is_in_place(func) or name == "__setitem__" or kwargs.get("inplace"):
        return everything[:1]
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return everything
    if func in (F.batch_norm, F.instance_norm) and (kwargs.get("training") or kwargs.get("use_input_stats")):
        return [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    if type(func) is not FunctionType and name.endswith(("batch_norm", "instance_norm")) and any(args[5:6]):
        return list(args[3:5])
    return [kwargs["out"]] if "out" in kwargs else []
