"""Play tasks through the queue between the host, which issues them, and the GPU, which runs them one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from analyzer.predict.gpu import Gpu
from analyzer.predict.speed import fitted, host
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.exchanges import Exchange, Overlap
from analyzer.predict.speed.links import CONTENTION, Links, links_of
from analyzer.predict.speed.pace import slowest_of
from analyzer.predict.speed.rates import FAMILIES, Family, Rates, efficiency_of, limits, overlapped, rates_of
from analyzer.predict.speed.tasks import Task


class Busy(NamedTuple):
    """The GPU's seconds for some work, by what bounds them."""

    compute: float
    memory: float
    starting: float  # what each launch takes however small it is


class Machine:
    """The slowest of some ``gpus``, its host and its links. The constants are the fitted ones, except in a fit."""

    def __init__(
        self,
        gpu: Gpu,
        chip: Chip,
        families: Mapping[str, Family] = FAMILIES,
        shared: Mapping[str, float] = fitted.SHARED,
        links: Links | None = None,
        gpus: int = 1,
    ) -> None:
        self.links, self.gpus = links or links_of(gpu), gpus
        self.launch = 1e-6 * (gpu.launch_us or host.USUAL_LAUNCH_US)
        self._rates: dict[str, Rates] = rates_of(gpu, chip, shared)
        for dtype, rates in self._rates.items():
            if efficiency_of(dtype) == "tensor":
                self._rates[dtype] = rates._replace(flops=rates.flops / slowest_of(gpus, gpu))
        self._families, self._shared = families, shared
        self._known: dict[tuple[Demand, ...], Busy] = {}

    def busy(self, demands: tuple[Demand, ...]) -> Busy:
        if (found := self._known.get(demands)) is None:
            found = self._known[demands] = Busy(*map(sum, zip((0, 0, 0), *map(self._one, demands))))
        return found

    def exchanging(self, exchange: Exchange) -> float:
        """The seconds for which it has the links."""
        collective, stride, _ = exchange
        return self.links.seconds(collective.kind, collective.nbytes, self.links.traced(collective, stride))

    def _one(self, demand: Demand) -> Busy:
        """Instructions that only move data, as in a copy that transposes, are counted with the memory."""
        parts = arithmetic, memory, instructions = limits(
            demand, self._families[demand.family], self._rates[demand.dtype]
        )
        seconds = overlapped(parts, self._shared["overlap"])
        starting = 1e-6 * self._shared["microseconds to start a kernel"] * demand.launches
        is_compute = arithmetic > 0 and max(arithmetic, instructions) > memory
        return Busy(seconds, 0, starting) if is_compute else Busy(0, seconds, starting)


class _LinkStream:
    """The collectives of a traced pass, which have the links one at a time."""

    def __init__(self) -> None:
        self._free = self._gathered = 0.0

    def resumed(self, overlap: Overlap, seconds: float, done: float, issued: float) -> float:
        """When the kernels after a collective can go on. Those before it are ``done``."""
        now = max(done, issued)
        if overlap is Overlap.NONE:
            return now + seconds
        if overlap is Overlap.JOIN:
            return max(now, self._free)
        if overlap is Overlap.BEHIND:
            self._free = max(now, self._free) + seconds
            return now + CONTENTION * seconds
        # The reduction that was issued last comes after this gather on the links, and is delayed by it.
        arrived = max(self._gathered, issued) + seconds
        self._free = max(self._free + seconds, arrived)
        self._gathered = max(now + CONTENTION * seconds, arrived)
        return self._gathered


def finishing_times(
    tasks: Sequence[Task], machine: Machine, *, gpu_factor: float = 1, host_factor: float = 1, link_factor: float = 1
) -> list[float]:
    """The second at which each task is done, from an idle GPU. The factors make each part slower.

    The GPU starts on a task of several launches, such as a recurrent layer, while the host issues the rest of them.
    """
    unit, issued, done = machine.launch * host_factor, 0.0, 0.0
    ends: list[float] = []
    launched: list[float] = []  # the ends of the tasks that took a place in the queue
    stream = _LinkStream()
    for _, _, _, (demands, issuing, waits, exchange), overhead in tasks:
        if len(launched) >= host.QUEUE_LENGTH:
            issued = max(issued, launched[-host.QUEUE_LENGTH])
        issued += unit * (overhead + issuing)
        if exchange:
            done = stream.resumed(exchange.overlap, link_factor * machine.exchanging(exchange), done, issued)
        seconds, launches = gpu_factor * sum(machine.busy(demands)), sum(demand.launches for demand in demands)
        later = 1 - 1 / max(launches, 1)  # the share of the task that follows its first launch
        done = max(done + seconds, issued + seconds - later * min(seconds, unit * issuing))
        ends.append(done)
        if demands:
            launched.append(done)
        if waits:
            issued = done
    return ends
