"""Write a module's call into a recording a second time, with no code run: its calls, operators and storages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from analyzer.graph import Call, Kernel, Placement
from analyzer.trace.recording import Recording
from analyzer.trace.standins.layout import Storage
from analyzer.trace.standins.tensor import StandIn, stand_in
from analyzer.trace.tensors import ATOMS, tensors_in

_new = tuple.__new__  # several times faster than calling a named tuple


class Mark(NamedTuple):
    """Where a recording stands as a module's forward begins."""

    call: int
    calls: int
    nodes: int
    log: int
    other_number: int  # the storages without events that are numbered later have lower ones
    inputs: list[tuple[int, int]]  # the number of each one's storage, and its offset there

    @classmethod
    def of(cls, recording: Recording, inputs: list[StandIn]) -> Mark:
        scopes, tracker = recording.scopes, recording.storages
        places = [(tracker.number(tensor.standin_storage), tensor.standin_layout.offset) for tensor in inputs]
        lengths = len(scopes.calls), len(recording.nodes), len(tracker.log)
        return cls(scopes.current, *lengths, next(tracker.other_numbers), places)


class NotReplayable(Exception):
    pass


class Replay:
    """All that was recorded since ``start``, by a call that has just returned ``output``.

    The call must have left nothing behind but that output, and the output must be new tensors without values.
    """

    def __init__(self, recording: Recording, start: Mark, output: Any) -> None:
        self._recording, self._start, tracker = recording, start, recording.storages
        self._calls, self._nodes = recording.scopes.calls[start.calls :], recording.nodes[start.nodes :]
        self._events = [(life.number, life.nbytes) for life in tracker.log[start.log :]]
        self._events_by_node = [length - start.log for length in recording.log_lengths(start.nodes)]
        tensors = tensors_in(output)
        if any(type(tensor) is not StandIn or tensor.standin_storage.value is not None for tensor in tensors):
            raise NotReplayable
        self._sizes = {tracker.number(tensor.standin_storage): tensor.standin_storage.size for tensor in tensors}
        begun = {number for position, (number, _) in enumerate(self._events, start.log) if number == position}
        ended = {number for position, (number, _) in enumerate(self._events, start.log) if number != position}
        if not ended <= begun or begun - ended != self._sizes.keys():
            raise NotReplayable
        self._make_output = _maker_of(output, tracker.number)

    def run(self, inputs: list[StandIn]) -> Any:
        """Record it as the current call's work. Gives the output."""
        recording, scopes, then = self._recording, self._recording.scopes, self._start
        now, position = Mark.of(recording, inputs), scopes.position
        calls = {then.call: now.call, **{then.calls + i: now.calls + i for i in range(len(self._calls))}}
        scopes.calls += [_new(Call, (module, calls[caller])) for module, caller in self._calls]
        numbers, alive, done = _Renumbering(then, now, recording), dict[int, Storage](), 0
        for (op, call, _, scopes.category, copied, kernels), events in zip(self._nodes, self._events_by_node):
            self._log(self._events[done:events], alive)
            scopes.current, done = calls[call], events
            recording.add(op, copied, kernels and tuple(map(numbers.kernel, kernels)))
        self._log(self._events[done:], alive)
        scopes.move_to(position)
        return self._make_output(alive)

    def _log(self, events: list[tuple[int, int]], alive: dict[int, Storage]) -> None:
        """A storage's end is logged as it is let go."""
        for number, nbytes in events:
            if number in alive:
                del alive[number]
            else:
                alive[number] = Storage(self._sizes.get(number, nbytes))
                self._recording.storages.begin(alive[number], nbytes)


class _Renumbering(dict):
    """From the numbers of the first call's storages to those of the second's."""

    def __init__(self, then: Mark, now: Mark, recording: Recording) -> None:
        pairs = list(zip(then.inputs, now.inputs))
        super().__init__((old, new) for (old, _), (new, _) in pairs)
        self._moves = {old: after - before for (old, before), (_, after) in pairs}  # of an input, within its storage
        self._then, self._shift, self._other_numbers = then, now.log - then.log, recording.storages.other_numbers

    def __missing__(self, number: int) -> int:
        if number >= self._then.log:
            self[number] = number + self._shift
        else:
            self[number] = next(self._other_numbers) if number < self._then.other_number else number
        return self[number]

    def kernel(self, kernel: Kernel) -> Kernel:
        return _new(Kernel, (kernel.op, self._placed(kernel.inputs), self._placed(kernel.outputs)))

    def _placed(self, tensors: tuple[Placement, ...]) -> tuple[Placement, ...]:
        return tuple(
            _new(Placement, (spec, strides, offset + self._moves.get(number, 0), device, self[number]))
            for spec, strides, offset, device, number in tensors
        )


def _maker_of(value: Any, number_of: Callable[[Storage], int]) -> Callable[[dict[int, Storage]], Any]:
    """A function that makes the like of ``value`` in other storages, by the numbers of its own. It holds no tensor."""
    cls = type(value)
    if cls in ATOMS:
        return lambda storages: value
    if cls is StandIn:
        layout, number = value.standin_layout, number_of(value.standin_storage)
        return lambda storages: stand_in(layout, storages[number])
    if cls in (tuple, list):
        items = [_maker_of(item, number_of) for item in value]
        return lambda storages: cls(make(storages) for make in items)
    if isinstance(value, dict) and hasattr(cls, "__dataclass_fields__"):  # one of diffusers' outputs
        fields = {name: _maker_of(item, number_of) for name, item in value.items()}
        return lambda storages: cls(**{name: make(storages) for name, make in fields.items()})
    raise NotReplayable
