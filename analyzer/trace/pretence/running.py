"""``Pretence``: all that makes one pass on stand-ins go as on CUDA."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from analyzer.trace.devices import DEVICES
from analyzer.trace.devices.assumed import AssumedGpu, assuming
from analyzer.trace.devices.carriers import carrier_of
from analyzer.trace.devices.cuda_attention import HEAD_ALIGNMENT, attention_kernel
from analyzer.trace.isolation.patches import PatchSet
from analyzer.trace.operators import operator_of
from analyzer.trace.pretence.autocast import BY_THEIR_PIECES, RULES, Autocast, is_on_gpu
from analyzer.trace.pretence.fused import CELLS, FUSED
from analyzer.trace.pretence.local_parts import on_local_parts
from analyzer.trace.pretence.moves import MOVES, gpu_named, rerouted, without_pinning
from analyzer.trace.pretence.namespace import answering_for_cuda
from analyzer.trace.pretence.packed import READ_BATCH_SIZES, run_packed
from analyzer.trace.tensors import swap, tensors_in
from analyzer.trace.torch_internals.dispatcher import active_transform
from analyzer.trace.torch_internals.dtensor import dtensor_class, local_part
from analyzer.trace.torch_internals.interception import Interception
from analyzer.trace.torch_internals.modes import is_below_autograd, no_function_modes

# These fill a real tensor on the host, and torch's own move of that would drop the carrier.
_FROM_DATA = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new})
_MAY_NAME_A_GPU, _METHODS = MOVES | _FROM_DATA, (MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_ATTENTION = "scaled_dot_product_attention"
_NOT_ONLY_CAST = frozenset({*FUSED, *READ_BATCH_SIZES})
_running = threading.local()


class Pretence:
    """Without ``fuses``, operators are taken apart for autograd as on the CPU, and all else is as on CUDA."""

    def __init__(self, gpu: AssumedGpu, *, fuses: bool, computes_values: bool) -> None:
        self.differs_from_cpu = False  # a fused kernel ran whose backward pass is not counted as the CPU's pieces are
        self._gpu, self._autocast = gpu, Autocast()
        self._fused = dict(FUSED) if fuses else {}
        for name in CELLS if computes_values else ():  # the CPU cannot run their fused kernels
            self._fused.pop(name, None)

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _running.pretence = getattr(_running, "pretence", None), self
        try:
            with (
                assuming(self._gpu),
                answering_for_cuda(available=True, on_request=lambda: None),
                _CACHE_CLEARING.applied(self._autocast),
                _interception().active(),
                _ToCarriers(),
            ):
                yield
        finally:
            _running.pretence = outer
            self._autocast.clear()

    def run(self, func: Any, proceed: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """One call of an operator that autocast has a rule for, or CUDA a fused kernel."""
        name = func.__name__.removesuffix(".default")
        if name not in _NOT_ONLY_CAST and not torch.is_autocast_enabled("cuda"):  # the commonest case, kept short
            return proceed(*args, **kwargs)
        operator = operator_of(func)
        has_rule = name in RULES and (name in BY_THEIR_PIECES or operator.has_autocast_rule("cuda"))
        casts = has_rule and torch.is_autocast_enabled("cuda")
        fuses = name in self._fused and not is_below_autograd() and active_transform() is None
        with no_function_modes():
            if name in READ_BATCH_SIZES and not fuses and not is_below_autograd():
                return run_packed(name, proceed, operator.bind(args, kwargs))
            if name == _ATTENTION and not (casts or fuses) and isinstance(args[0], dtensor_class()):
                # DTensor knows CUDA's kernels for attention, and not the CPU's that torch would choose.
                result = on_local_parts(name, lambda func, named: func(**named), func, operator.bind(args, kwargs))
                return proceed(*args, **kwargs) if result is None else result
            if not (casts or fuses) or not any(map(is_on_gpu, tensors_in(args))):
                return proceed(*args, **kwargs)
            if casts:
                args, kwargs = self._autocast.apply(RULES[name], operator, args, kwargs)
                with _autocast_off():
                    return func(*args, **kwargs)
            result = on_local_parts(name, self._fused[name], func, named := operator.bind(args, kwargs))
            if result is None:
                return proceed(*args, **kwargs)
            self.differs_from_cpu |= name != _ATTENTION or not _is_as_on_cpu(swap(named, Tensor, local_part))
            return result


def _is_as_on_cpu(attention: dict[str, Any]) -> bool:
    """Whether both devices run a fused kernel on the same shapes."""
    is_padded, mask = attention["query"].shape[-1] % HEAD_ALIGNMENT, attention.get("attn_mask")
    if is_padded or (mask is not None and mask.requires_grad):  # the CPU's fused kernel gives a mask no gradient
        return False
    return attention_kernel(attention) is not None and DEVICES["cpu"].fuses_attention((), attention)


@contextmanager
def _autocast_off() -> Iterator[None]:
    torch.set_autocast_enabled("cuda", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", True)


@functools.cache
def _interception() -> Interception:
    """Made once, at the first need. It has no effect outside a pretence."""
    return Interception({*RULES, *_NOT_ONLY_CAST}, lambda *call: _running.pretence.run(*call))


def _clear_casts(autocast: Autocast, original: Callable[[], None]) -> None:
    autocast.clear()
    original()


_CACHE_CLEARING = PatchSet(lambda: [(torch, "clear_autocast_cache", _clear_casts)])


class _ToCarriers(TorchFunctionMode):
    """Puts a GPU's carrier in its place, before torch would start CUDA for it."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not kwargs and type(func) in _METHODS and func not in _MAY_NAME_A_GPU:  # the commonest case, kept short
            return func(*args)
        call = without_pinning(func, args, kwargs or {})
        if func in _FROM_DATA and (gpu := _gpu_for_data(*call)):
            return _from_data(*call, gpu)
        func, args, kwargs = rerouted(*call, carrier_of) or call
        return func(*args, **kwargs)


def _gpu_for_data(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.device | None:
    if call := rerouted(func, args, kwargs, lambda gpu: gpu):
        return call[2]["device"]
    is_method = func in (Tensor.new_tensor, Tensor.new)
    return gpu_named(args[0].device) if is_method and kwargs.get("device") is None else None


def _from_data(func: Any, args: tuple, kwargs: dict[str, Any], gpu: torch.device) -> Tensor:
    made = func(*args, **{**kwargs, "device": carrier_of(gpu)} if func is not Tensor.new else {})
    if made.is_cuda:
        return made
    return made.detach().to(carrier_of(gpu)).requires_grad_(made.requires_grad)
