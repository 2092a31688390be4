"""The collectives of a traced pass, and which of them run beside the kernels.

A trace shows no streams, so that is told from what torch's engines call. DTensor uses functional collectives, whose
results are needed at once. DDP starts its all-reduces as asynchronous, and FSDP2 has streams of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from analyzer.graph import Node
from handles import Op
from handles.collectives import Collective, collective_of

COMMUNICATION = "communication"


class Overlap(Enum):
    NONE = auto()
    AHEAD = auto()  # it can start when the one before it has arrived, as FSDP's gathers do
    BEHIND = auto()  # nothing waits for it until the pass ends
    JOIN = auto()  # no collective, but that wait


class Exchange(NamedTuple):
    collective: Collective
    stride: int = 1  # between the ranks of its group
    overlap: Overlap = Overlap.NONE

    @property
    def is_behind(self) -> bool:
        return self.overlap is Overlap.BEHIND


JOIN = Exchange(Collective("all_reduce", 0, 1), overlap=Overlap.JOIN)


class Exchanges:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def of(self, op: Op) -> Exchange | None:
        if (collective := collective_of(op)) is None:
            return None
        if op.name.startswith("c10d::"):
            if self._has_fsdp and collective.kind == "all_gather":
                return Exchange(collective, self._tensor_size, Overlap.AHEAD)
            reduces = collective.kind in ("all_reduce", "reduce_scatter")
            if reduces and op not in self._in_forward and (self._has_fsdp or op.args.get("async_op", True)):
                return Exchange(collective, self._tensor_size, Overlap.BEHIND)
        return Exchange(collective)

    @cached_property
    def _has_fsdp(self) -> bool:
        """It alone gathers into one buffer and copies the parts out."""
        names = {node.op.name for node in self._nodes}
        return "c10d::_allgather_base_" in names and any("split_with_sizes_copy" in name for name in names)

    @cached_property
    def _in_forward(self) -> set[Op]:
        return {node.op for node in self._nodes if node.phase == "forward" and node.op.name.startswith("c10d::")}

    @cached_property
    def _tensor_size(self) -> int:
        """The GPUs of a tensor-parallel group are taken to be neighbours, with the replicas that far apart."""
        functional = (collective_of(node.op) for node in self._nodes if node.op.name.startswith("_c10d_functional"))
        return max((collective.group_size or 1 for collective in functional if collective), default=1)
