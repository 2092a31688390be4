"""The autograd pass: run it, and charge each of its operators to the module whose forward made the node."""

from __future__ import annotations

import bisect
from typing import Any

import torch
from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.trace.describe import show_specs, spec_of, tensors_in
from analyzer.trace.recorder import Recorder
from analyzer.trace.scopes import is_scope_frame
from analyzer.trace.signals import stack

_next_number = torch._C._autograd._get_sequence_nr
_running_node = torch._C._current_autograd_node


class Ledger:
    """Autograd numbers its nodes as it makes them. Noting the numbers as the run goes tells whose a node is."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen = _next_number()
        self._numbers: list[int] = [self._seen]
        self._owners: list[tuple[int, str | None, int]] = [(0, None, 0)]  # call, category, starter
        self._starters: dict[int, int] = {}  # call -> the call that started the nearest checkpoint around it
        self._last = 0  # the owner of the node that is running
        self._base = 0  # whose work it is when a checkpoint runs its function again, outside any module
        self.in_backward = False

    def claim(self, call: int, category: str | None) -> None:
        """The nodes made since the last claim are this call's."""
        number = _next_number()
        if number > self._seen:
            starter = self._starters.get(call, call)
            owner = call, category, call if starter != call and _in_checkpoint(scopes=0) else starter
            if self._owners[-1] != owner:
                self._numbers.append(self._seen)
                self._owners.append(owner)
        self._seen = number

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        caller = self._recorder.scopes.calls[call].parent
        if self.in_backward and not caller:
            self.locate(())
            caller = self._base
        self.claim(caller, None)
        if _in_checkpoint(scopes=1):
            self._starters[call] = caller
        elif caller in self._starters:
            self._starters[call] = self._starters[caller]

    def left(self, call: int, output: Any) -> None:
        self.claim(call, None)

    def locate(self, args: tuple) -> tuple[int, str, str | None]:
        recorder = self._recorder
        current = recorder.scopes.current
        node = _running_node()
        if node is None:
            return current, "backward" if self.in_backward else "forward", recorder.category
        number = node._sequence_nr()
        category = None
        if number < _next_number():  # the node that stores a gradient has no number, and goes with the one before
            self._last, category, self._base = self._owners[bisect.bisect_right(self._numbers, number) - 1]
        elif (leaf := getattr(node, "variable", None)) is not None and recorder.adopt(leaf) is not leaf:
            raise AnalysisError(
                f"the loss depends on a tensor ({show_specs([spec_of(leaf)])}) that is reached from outside the "
                "model, and whose .grad would be written; make it an attribute of the model or an input"
            )
        if not self.in_backward:
            return self._last, "forward", category
        if isinstance(node, torch.autograd.function.FunctionCtx) and hasattr(node, "run_function"):  # re-entrant
            self._base = self._last
        if current or torch.is_grad_enabled():
            return current or self._base, "recompute", recorder.category
        return self._last, "backward", category


def _in_checkpoint(scopes: int) -> bool:
    """Whether a checkpoint was started in the module call that is this many out from the innermost."""
    for frame in stack():
        scopes -= is_scope_frame(frame)
        if scopes < 0:
            return False
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
    return False


def scalar_loss(output: Any, loss: Any) -> Tensor:
    """What to differentiate: ``loss(output)``, or the output's own loss, or the sum of its floating tensors."""
    if loss is not None:
        result = loss(output)
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = show_specs([spec_of(result)]) if isinstance(result, Tensor) else type(result).__name__
            raise AnalysisError(f"loss= must return a tensor with one element, but it returned {got}")
    else:
        own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
        tensors = [own] if isinstance(own, Tensor) else tensors_in(output) or tensors_in(output, objects=True)
        floating = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        if not floating:
            raise AnalysisError("the model's output has no floating-point tensor to differentiate; pass loss=")
        sums = [tensor.sum().real for tensor in floating if tensor.requires_grad] or [floating[0]]
        result = sum(sums[1:], sums[0])
    if not result.requires_grad:
        raise AnalysisError(
            "backward=True, but nothing needs a gradient: the loss depends on no parameter or input that has "
            "requires_grad set, or the model computes it under no_grad"
        )
    return result


def differentiate(loss: Tensor) -> None:
    """``loss.backward()``, with the function mode left on."""
    with torch._C._DisableAutocast():
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
