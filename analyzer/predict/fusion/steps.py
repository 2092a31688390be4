"""The records of a pass as a compiler sees it: values that are written once, and the simple steps between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from analyzer.graph import Kernel, Placement


class Kind(Enum):
    POINTWISE = auto()  # each element of the result is a formula of a few elements of the operands
    REDUCTION = auto()
    CONCAT = auto()
    UPDATE = auto()  # writes into the buffer of its first operand
    LIBRARY = auto()  # a kernel that the compiler calls as it is


class Access(IntEnum):
    """Which element of an operand goes with each turn of a loop. Of two in a row, the larger holds."""

    ALIGNED = 0  # each element once
    BROADCAST = 1
    SCATTERED = 2  # a slice, a window or a look-up


@dataclass(eq=False, slots=True)
class Value:
    """What a storage holds from one write to the next."""

    place: Placement
    elements: int
    nbytes: int  # of the GPU's memory, if it gets a buffer of its own
    maker: Step | None = None  # None for what was there before the pass
    home: Value | None = None  # the value in whose buffer it is written
    is_result: bool = False  # it outlives the pass
    is_returned: bool = False  # the caller has it too, so it must not be written over
    users: list[Step] = field(default_factory=list)

    @property
    def is_output(self) -> bool:
        """Whether it must be written to memory, whatever reads it."""
        return self.is_result or self.is_returned

    @property
    def owner(self) -> Value:
        """The value that its buffer was made for."""
        while self.home is not None and self.home.home is not None:
            self.home = self.home.home
        return self.home or self


class Read(NamedTuple):
    value: Value
    place: Placement
    elements: int  # the distinct ones
    access: Access = Access.ALIGNED


@dataclass(eq=False, slots=True)
class Step:
    kind: Kind
    source: Kernel  # the eager kernel that it is a part of; for a library's, the kernel to call
    node: int
    graph: int  # nothing is fused across graphs, which end where the host reads a value
    reads: list[Read]
    elements: int  # the turns of its loop
    outputs: list[Value] = field(default_factory=list)
    cost: int = 1  # scalar operations in a turn
    is_repeatable: bool = True  # the backward pass may compute it again
    has_effect: bool = False  # it runs even if nothing uses its result
    is_shared: bool = False  # its one user stands for several
    is_partial: bool = False  # the first stage of a reduction
    is_window: bool = False  # it reads each element several times
    is_stored: bool = False  # its result goes to memory whoever uses it
    is_rowwise: bool = False  # a reduction over adjacent elements, so that one thread block holds a whole row
    is_inner: bool = False  # a reduction along the innermost dimension, among others

    def needs_in_memory(self, operand: Value) -> bool:
        return self.kind is Kind.LIBRARY or (self.kind is Kind.UPDATE and self.reads[0].value is operand)


def connect(steps: Sequence[Step]) -> list[Step]:
    """The steps that have an effect. Each value's ``users`` become those among them that read it."""
    for step in steps:
        for value in (*step.outputs, *(read.value for read in step.reads)):
            value.users = []
    alive = []
    for step in reversed(steps):
        if step.has_effect or step.outputs[0].users or step.outputs[0].is_output:
            alive.append(step)
            for read in step.reads:
                users = read.value.users
                if not users or users[-1] is not step:
                    users.append(step)
    return alive[::-1]
