"""The one tracker of storages, for stand-ins and real tensors alike."""

from __future__ import annotations

import itertools
import weakref
from typing import Any


class _Life(weakref.ref):
    """Its callback is a list's ``append``. Python code there would swallow a Ctrl-C, and lose the storage's end."""

    __slots__ = ("nbytes", "number")
    nbytes: int
    number: int


class _Temporary:
    """Memory that an operator takes and gives back."""


class StorageTracker:
    """Logs when storages begin and end, and keeps none alive.

    A storage that the run made is numbered by the position in the log at which it began. Others are negative.
    """

    def __init__(self) -> None:
        self.log: list[_Life] = []  # a storage of the run appears twice; an input that is let go, once
        self.other_numbers = itertools.count(-1, -1)
        self._lives: dict[int, _Life] = {}  # by the id of the storage
        self._in_place: dict[int, int] = {}  # a position in the log -> the storage that could be written over

    def __contains__(self, storage: Any) -> bool:
        """Whether the run made this storage."""
        life = self._lives.get(id(storage))
        return life is not None and life() is storage and life.number >= 0

    def begin(self, storage: Any, nbytes: int) -> None:
        log = self.log
        life = self._lives[id(storage)] = _Life(storage, log.append)
        life.nbytes = nbytes
        life.number = len(log)
        log.append(life)

    def end(self, storage: Any) -> None:
        """The storage gives up its memory and lives on, as when it is resized to nothing. It may begin again."""
        life, spent = self._lives.pop(id(storage)), _Life(_Temporary())
        spent.nbytes, spent.number = life.nbytes, life.number
        self.log[life.number] = spent  # the first one goes, and with it the callback for the storage's real end
        self.log.append(spent)

    def begin_unless_known(self, storages: list[Any], given: list[Any]) -> None:
        """Track the storages behind an operator's result, but for those that it was ``given``."""
        for storage in storages:
            if storage not in given and storage not in self:
                self.begin(storage, storage.nbytes())

    def temporary(self, *sizes: int) -> None:
        """Storages that are alive together for a moment."""
        held = [_Temporary() for _ in sizes]
        for position, nbytes in enumerate(sizes):
            self.begin(held[position], nbytes)

    def number(self, storage: Any, *, frees: int = 0) -> int:
        """Any storage's number. For one from before the run, the log can show that its end ``frees`` some bytes."""
        life = self._lives.get(id(storage))
        if life is None or life() is not storage:
            life = self._lives[id(storage)] = _Life(storage, self.log.append if frees else None)
            life.nbytes, life.number = frees, next(self.other_numbers)
        return life.number

    def begun_since(self, position: int) -> list[tuple[int, int]]:
        """The bytes and the number of each storage that began from there on in the log."""
        return [(life.nbytes, i) for i, life in enumerate(self.log[position:], position) if life.number == i]

    def any_alive(self) -> bool:
        return sum(nbytes for nbytes, number in self.changes() if number >= 0) > 0

    def mark_in_place(self, position: int, operand: Any) -> None:
        """Without a dispatch mode, torch would write the result that begins here in the log over this storage."""
        self._in_place[position] = self.number(operand)

    def overwrites(self) -> dict[int, int]:
        """For each result that torch would write over an operand, that operand's storage."""
        changes = self.changes()
        return {position: changes[position][1] for position in self._in_place if changes[position][0] < 0}

    def changes(self) -> list[tuple[int, int]]:
        """For each entry of the log, the bytes gained or lost, and the storage's number."""
        changes = [(life.nbytes if life.number == i else -life.nbytes, life.number) for i, life in enumerate(self.log)]
        for (
            position,
            operand,
        ) in self._in_place.items():  # free the operand first, if it ends before anything else begins
            for later in range(position + 1, len(changes)):
                if changes[later] == (-changes[position][0], operand):
                    changes[position], changes[later] = changes[later], changes[position]
                    break
                if changes[later][0] > 0:
                    break
        return changes
