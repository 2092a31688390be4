"""What each kernel reads from memory and writes to it."""

from __future__ import annotations

from typing import NamedTuple

from analyzer.predict.fusion.grouping import Group
from analyzer.predict.fusion.steps import Read, Step, Value


class Launch(NamedTuple):
    group: Group
    node: int  # the one that it is shown on
    reads: list[Read]
    writes: list[Value]

    @property
    def step(self) -> Step:
        return self.group.loops[0].step

    @property
    def is_generated(self) -> bool:
        return bool(self.group.loops[0].steps)


def launches_of(groups: list[Group]) -> list[Launch]:
    """A value that only its own kernel reads is never written."""
    reads = [_reads(group) for group in groups]
    wanted = {read.value for each in reads for read in each}
    launches = []
    for group, node, each in zip(groups, _nodes(groups), reads):
        writes = [value for loop in group.loops for value in loop.step.outputs]
        if group.loops[0].steps:
            writes = [value for value in writes if value in wanted or value.is_output or value.home is not None]
        launches.append(Launch(group, node, each, writes))
    return launches


def _nodes(groups: list[Group]) -> list[int]:
    """The node of each kernel's heaviest step, among those that keep it after its operands and before its users."""
    latest: dict[Group, int] = {}
    for group in reversed(groups):
        latest[group] = min([max(loop.step.node for loop in group.loops), *(latest[user] for user in group.feeds)])
    chosen: dict[Group, int] = {}
    for group in groups:
        earliest = max((chosen[needed] for needed in group.needs), default=0)
        steps = (step for loop in group.loops for step in loop.steps if earliest <= step.node <= latest[group])
        chosen[group] = max(((step.elements * step.cost, step.node) for step in steps), default=(0, latest[group]))[1]
    return list(chosen.values())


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
