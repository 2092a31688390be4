"""The autograd pass: run it, and charge each of its operators to the module whose forward made the node."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from analyzer.errors import AnalysisError
from analyzer.trace.describe import show_specs, spec_of, tensors_in
from analyzer.trace.recorder import Recorder
from analyzer.trace.scopes import is_scope_frame
from analyzer.trace.signals import stack

_next_number = torch._C._autograd._get_sequence_nr
_running_node = torch._C._current_autograd_node


class Ledger:
    """Autograd numbers its nodes as it makes them. Noting the number at each change of scope tells whose a node is."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers: list[int] = []
        self._owners: list[tuple[int, str | None]] = []
        self._regions = {0: 0}  # call -> the call that started the checkpoint around it, or itself
        self._last = 0
        self._base = 0  # whose work it is when a checkpoint runs its function again, outside any module
        self.in_backward = False
        self.mark()

    def mark(self) -> None:
        self._numbers.append(_next_number())
        self._owners.append((self._recorder.scopes.current or self._base, self._recorder.category))

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        caller = self._recorder.scopes.calls[call].parent
        outer = self._regions.get(caller, caller)
        self._regions[call] = outer if outer != caller else caller if _called_by_checkpoint() else call
        self.mark()

    def left(self, call: int, output: Any) -> None:
        self.mark()

    def locate(self, args: tuple) -> tuple[int, str, str | None]:
        recorder = self._recorder
        current = recorder.scopes.current
        node = _running_node()
        if node is None:
            return current, "backward" if self.in_backward else "forward", recorder.category
        number = node._sequence_nr()
        category = None
        if number < _next_number():  # the node that stores a gradient has no number, and goes with the one before
            self._last, category = self._owners[bisect.bisect_right(self._numbers, number) - 1]
        if not self.in_backward:
            return self._last, "forward", category
        if current:
            return current, "recompute", recorder.category
        base = self._regions.get(self._last, self._last)
        if base != self._base:
            self._base = base
            self.mark()
        if torch.is_grad_enabled():
            return base, "recompute", recorder.category
        return self._last, "backward", category


def _called_by_checkpoint() -> bool:
    scopes_seen = 0
    for frame in stack():
        scopes_seen += is_scope_frame(frame)
        if scopes_seen == 2:
            return False
        if frame.f_code.co_filename == checkpoint.__file__:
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


def differentiate(loss: Tensor, adopt: Callable[[Tensor], Tensor]) -> None:
    """``loss.backward()``, with the function mode left on. ``adopt`` returns a leaf as it is if it is ours."""
    _check_leaves(loss, adopt)
    # One thread, so that scopes and node numbers mean the same on every device.
    with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def _check_leaves(loss: Tensor, adopt: Callable[[Tensor], Tensor]) -> None:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(function for function, _ in node.next_functions)
            leaf = getattr(node, "variable", None) if node.name() == "torch::autograd::AccumulateGrad" else None
            if type(leaf) is torch.nn.Parameter and adopt(leaf) is not leaf:
                raise AnalysisError(
                    f"the loss depends on a parameter ({show_specs([spec_of(leaf)])}) that is reached from outside the "
                    "model, and whose .grad would be written; make it an attribute of the model or an input"
                )
