"""The function mode: what the dispatcher does not show, seen at the level of torch's Python functions.

That a function mode is active also turns the transformer fast paths off, for this thread alone.
"""

from __future__ import annotations

import itertools
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from analyzer.graph import Kernel
from analyzer.notes import NoteKind
from analyzer.trace.devices.carriers import carrier_of
from analyzer.trace.dispatch.higher_order import run_higher_order
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.isolation.real_tensors import ESCAPES, EXPOSES_MEMORY, UNTRACKED_ALIASES
from analyzer.trace.operators import operator_of
from analyzer.trace.outcomes import NeedsAutograd, summary
from analyzer.trace.pretence.moves import MOVES, rerouted
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.tensors import ATOMS, swap
from analyzer.trace.torch_internals.clues import is_flex_device_check, is_library_code, is_noise_schedule, stack
from analyzer.trace.torch_internals.dispatcher import HigherOrderOperator
from analyzer.trace.torch_internals.modes import no_dispatch_modes, unrecorded
from analyzer.trace.torch_internals.objects import GET_REQUIRES_GRAD, SET_DATA
from handles.names import category_within

GRADIENTS = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
_READS = EXPOSES_MEMORY | {Tensor.tolist}
_SPECIAL = GRADIENTS | _READS | {SET_DATA, GET_REQUIRES_GRAD, F.scaled_dot_product_attention, Tensor.__setitem__}
_ORDINARY = frozenset(
    {FunctionType, BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType}
)
_NEVER_ADOPTED = ATOMS | {StandIn}
_NOT_THE_USERS = _NEVER_ADOPTED | {list, tuple}
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class Watch(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._recording, self._executor = recorder, recorder.recording, recorder.executor
        # Without autograd and real arithmetic, a tensor from outside is safe until it reaches the dispatcher.
        self._passes_through = not self._executor.is_real and not self._recording.autograd
        self._is_on_cpu = not self._executor.is_real and not self._executor.is_on_gpu

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self._is_on_cpu and (func in MOVES or (kwargs and "device" in kwargs)):
            self._stop_if_on_gpu(func, args, kwargs or {})
        try:
            plain = self._passes_through and args and type(args[0]) in _NOT_THE_USERS
            if plain and type(func) in _ORDINARY and func not in _SPECIAL:
                return func(*args, **kwargs) if kwargs else func(*args)
            return self._call(func, types, args, kwargs or {})
        except Exception as error:
            if self._passes_through and type(func) is not MethodWrapperType:  # it matters only if the model goes on
                self._recording.note(NoteKind.CAUGHT_ERROR, summary(error))
            raise

    def _stop_if_on_gpu(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if rerouted(func, args, kwargs, carrier_of):
            raise self._recording.ask_for_cuda()

    def _call(self, func: Any, types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        autograd = self._recording.autograd
        if func in _SPECIAL:
            if func == SET_DATA:
                return self._set_data(*args)
            if func in _READS:
                return self._read(func, args, kwargs)
            if func in GRADIENTS and not autograd:
                raise self._recording.stop(NeedsAutograd())
            if func == GET_REQUIRES_GRAD and self._hides_requires_grad():
                return False
        elif isinstance(func, HigherOrderOperator):
            return run_higher_order(self._recorder, func, args, kwargs)
        if kwargs or not _NEVER_ADOPTED.issuperset(map(type, args)):
            args, kwargs = swap((args, kwargs), Tensor, self._adopt)
        if self._executor.is_real and func in UNTRACKED_ALIASES:
            self._executor.tensors.before_exposing(func, args[0])
        if func is Tensor.__setitem__ and self._recording.detail and type(args[2]) in ATOMS and args[0].is_cuda:
            return self._fill(*args)
        if autograd and type(func) is not MethodWrapperType:
            return self._with_autograd(func, types, args, kwargs)
        if func is F.scaled_dot_product_attention and args and args[0].is_nested:
            return self._nested_attention(args, kwargs)
        return func(*args, **kwargs)

    def _adopt(self, tensor: Tensor) -> Tensor:
        """A tensor of the user's that is reached by a detour must get no gradient, no hook and no new values."""
        executor = self._executor
        if type(tensor) is StandIn or is_lazy(tensor):
            return tensor
        needs_twin = executor.is_real or tensor.requires_grad or executor.tensors.has_twin(tensor)
        return executor.adopt(tensor) if needs_twin else tensor

    def _hides_requires_grad(self) -> bool:
        """Flex attention would refuse a gradient on the CPU, which meta weights pass for."""
        caller = next(itertools.islice(stack(), 3, None))  # beyond the three frames of this mode
        if not self._recording.autograd and torch.is_grad_enabled() and not is_library_code(caller):
            raise self._recording.stop(NeedsAutograd())  # the model turned autograd on, and checks that it works
        return not self._executor.is_real and is_flex_device_check(caller)

    def _with_autograd(self, func: Any, types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """With autograd on, the dispatcher shows only an operator's pieces; they keep its category."""
        if (func is F.multi_head_attention_forward or func in GRADIENTS) and _redispatch is not None:
            with self:  # to see the calls inside too
                return _redispatch(func, types, args, kwargs)
        if func is torch.istft and not self._executor.is_real and isinstance(kwargs.get("window"), StandIn):
            # Its pieces check that the windows leave no gap. A window on meta has no values to check, and ones pass.
            window = kwargs["window"]
            kwargs = {
                **kwargs,
                "window": window if window.standin_storage.value or window.requires_grad else torch.ones_like(window),
            }
        category = category_within(getattr(func, "__name__", "").partition(".")[0])
        if category is None:
            return func(*args, **kwargs)
        with self._recording.scopes.within(category):
            return func(*args, **kwargs)

    def _fill(self, tensor: Tensor, index: Any, number: Any) -> None:
        """Torch puts the number on a CPU tensor's device, and so on a carrier. For a GPU it stays on the host."""
        nodes, start = self._recording.nodes, len(self._recording.nodes)
        tensor[index] = number
        on_host: set[int] = set()
        for position, node in enumerate(nodes[start:], start):
            if node.op.name == "aten::scalar_tensor":
                on_host.update(kernel.outputs[0].storage for kernel in node.kernels)
                nodes[position] = node._replace(kernels=())
            else:
                nodes[position] = node._replace(kernels=tuple(_reading_host(k, on_host) for k in node.kernels))

    def _set_data(self, tensor: Tensor, new: Tensor) -> None:
        executor = self._executor
        new = executor.adopt(new)
        if isinstance(new, StandIn):
            executor.tensors.set_data(tensor, new)
        else:
            with unrecorded():
                executor.adopt(tensor).data = new

    def _read(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A tensor's memory is read. On stand-ins, a real tensor may have been written since it was adopted."""
        tensor = self._executor.adopt(args[0])
        if isinstance(tensor, StandIn) and tensor is not args[0]:
            return getattr(tensor, func.__name__)(*args[1:], **kwargs)
        if self._executor.is_real and func in EXPOSES_MEMORY:
            self._executor.tensors.before_exposing(func, tensor)
        if func in ESCAPES and not is_noise_schedule(tensor):
            self._recording.note_escape()
        return func(tensor, *args[1:], **kwargs)

    def _nested_attention(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A jagged tensor takes attention apart before it reaches the dispatcher."""
        with no_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            result = self._executor.take_in(F.scaled_dot_product_attention(*args, **kwargs))
        op = operator_of(torch.ops.aten.scaled_dot_product_attention.default).describe(args, kwargs, result)
        self._recorder.record_whole(len(self._recording.nodes), op, args, result)
        return result


def _reading_host(kernel: Kernel, storages: set[int]) -> Kernel:
    return kernel._replace(
        inputs=tuple(x._replace(device="cpu") if x.storage in storages else x for x in kernel.inputs)
    )
