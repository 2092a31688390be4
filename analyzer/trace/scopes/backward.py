"""Charge each operator of the autograd pass to the call whose forward made its node."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.trace.scopes.calls import Position, Scopes, is_scope_frame
from analyzer.trace.tensors import show_specs, spec_of
from analyzer.trace.torch_internals.clues import is_checkpoint, is_reentrant_checkpoint, stack
from analyzer.trace.torch_internals.dispatcher import next_node_number, node_number, running_node


class NodeOwners:
    """Autograd numbers its nodes as it makes them. Noting the numbers as the run goes tells whose a node is.

    A call's *starter* is the call that started the nearest checkpoint around it. When the checkpoint runs its function
    again, the operators outside any module are the starter's. ``adopt`` gives the sandbox's own form of a tensor.
    """

    def __init__(self, scopes: Scopes, adopt: Callable[[Tensor], Tensor]) -> None:
        self._scopes, self._adopt = scopes, adopt
        self._claimed = next_node_number()
        self._first_numbers = [self._claimed]  # of each run of nodes with one owner
        self._owners: list[tuple[int, str | None, int]] = [(0, None, 0)]  # call, category, starter
        self._starters: dict[int, int] = {}
        self._running_owner = self._running_starter = 0
        self._entries: list[tuple[int, int]] = []  # (the next node's number, call) at each entry into a module
        self._reruns: dict[tuple[int, bool], list[int]] = {}  # (node, is it re-entrant) -> the calls that it ran again
        self._in_backward = False

    def start_backward(self) -> None:
        self._in_backward = True

    def claim(self, call: int, category: str | None) -> None:
        """The nodes made since the last claim are this call's."""
        number = next_node_number()
        if number > self._claimed:
            starter = self._starters.get(call, call)
            owner = call, category, call if starter != call and _in_checkpoint(calls_out=0) else starter
            if self._owners[-1] != owner:
                self._first_numbers.append(self._claimed)
                self._owners.append(owner)
        self._claimed = number

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        caller = self._scopes.calls[call].parent
        if self._in_backward and (node := running_node()) is not None:
            self._reruns.setdefault((node_number(node), is_reentrant_checkpoint(node)), []).append(call)
            if not caller:
                self.locate()
                caller = self._running_starter
        self.claim(caller, None)
        self._entries.append((self._claimed, call))
        if _in_checkpoint(calls_out=1):
            self._starters[call] = caller
        elif caller in self._starters:
            self._starters[call] = self._starters[caller]

    def left(self, call: int, output: Any) -> None:
        self.claim(call, None)

    def locate(self) -> Position:
        """Whose the operator is that runs now."""
        current, _, within = self._scopes.position
        node, category = running_node(), None
        if node is None:
            return current, "backward" if self._in_backward else "forward", within
        if node_number(node) < next_node_number():
            owner = self._owners[bisect.bisect_right(self._first_numbers, node_number(node)) - 1]
            self._running_owner, category, self._running_starter = owner
        elif (leaf := getattr(node, "variable", None)) is not None and self._adopt(leaf) is not leaf:
            # The node that stores a gradient has no number, and otherwise goes with the node before it.
            raise AnalysisError(
                f"the loss depends on a tensor ({show_specs([spec_of(leaf)])}) that is reached from outside the "
                "model, and whose .grad would be written; make it an attribute of the model or an input"
            )
        if not self._in_backward:
            return self._running_owner, "forward", category
        if is_reentrant_checkpoint(node):
            self._running_starter = self._running_owner
        if current or torch.is_grad_enabled():
            return current or self._running_starter, "recompute", within
        return self._running_owner, "backward", category

    def repeated_calls(self) -> dict[int, int]:
        """For each call that a checkpoint made in the backward pass, the earlier call that it repeats.

        A checkpoint's calls were made in a row, so they are found as the same row of modules beside its node. A
        re-entrant checkpoint makes its node before its calls; any other is set off by a node among its last calls.
        """
        numbers, calls = [number for number, _ in self._entries], [call for _, call in self._entries]
        modules = [self._scopes.calls[call].module for call in calls]
        repeated: dict[int, int] = {}
        for (node, reentrant), rerun in self._reruns.items():
            after, limit = bisect.bisect_right(numbers, node), bisect.bisect_left(calls, rerun[0])
            while rerun:  # nested checkpoints run one row after another
                wanted = [self._scopes.calls[call].module for call in rerun]
                starts = [after] * reentrant + list(range(max(after - len(rerun), 0), after + 1))
                lengths = [_common_length(modules[start:limit], wanted) for start in starts]
                length = max(lengths)
                for call, earlier in zip(rerun[:length], calls[starts[lengths.index(length)] :]):
                    repeated[call] = repeated.get(earlier, earlier)
                rerun = rerun[length or 1 :]
        return repeated


class PhasesOnly(NodeOwners):
    """Tells an operator's phase and not its call, which is quicker where only the total memory is wanted."""

    def claim(self, call: int, category: str | None) -> None:
        pass

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        pass

    def locate(self) -> Position:
        if not self._in_backward:
            return 0, "forward", None
        return 0, "recompute" if self._scopes.current or torch.is_grad_enabled() else "backward", None


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(int.__eq__, first, second)))


def _in_checkpoint(calls_out: int) -> bool:
    """Whether a checkpoint was started in the module call that is this many out from the innermost."""
    for frame in stack():
        calls_out -= is_scope_frame(frame)
        if calls_out < 0:
            return False
        if is_checkpoint(frame):
            return True
    return False
