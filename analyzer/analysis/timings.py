"""The numbers of one profile as plain data, and what follows from them and the counts of the same model."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from analyzer.analysis.counts import Counts
from analyzer.analysis.rollup import roll_up

SLOWEST, FASTEST = 1, 1e30  # the rates that a roof may have; beyond them, what follows from one may overflow
_METRICS = ("macs", "flops", "fvcore", "bytes")


class Roof(NamedTuple):
    """The most that the device can do."""

    peak_flops: float  # FLOP/s of a matrix product, at two FLOPs to a MAC
    bandwidth: float  # bytes/s, read plus written
    dtype: str  # what the model's products are computed in
    measured: tuple[str, ...] = ()  # which of "peak_flops" and "bandwidth" were measured, and not given

    @property
    def ridge(self) -> float:
        """The intensity, in FLOPs per byte, from which compute is the bound."""
        return self.peak_flops / self.bandwidth


class ModuleTime(NamedTuple):
    """One module over one forward pass, all its calls together. A spread is an interquartile range over the passes."""

    calls: int
    own_ms: float  # the median; time in the modules that it calls is left out
    own_spread_ms: float
    spread_ms: float  # of its time with its children's
    order: int = 0  # its rank among the modules by first call
    classes: tuple[str, ...] = ()  # the names of its class and that class's bases
    params: int = 0  # elements of its own parameters, tied ones too
    read: int = 0  # elements of its arguments
    written: int = 0  # elements of its results
    input_shapes: tuple = ()  # of its first call: per argument, (shape,) for a tensor and a tuple of such for a list


class Layer(NamedTuple):
    """The time and work of a module, with its children's or without. A rate is None where it has no meaning."""

    module: int  # the index in ``Counts.modules``
    name: str
    kind: str
    calls: int
    ms: float
    spread_ms: float
    share: float  # of the whole model's time, from 0 to 1
    macs: int
    flops: int
    fvcore: int
    bytes: int
    roof: Roof

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.ms * 1e3 if self.flops and self.ms else None

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.ms * 1e3 if self.bytes and self.ms else None

    @property
    def tops(self) -> float | None:
        """10^12 of the ``fvcore`` count per second, so a MAC is one operation."""
        return self.fvcore / self.ms / 1e9 if self.fvcore and self.ms else None

    @property
    def intensity(self) -> float | None:
        """FLOPs per byte."""
        return self.flops / self.bytes if self.bytes else None

    @property
    def bound(self) -> str | None:
        """``"compute"`` or ``"memory"``: whichever the roof allows less of."""
        if not self.flops and not self.bytes:
            return None
        return "compute" if self.flops >= self.bytes * self.roof.ridge else "memory"

    @property
    def roof_share(self) -> float | None:
        """The least time that the roof allows, over the time taken. Data that stays in a cache can take it past 1."""
        least = max(self.flops / self.roof.peak_flops, self.bytes / self.roof.bandwidth)
        return least * 1e3 / self.ms if least and self.ms else None


@dataclass(frozen=True, repr=False)
class Timings:
    """``modules`` lines up with the ``modules`` of the Counts that the methods take."""

    modules: tuple[ModuleTime, ...]
    plain_ms: float  # the median latency of the whole model, without instrumentation
    plain_spread_ms: float
    roof: Roof
    device: str  # as torch spells it
    hardware: str  # for people, such as "x86_64, 4 threads"
    repeats: int
    warmup: int
    notes: tuple[str, ...] = ()
    kept: tuple[int, ...] | None = None  # the modules that a filter left, with their descendants

    @property
    def total_ms(self) -> float:
        """The sum of all own times, whatever the filter."""
        return math.fsum(time.own_ms for time in self.modules)

    def layers(self, counts: Counts, *, own: bool = False) -> list[Layer]:
        """The modules that ran and that the filter keeps, parents first; with ``own``, less their children's part.

        A module's time with its children's is the sum of their own medians, so the figures add up as counts do.
        """
        parents = [row.parent for row in counts.modules]
        columns: list[list] = [[time.own_ms for time in self.modules], *self._own_counts(counts)]
        ran = [time.calls for time in self.modules]
        if not own:
            ran, *columns = (roll_up(parents, enumerate(column)) for column in (ran, *columns))
        total, layers = self.total_ms, []
        for index in self._kept():
            if ran[index]:
                row, time = counts.modules[index], self.modules[index]
                ms, macs, flops, fvcore, nbytes = (column[index] for column in columns)
                timing = (time.calls, ms, time.own_spread_ms if own else time.spread_ms, ms / total if total else 0.0)
                layers.append(Layer(index, row.name, row.kind, *timing, macs, flops, fvcore, nbytes, self.roof))
        return layers

    def overall(self, counts: Counts) -> Layer:
        """All that the filter keeps as one layer, each module once. It has a spread only if it is the whole model."""
        if self.kept is None:
            return self.layers(counts)[0]
        layers = self.layers(counts, own=True)
        ms, share = (math.fsum(getattr(layer, field) for layer in layers) for field in ("ms", "share"))
        macs, flops, fvcore, nbytes = (sum(getattr(layer, metric) for layer in layers) for metric in _METRICS)
        calls = sum(layer.calls for layer in layers)
        return Layer(0, "", "", calls, ms, 0.0, share, macs, flops, fvcore, nbytes, self.roof)

    def total(self, counts: Counts, metric: str) -> int:
        """A count of the whole model, or of the modules that ran and that the filter keeps, with all inside them."""
        if self.kept is None:
            return counts.total(metric)
        amounts = counts.by_module(metric)
        kept = {layer.module: layer.name for layer in self.layers(counts)}
        return sum(amounts[name] for index, name in kept.items() if counts.modules[index].parent not in kept)

    def _kept(self) -> Iterable[int]:
        return range(len(self.modules)) if self.kept is None else self.kept

    def _own_counts(self, counts: Counts) -> list[list[int]]:
        """Work in a module that could not be timed, as in TorchScript, goes where its time went: to its owner."""
        homes: list[int] = []
        for index, (row, time) in enumerate(zip(counts.modules, self.modules)):
            homes.append(index if time.calls or not index else homes[row.parent])
        columns = [[0] * len(homes) for _ in _METRICS]
        for entry in counts.entries:
            for column, metric in zip(columns, _METRICS):
                column[homes[entry.module]] += getattr(entry, metric)
        return columns
