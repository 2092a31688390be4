"""When the buffers of a compiled pass begin and end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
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
        others = _events_by_node(lifetimes, untouched)
        for launch, ending in zip(launches, _endings(launches)):
            self._run(launch, ending, [] if launch.is_generated else others.pop(launch.step.node, []))
        for events in others.values():
            self.events += events
        # The graph's caller holds its inputs until it returns, even those that the model replaces.
        self.events += [event for event in lifetimes.events if event.storage < 0]

    def storage_of(self, value: Value) -> int:
        begun = self._begun.get(value.owner)
        return value.owner.place.storage if begun is None else begun.storage

    def _run(self, launch: Launch, ending: list[Value], others: list[Event]) -> None:
        node = launch.step.node
        spare = [
            read.value
            for read in launch.reads
            if launch.is_generated and read.access is Access.ALIGNED and read.value in ending
        ]
        for value in launch.writes:
            owner = value.owner
            if owner.nbytes and owner not in self._begun:
                event = self._begun[owner] = Event(owner.nbytes, next(self._numbers), node)
                old = next((old for old in spare if _are_alike(old, value)), None)
                if old is not None and owner is value:
                    spare.remove(old)
                    ending.remove(old)
                    self.overwrites[event.storage] = self.storage_of(old)
                    self._end(old, node)
                self.events.append(event)
        self.events += others
        for owner in ending:
            self._end(owner, node)

    def _end(self, owner: Value, at: int) -> None:
        nbytes, storage, node = self._begun[owner]
        self.events.append(Event(-nbytes, storage, node))
        if node < self._backward_from <= at:
            self.saved[node] += nbytes


def _are_alike(old: Value, new: Value) -> bool:
    return old.nbytes == new.nbytes and old.place.spec.dtype == new.place.spec.dtype


def _endings(launches: list[Launch]) -> list[list[Value]]:
    """For each kernel, the buffers that it is the last to use."""
    last, results = {}, set()
    for position, launch in enumerate(launches):
        for value in (*(read.value for read in launch.reads), *launch.writes):
            last[value.owner] = position
            if value.is_result:
                results.add(value.owner)
    endings: list[list[Value]] = [[] for _ in launches]
    for owner, position in last.items():
        if owner.nbytes and owner not in results:
            endings[position].append(owner)
    return endings


def _events_by_node(lifetimes: Lifetimes, storages: Container[int]) -> dict[int, list[Event]]:
    found: dict[int, list[Event]] = defaultdict(list)
    for event in lifetimes.events:
        if event.storage in storages:
            found[event.node].append(event)
    return found
