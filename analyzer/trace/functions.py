"""Function modes: what the dispatcher does not show, seen at the level of torch's Python functions.

That one is active also turns the transformer fast paths off, for this thread alone.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from analyzer.trace.describe import ATOMS, operator_of
from analyzer.trace.higher_order import run_higher_order
from analyzer.trace.modes import no_dispatch_modes, unrecorded
from analyzer.trace.recorder import Recorder
from analyzer.trace.replay import replayer
from analyzer.trace.sandbox import RealTensors
from analyzer.trace.signals import NeedsAutograd, WritesWeights
from analyzer.trace.simulator import Simulator
from analyzer.trace.standin import SET_DATA, StandIn
from analyzer.trace.values import swap
from handles.names import category_within

GRADIENTS = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
ESCAPES = frozenset({Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__})
_REQUIRES_GRAD = torch._C.TensorBase.requires_grad.__get__
_SPECIAL = GRADIENTS | ESCAPES | {Tensor.tolist, SET_DATA, _REQUIRES_GRAD, F.scaled_dot_product_attention}
_OURS = ATOMS | {StandIn}
_ORDINARY = frozenset({FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType})
_AUGMENTED = frozenset(
    f"__i{name}__" for name in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()
)
_redispatch = getattr(torch.overrides, "redispatch_function", None)


def is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return (name.endswith("_") and not name.endswith("__") and name != "requires_grad_") or name in _AUGMENTED


def written_by(func: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch function may write to."""
    everything = [*args, *kwargs.values()]
    if isinstance(func, (OpOverload, OpOverloadPacket)):
        overloads = [func] if isinstance(func, OpOverload) else [getattr(func, name) for name in func.overloads()]
        return everything if any(overload._schema.is_mutable for overload in overloads) else []
    name = getattr(func, "__name__", "")
    if is_in_place(func) or name == "__setitem__" or kwargs.get("inplace"):
        return everything[:1]
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return everything
    if func in (F.batch_norm, F.instance_norm) and (kwargs.get("training") or kwargs.get("use_input_stats")):
        return [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return [kwargs.get("out")]


class Guard(TorchFunctionMode):
    """Keeps a real run that has no dispatch mode away from the user's tensors."""

    def __init__(self, tensors: RealTensors) -> None:
        super().__init__()
        self.tensors = tensors
        self.wrote = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = swap((args, kwargs or {}), Tensor, self.tensors.redirect)
        if self.tensors.holds(written_by(func, args, kwargs)):
            self.wrote = True
            raise WritesWeights
        return func(*args, **kwargs)


class Watch(TorchFunctionMode):
    """The dispatch tracer's function mode."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._simulated = isinstance(recorder, Simulator)
        self._quick = self._simulated and not recorder.autograd
        recorder.functions = self

    def __enter__(self) -> Watch:
        super().__enter__()
        if isinstance(self._recorder, Simulator) and self._quick and not hasattr(self, "_call"):
            self._call = replayer(self._recorder)
        return self

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func not in _SPECIAL:
            if type(func) is MethodWrapperType and (self._quick or type(args[0]) is StandIn):  # an attribute
                return func(*args)
            if self._quick and type(func) in _ORDINARY:
                return self._call(func, args, kwargs or {})
        recorder, kwargs = self._recorder, kwargs or {}
        if isinstance(func, HigherOrderOperator):
            return run_higher_order(recorder, func, args, kwargs)
        if func == SET_DATA:
            return self._set_data(*args)
        if func in GRADIENTS and not recorder.autograd:
            raise recorder.stop(NeedsAutograd())
        if func in ESCAPES or func is Tensor.tolist:
            return self._read(func, args, kwargs)
        if func == _REQUIRES_GRAD:
            caller = sys._getframe(1)
            if self._simulated and caller.f_code.co_name == "_validate_device":
                return False  # flex attention has no backward kernel on the CPU, which meta weights pass for
            ours = caller.f_globals.get("__name__", "").startswith(("torch.", "analyzer."))
            if not recorder.autograd and not ours and torch.is_grad_enabled():  # it turned autograd on, and checks
                raise recorder.stop(NeedsAutograd())
        if not self._quick and (kwargs or not _OURS.issuperset(map(type, args))):
            # A parameter reached through a global must neither get a gradient nor, in a real run, be written.
            args, kwargs = swap((args, kwargs), Tensor, self._adopt)
        if func is F.scaled_dot_product_attention and args and args[0].is_nested and not recorder.autograd:
            return self._nested_attention(args, kwargs)
        return self._with_autograd(func, types, args, kwargs) if recorder.autograd else func(*args, **kwargs)

    def _adopt(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            return tensor
        return self._recorder.adopt(tensor) if tensor.requires_grad or not self._simulated else tensor

    def _with_autograd(self, func: Any, types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """With autograd on, the dispatcher shows only an operator's pieces; they keep its category."""
        recorder = self._recorder
        if (func is F.multi_head_attention_forward or func in GRADIENTS) and _redispatch is not None:
            with self:  # to see the calls inside too
                return _redispatch(func, types, args, kwargs)
        category = None if recorder.category else category_within(getattr(func, "__name__", "").partition(".")[0])
        if category is None:
            return func(*args, **kwargs)
        recorder.category = category
        try:
            return func(*args, **kwargs)
        finally:
            recorder.category = None

    def _set_data(self, tensor: Tensor, new: Tensor) -> None:
        recorder = self._recorder
        new = recorder.adopt(new)
        if isinstance(recorder, Simulator) and isinstance(new, StandIn):
            recorder.rebind(tensor, new)
        else:
            with unrecorded():
                recorder.adopt(tensor).data = new

    def _read(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A real tensor's memory is read. In a simulation it may have been written from a stand-in since."""
        recorder = self._recorder
        tensor = recorder.adopt(args[0])
        if isinstance(tensor, StandIn):
            return getattr(tensor, func.__name__)(*args[1:], **kwargs)
        if func in ESCAPES:
            recorder.escape()
        return func(tensor, *args[1:], **kwargs)

    def _nested_attention(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A jagged tensor takes attention apart before it reaches the dispatcher."""
        recorder = self._recorder
        with no_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            result = recorder.unseen(F.scaled_dot_product_attention(*args, **kwargs))
        op = operator_of(torch.ops.aten.scaled_dot_product_attention.default).describe(args, kwargs, result)
        recorder.record(op)
        return result
