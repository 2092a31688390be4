"""What each kernel reads from memory and writes to it."""

from __future__ import annotations

from typing import NamedTuple

from analyzer.predict.fusion.grouping import Group
from analyzer.predict.fusion.steps import Read, Step, Value


class Launch(NamedTuple):
    group: Group
    step: Step  # the heaviest, on whose node it is shown
    reads: list[Read]
    writes: list[Value]

    @property
    def is_generated(self) -> bool:
        return bool(self.group.loops[0].steps)


def launches_of(groups: list[Group]) -> list[Launch]:
    """A value that only its own kernel reads is never written."""
    reads = [_reads(group) for group in groups]
    wanted = {read.value for each in reads for read in each}
    launches = []
    for group, each in zip(groups, reads):
        first = group.loops[0]
        if not first.steps:
            launches.append(Launch(group, first.step, each, first.step.outputs))
            continue
        values = (loop.step.outputs[0] for loop in group.loops)
        writes = [value for value in values if value in wanted or value.is_result or value.home is not None]
        steps = (step for loop in group.loops for step in loop.steps)
        launches.append(
            Launch(group, max(steps, key=lambda step: (step.elements * step.cost, step.node)), each, writes)
        )
    return launches


def _reads(group: Group) -> list[Read]:
    """For a generated kernel, each value once, with all the parts of it that are read."""
    if not group.loops[0].steps:
        return group.loops[0].loads
    own = {loop.step.outputs[0] for loop in group.loops}
    found: dict[Value, Read] = {}
    for loop in group.loops:
        for load in loop.loads:
            if load.value not in own:
                found[load.value] = _union(found[load.value], load) if load.value in found else load
    return list(found.values())


def _union(one: Read, other: Read) -> Read:
    if one.elements < other.elements:
        one, other = other, one
    is_within = one.place == other.place and one.elements == one.place.spec.numel
    elements = one.elements if is_within else min(one.elements + other.elements, one.value.elements)
    return Read(one.value, one.place, elements, max(one.access, other.access))
