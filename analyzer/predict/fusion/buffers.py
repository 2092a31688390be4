"""When the buffers of a compiled pass begin and end."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Container, Iterator
from itertools import count

from analyzer.graph import Event, Lifetimes
from analyzer.predict.fusion.steps import Access, Value
from analyzer.predict.fusion.traffic import Launch


class Buffers:
    """A buffer begins with the first kernel that writes to it, and ends after the last that reads it.

    The events of ``untouched`` storages, such as a library's workspace, are kept at the nodes where they were.
    """

    def __init__(
        self, launches: list[Launch], lifetimes: Lifetimes, untouched: Container[int], backward_from: int
    ) -> None:
        self.events: list[Event] = []
        self.overwrites: dict[int, int] = {}
        self.saved: dict[int, int] = defaultdict(int)
        self._begun: dict[Value, Event] = {}
        self._numbers = count(len(lifetimes.events))  # above those of the eager storages
        self._backward_from = backward_from
        self._others = deque(_dated(lifetimes.events, untouched))
        for launch, ending in zip(launches, _endings(launches)):
            self._run(launch, ending)
        self._catch_up(len(lifetimes.nodes))
        # The graph's caller holds its inputs until it returns, even those that the model replaces.
        self.events += [event for event in lifetimes.events if event.storage < 0]

    def storage_of(self, value: Value) -> int:
        begun = self._begun.get(value.owner)
        return value.owner.place.storage if begun is None else begun.storage

    def _run(self, launch: Launch, ending: dict[Value, None]) -> None:
        node, spare = launch.node, _replaceable(launch)
        self._catch_up(node - 1)
        for value in launch.writes:
            owner = value.owner
            if owner.nbytes and owner not in self._begun:
                event = self._begun[owner] = Event(owner.nbytes, next(self._numbers), node)
                old = next((old for old in spare.get(value, ()) if old in ending and _are_alike(old, value)), None)
                if old is not None and owner is value:
                    del ending[old]
                    self.overwrites[event.storage] = self.storage_of(old)
                    self._add(self._end_of(old), node)
                self._add(event, node)
        if not launch.is_generated:
            self._catch_up(node)
        for owner in ending:
            self._add(self._end_of(owner), node)

    def _catch_up(self, node: int) -> None:
        while self._others and self._others[0][1] <= node:
            self._add(*self._others.popleft())

    def _end_of(self, owner: Value) -> Event:
        return self._begun[owner]._replace(nbytes=-owner.nbytes)

    def _add(self, event: Event, at: int) -> None:
        self.events.append(event)
        if event.nbytes < 0 and event.node < self._backward_from <= at:
            self.saved[event.node] -= event.nbytes


def _replaceable(launch: Launch) -> dict[Value, list[Value]]:
    """For each result, the operands that its own loop is the last to read, one element for one."""
    last = {load.value: loop for loop in launch.group.loops for load in loop.loads if loop.steps}
    aligned = {read.value for read in launch.reads if read.access is Access.ALIGNED and not read.value.is_returned}
    found = defaultdict(list)
    for old, loop in last.items():
        if old in aligned:
            found[loop.step.outputs[0]].append(old)
    return found


def _are_alike(old: Value, new: Value) -> bool:
    return old.nbytes == new.nbytes and old.place.spec.dtype == new.place.spec.dtype


def _endings(launches: list[Launch]) -> list[dict[Value, None]]:
    """For each kernel, the buffers that it is the last to use."""
    last, results = {}, set()
    for position, launch in enumerate(launches):
        for value in (*(read.value for read in launch.reads), *launch.writes):
            last[value.owner] = position
            if value.is_result:
                results.add(value.owner)
    endings: list[dict[Value, None]] = [{} for _ in launches]
    for owner, position in last.items():
        if owner.nbytes and owner not in results:
            endings[position][owner] = None
    return endings


def _dated(events: list[Event], storages: Container[int]) -> Iterator[tuple[Event, int]]:
    """The events of those storages, each with the last node that had made anything by then."""
    now = 0
    for event in events:
        now = max(now, event.node)
        if event.storage in storages:
            yield event, now
