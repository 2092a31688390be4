"""A traced pass as stretches of time, one for each visit to a unit, and what the units hold and hand on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from analyzer.predict.ranks.replica import Replica
from analyzer.predict.speed.tasks import Task
from handles import TensorSpec


class Stretch(NamedTuple):
    unit: int
    is_backward: bool  # with what a checkpoint computes again
    seconds: float  # as the pass is played on one GPU
    host: float  # the seconds that the host works for it, mostly ahead of the GPU


class Held(NamedTuple):
    """A weight."""

    units: tuple[int, ...]  # in order; several if it is tied
    nbytes: int  # as the pass reads it
    gradient: TensorSpec | None
    is_narrowed: bool  # it is kept in float32


def stretches_of(replica: Replica, tasks: Sequence[Task], ends: Sequence[float], launch: float) -> list[Stretch]:
    """``ends`` are the tasks' finishing times. Units are told as in ``Replica.unit_of_node``."""
    rows: list[list] = []
    unit, is_backward, start, last = 0, False, 0.0, replica.units - 1
    for task, end in zip(tasks, ends):
        is_backward = is_backward or task.phase in ("backward", "recompute")
        if (own := replica.unit_of_call[task.call]) is not None:
            unit = own
        elif unit == last - 1 and not is_backward and replica.called_blocks:
            unit = last
        if not rows or rows[-1][:2] != [unit, is_backward]:
            rows.append([unit, is_backward, 0.0, 0.0])
        rows[-1][2] += end - start
        rows[-1][3] += launch * (task.overhead + task.work.issuing)
        start = end
    return [Stretch(*row) for row in rows]


def weights_of(replica: Replica) -> list[Held]:
    lifetimes = replica.graph.lifetimes
    return [
        Held(
            tuple(sorted({replica.unit_of_module[module] for module in weight.modules})),
            weight.nbytes,
            None if weight.gradient is None else lifetimes.stored[weight.gradient].spec,
            place in replica.narrowed,
        )
        for place, weight in enumerate(lifetimes.weights)
    ]


def bytes_entering(replica: Replica) -> list[int]:
    """For each unit, what the blocks before it have made and it or a later one reads, in the forward pass.

    What is made before the blocks for all of them, such as a mask, each stage of a pipeline makes for itself.
    """
    lifetimes, made, read = replica.graph.lifetimes, dict[int, tuple[int, int]](), dict[int, int]()
    for node, unit in zip(lifetimes.nodes, replica.unit_of_node):
        for kernel in node.kernels if node.phase == "forward" else ():
            for tensor in kernel.inputs:
                read[tensor.storage] = max(unit, read.get(tensor.storage, 0))
            for tensor in kernel.outputs:
                if unit and tensor.storage >= 0:
                    made.setdefault(tensor.storage, (unit, tensor.spec.nbytes))
    changes = [0] * (replica.units + 1)
    for storage, (unit, nbytes) in made.items():
        if read.get(storage, 0) > unit:
            changes[unit + 1] += nbytes
            changes[read[storage] + 1] -= nbytes
    return list(accumulate(changes))
