"""What one pass of the dispatch tracer has found so far. The recorder and its executor add to it."""

from __future__ import annotations

import bisect
import os
import re
from typing import Any

from analyzer.analysis.experts import Use
from analyzer.graph import Event, Kernel, Node
from analyzer.notes import Note, NoteKind
from analyzer.trace.devices.tf32 import Tf32Watch
from analyzer.trace.outcomes import NeedsCuda, NeedsValues, Obstacle
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.storages import StorageTracker
from analyzer.trace.torch_internals.clues import enclosing_function, source_line, stack
from handles import Op
from handles.registry import Handle

_PRODUCT = re.compile(r"mm$|attention$")


class Recording:
    def __init__(self, *, autograd: bool = False, detail: bool = False) -> None:
        self.autograd, self.detail = autograd, detail
        self.scopes = Scopes()
        self.storages = StorageTracker()
        self.nodes: list[Node] = []
        self.formulas: dict[Op, Handle] = {}
        self.notes: dict[NoteKind, Note] = {}
        self.escapes: list[tuple[int, str | None]] = []  # (call, autograd.Function) where memory left torch's hands
        self.obstacle: Obstacle | None = None
        self.communicates = False  # a collective had another rank in its group
        self.tf32 = Tf32Watch()
        self.weights: dict[int, Any] = {}  # the parameters' storages by their ids, which stand for the weights
        self.weight_uses: list[Use] = []
        self.weights_read_aside: set[int] = set()  # by work that does not reach the dispatcher
        self.overwritten: set[int] = set()  # the ids of storages from before the pass that it wrote a part of
        self._early: tuple[Kernel, ...] = ()  # kernels from before the first node
        self._ends: list[int] = []  # for each node, the length of the storages' log after it

    def add(self, op: Op, copied: int = 0, kernels: tuple[Kernel, ...] = ()) -> None:
        if kernels:
            self.tf32.note(kernels)
            kernels, self._early = self._early + kernels, ()
        self._append(op, copied, kernels)

    def add_kernel(self, kernel: Kernel, after: int = -1) -> None:
        """One that no operator is recorded for, as for ``item()``. It goes with a neighbour in the run."""
        if self.nodes:
            self.nodes[after] = self.nodes[after]._replace(kernels=(*self.nodes[after].kernels, kernel))
        else:
            self._early += (kernel,)

    def _append(self, op: Op, copied: int, kernels: tuple[Kernel, ...]) -> None:
        scopes = self.scopes
        self.nodes.append(tuple.__new__(Node, (op, scopes.current, scopes.phase, scopes.category, copied, kernels)))
        self._ends.append(len(self.storages.log))

    def log_lengths(self, start: int) -> list[int]:
        """For each node from ``start`` on, the length of the storages' log after it."""
        return self._ends[start:]

    def rewind(self, nodes: int, escapes: int) -> None:
        """Keep only this many of each."""
        del self.nodes[nodes:], self._ends[nodes:], self.escapes[escapes:]

    def replace_since(self, start: int, op: Op, formula: Handle | None = None, kernels: tuple = ()) -> None:
        """Put one operator in place of ``nodes[start:]``. By default their kernels become its own."""
        kernels = kernels or tuple(kernel for node in self.nodes[start:] for kernel in node.kernels)
        self.rewind(start, len(self.escapes))
        self._append(op, 0, kernels)
        if formula is not None:
            self.formulas[op] = formula

    def relist(self, start: int, kernels: tuple[Kernel, ...]) -> None:
        """Put these kernels in place of those of ``nodes[start:]``. Products go to the nodes that had products."""
        nodes = self.nodes
        homes = [i for i in range(start, len(nodes)) if any(_PRODUCT.search(k.op.name) for k in nodes[i].kernels)]
        if not homes:
            return
        nodes[start:] = [node._replace(kernels=()) for node in nodes[start:]]
        count, seen = sum(bool(_PRODUCT.search(kernel.op.name)) for kernel in kernels), 0
        for kernel in kernels:
            seen += bool(_PRODUCT.search(kernel.op.name))
            home = homes[-1] if seen == count else homes[max(min(seen - 1, len(homes) - 2), 0)]
            nodes[home] = nodes[home]._replace(kernels=(*nodes[home].kernels, kernel))

    def note(self, kind: NoteKind, detail: str = "") -> None:
        """The first note of each kind is kept."""
        if kind not in self.notes:
            self.notes[kind] = Note(kind, self.scopes.module, detail)

    def note_escape(self) -> None:
        self.escapes.append((self.scopes.current, enclosing_function(stack())))

    def stop(self, obstacle: Obstacle) -> Obstacle:
        """Keep the first obstacle, since the model may swallow it, and give this one back to be raised."""
        if self.obstacle is None:
            self.obstacle = obstacle
            if isinstance(obstacle, NeedsValues):
                obstacle.module = self.scopes.module
        return obstacle

    def ask_for_cuda(self) -> Obstacle:
        """The model's current line takes a GPU."""
        return self.stop(NeedsCuda(os.path.basename(source_line()), self.scopes.module))

    def recover_from(self, error: BaseException) -> None:
        """Forget an error that the recorder has worked around."""
        self.obstacle = None if self.obstacle is error else self.obstacle
        self.notes.pop(NoteKind.CAUGHT_ERROR, None)

    def events(self) -> list[Event]:
        """A storage belongs to the operator that was recorded next after it began."""
        ends, last, new = self._ends, len(self.nodes) - 1, tuple.__new__
        return [
            new(Event, (nbytes, number, bisect.bisect_right(ends, number, 0, last) if number >= 0 and ends else -1))
            for nbytes, number in self.storages.changes()
        ]
