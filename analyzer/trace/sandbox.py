"""A throwaway copy of a model and its inputs, ready to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import UninitializedTensorMixin

from analyzer.errors import AnalysisError
from analyzer.trace.copying import Copier
from analyzer.trace.modes import unrecorded
from analyzer.trace.modules import Tree
from analyzer.trace.process import compiler


class Sandbox:
    """``modules`` are the copies of ``tree.objects``; ``args`` and ``kwargs`` are copies too.

    ``weight`` gives the tensor to use in place of each that the model holds, and ``given`` in place of each input.
    """

    def __init__(
        self,
        tree: Tree,
        args: tuple,
        kwargs: dict[str, Any],
        weight: Callable[[Tensor], Tensor],
        given: Callable[[Tensor], Tensor],
    ) -> None:
        self.copier = copier = Copier(weight)
        try:
            self.modules: list[nn.Module] = [copier(module) for module in tree.objects]
            copier.finish()
            held = len(copier.tensors)
            copier.replace, copier.whole = given, True
            self.args: tuple = copier(args)
            self.kwargs: dict[str, Any] = copier(kwargs)
            copier.finish()
        except AnalysisError:
            raise
        except Exception as error:
            raise AnalysisError(
                f"the model and its inputs are run as a copy, and making that failed: {type(error).__name__}: {error}"
            ) from error
        self.held, self.inputs = copier.tensors[:held], copier.tensors[held:]
        _unwrap(copier.modules)

    def loosen(self) -> list[Tensor]:
        """Stop holding the inputs that lie inside a container or object, and give them."""
        direct = {id(value) for value in (*self.args, *self.kwargs.values())}
        inner = [tensor for tensor in self.inputs if id(tensor) not in direct and not tensor.requires_grad]
        self.inputs, self.copier.tensors, self.copier.memo = [], [], {}
        return inner

    def entry(self, method: str | None) -> Callable[..., Any]:
        return getattr(self.modules[0], method) if method else self.modules[0]

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        for module in self.copier.modules:  # break the cycles, so that memory is freed now and not at some collection
            state = module.__dict__
            state["_compiled_call_impl"] = state["forward"] = None


def _unwrap(modules: list[nn.Module]) -> None:
    """Make wrappers that spread, synchronise or compile a module simply call it."""
    optimized = getattr(compiler(), "OptimizedModule", ())
    spreading = (nn.DataParallel, DistributedDataParallel)
    classes = {cls for cls in set(map(type, modules)) if issubclass(cls, (spreading, optimized, nn.RNNBase))}
    for module in modules if classes else ():
        state = module.__dict__
        if isinstance(module, spreading):
            state["forward"] = _call_child(module.module, getattr(module, "device_ids", None))
        elif isinstance(module, optimized):
            state["forward"] = _call_child(module._orig_mod, None)
        elif isinstance(module, nn.RNNBase):
            state["flatten_parameters"] = lambda: None


def _call_child(child: nn.Module, devices: list | None) -> Callable[..., Any]:
    """On a GPU the parallel wrappers also move the inputs to it."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        if devices:
            args, kwargs = torch.utils._pytree.tree_map_only(Tensor, lambda t: t.to(devices[0]), (args, kwargs))
        return child(*args, **kwargs)

    return forward


def is_dense(tensor: Tensor) -> bool:
    """Whether shape, strides and one storage say all there is to say about the tensor."""
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def storages_of(tensor: Any) -> list[torch.UntypedStorage]:
    """The memory behind a tensor of any kind."""
    if is_wrapper(tensor):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
        inner = [getattr(tensor, name) for name in names]
        return [storage for part in inner if isinstance(part, Tensor) for storage in storages_of(part)]
    if tensor.layout is torch.strided:
        return [tensor.untyped_storage()]
    if tensor.is_mkldnn:
        return []
    with torch._C._DisableTorchDispatch():
        if tensor.is_sparse:
            parts = [tensor._values(), tensor._indices()]
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        else:
            parts = [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [part.untyped_storage() for part in parts]


def view_of(storage: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def own_copy(tensor: Tensor) -> Tensor:
    """A copy of a sparse, nested, quantized or wrapper tensor."""
    if tensor.is_meta or (tensor.layout == torch.jagged and tensor._offsets.is_meta):
        raise AnalysisError("a sparse or nested tensor on the meta device does not say what it stores; pass a real one")
    twin = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(twin, tensor.requires_grad)
    return twin.requires_grad_() if tensor.requires_grad else twin


class RealTensors:
    """Tensors for a real run: parameters share the user's memory unless ``private``, and all else is cloned."""

    def __init__(self, tree: Tree, *, private: bool, meta: bool = False) -> None:
        self._private, self._meta = private, meta
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._cloned: set[int] = set()
        self.shared: set[int] = set()
        if not private:
            for module in tree.objects:
                for _, parameter in module._parameters.items():
                    if parameter is not None and not isinstance(parameter, UninitializedTensorMixin):
                        self.shared.update(storage._cdata for storage in storages_of(parameter))

    def __call__(self, tensor: Tensor) -> Tensor:
        twin = self._twin(tensor)
        self._twins[id(tensor)] = tensor, twin
        self._twins[id(twin)] = twin, twin
        return twin

    def redirect(self, tensor: Tensor) -> Tensor:
        """For a tensor reached from outside the sandbox: its copy, if it has one or is somebody's parameter."""
        found = self._twins.get(id(tensor))
        if found is not None:
            return found[1]
        return self.take_in(tensor) if type(tensor) is nn.Parameter else tensor

    def owns(self, tensor: Tensor) -> bool:
        """Whether this is one of the copies, or lies in the memory of one that was cloned."""
        return id(tensor) in self._twins or any(storage._cdata in self._cloned for storage in storages_of(tensor))

    def forget(self, twin: Tensor) -> bool:
        """Hold a copy no longer. True for the first of those that share a clone."""
        self._twins = {key: pair for key, pair in self._twins.items() if pair[1] is not twin}
        before, gone = len(self._storages), {storage._cdata for storage in storages_of(twin)}
        self._storages = {key: storage for key, storage in self._storages.items() if storage._cdata not in gone}
        self._cloned -= gone
        return len(self._storages) < before

    def take_in(self, parameter: Tensor) -> Tensor:
        with unrecorded():
            return self(parameter)

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta and not self._meta:
            raise AnalysisError(
                "a real run needs real tensors, but the model or its inputs hold some on the meta device"
            )
        if is_wrapper(tensor) and isinstance(tensor, nn.Parameter) and not self._private:
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        if is_wrapper(tensor) or not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return own_copy(tensor)
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
            if storage._cdata not in self.shared:
                if storage._cdata not in self._storages:
                    self._storages[storage._cdata] = clone = storage.clone()
                    self._cloned.add(clone._cdata)
                storage = self._storages[storage._cdata]
            twin = view_of(storage, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
            if type(tensor) is Tensor:
                return twin.requires_grad_(tensor.requires_grad)
            twin = Tensor._make_subclass(type(tensor), twin, tensor.requires_grad)
        return twin

    def holds(self, value: Any) -> bool:
        """Whether ``value`` is, or lists, a tensor in the user's memory."""
        if isinstance(value, (list, tuple)):
            return any(map(self.holds, value))
        if not isinstance(value, Tensor) or isinstance(value, UninitializedTensorMixin):
            return False
        while torch._C._functorch.is_functorch_wrapped_tensor(value):
            value = torch._C._functorch.get_unwrapped(value)
        with torch._C.DisableTorchFunction():
            return any(storage._cdata in self.shared for storage in storages_of(value))
