"""The numbers of one analysis as plain data, and the questions that can be asked of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from analyzer.analysis.rollup import roll_up
from analyzer.errors import AnalysisError, AnalysisWarning, UnknownNameError, unknown_name
from analyzer.graph import PHASES, STAGES, Generation
from analyzer.notes import NoteKind
from handles import TensorSpec
from handles.records import CONVENTIONS

OPERATOR_METRICS = (*CONVENTIONS, "activations", "bytes")
MODULE_METRICS = ("params", "trainable_params", "active_params", "saved_bytes")
MODES = ("train", "eval", "mixed", "exported")
METRICS = (*OPERATOR_METRICS, "effective_macs", "comm_bytes", *MODULE_METRICS)
PLAIN = {"effective_macs": "macs", "active_params": "params"}  # the count that each of these is a part of


class ModuleRow(NamedTuple):
    """One module, with figures that are its own and not its children's. Parents come first."""

    name: str
    parent: int  # index of the owner; -1 for the root
    kind: str  # the class name
    calls: int  # entries in the forward pass
    params: int
    trainable_params: int
    saved_bytes: int
    output_shapes: tuple[tuple[int, ...], ...]  # of its first call
    output_bytes: int  # of its first call


class Entry(NamedTuple):
    """The summed cost of one operator in one module, phase and stage."""

    module: int
    operator: str
    category: str
    phase: str
    calls: int
    macs: int
    flops: int
    fvcore: int
    thop: int
    activations: int
    bytes: int
    masked_macs: int = 0  # the part of ``macs`` that is for pairs which an attention mask rules out
    stage: str = ""  # one of STAGES, where the model generates tokens
    comm_bytes: int = 0  # for each call of a collective, the bytes of its whole tensor
    group_size: int = 0  # the ranks in that collective; 0 for any other operator

    @property
    def amounts(self) -> tuple[int, ...]:
        """All its numbers, from ``calls`` on."""
        return (*self[4:-3], self.comm_bytes)

    @property
    def effective_macs(self) -> int:
        return self.macs - self.masked_macs


class Exchange(NamedTuple):
    """The calls of one kind of collective in one module and phase."""

    module: str
    phase: str
    operator: str
    group_size: int
    calls: int
    comm_bytes: int


class Unknown(NamedTuple):
    """Calls, in one module, of an operator that has no handle."""

    module: int
    operator: str
    calls: int


class Tie(NamedTuple):
    """Parameters that a module holds, and that count toward an earlier module which holds them too."""

    module: str
    counted_in: str
    params: int


class Moment(NamedTuple):
    """A point on the curve of memory over the step."""

    bytes: int
    module: int
    phase: str


_NOT_IN_REPR = ("timeline", "cache_overlap")


@dataclass(frozen=True)
class Memory:
    """Bytes of tensor storage. ``peak`` is all that is alive at once, weights and optimizer state included.

    ``cache`` is the KV cache or recurrent state after the call. It is None in a report that was saved without it.
    """

    params: int
    buffers: int
    inputs: int
    outputs: int
    saved: int
    gradients: int
    optimizer: int
    peak: int
    peak_module: str
    device: str
    timeline: tuple[Moment, ...] = ()
    # An older file has neither, and is still equal to a new report of the same model.
    cache: int | None = field(default=None, compare=False, kw_only=True)
    # The bytes of ``buffers``, ``inputs`` and ``outputs`` that are the cache.
    cache_overlap: tuple[int, int, int] = field(default=(0, 0, 0), compare=False, kw_only=True)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in _NOT_IN_REPR)
        return f"Memory({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Counts:
    modules: tuple[ModuleRow, ...]
    entries: tuple[Entry, ...]
    unknown: tuple[Unknown, ...]
    inputs: tuple[TensorSpec, ...]
    memory: Memory
    notes: tuple[str, ...]
    tracer_used: str
    generation: Generation | None = field(default=None, kw_only=True)
    # These two are labels, so reports that differ only in them are equal. An older file has neither.
    model_name: str = field(default="", compare=False, kw_only=True)
    mode: str = field(default="", compare=False, kw_only=True)  # one of MODES
    # Set where the model is spread over processes. All but the parameters is then this rank's alone.
    rank: int | None = field(default=None, compare=False, kw_only=True)
    world_size: int = field(default=1, compare=False, kw_only=True)
    # Each module's own. None in an older file, which does not know the masks either.
    _active_params: tuple[int, ...] | None = field(default=None, compare=False, kw_only=True)
    _ties: tuple[Tie, ...] = field(default=(), compare=False, kw_only=True)  # an older file has none
    _note_kinds: frozenset[NoteKind] = field(default=frozenset(), compare=False, kw_only=True)  # not saved

    @property
    def macs(self) -> int:
        """Multiply-accumulates of matrix products, convolutions, attention and recurrent gates."""
        return self.total("macs")

    @property
    def flops(self) -> int:
        """Twice ``macs``, plus all other floating-point arithmetic."""
        return self.total("flops")

    @property
    def activations(self) -> int:
        """Output elements of convolutions and matrix products."""
        return self.total("activations")

    @property
    def params(self) -> int:
        """Parameter elements; tied ones count once."""
        return self.total("params")

    @property
    def trainable_params(self) -> int:
        """Parameter elements that require a gradient."""
        return self.total("trainable_params")

    @property
    def active_params(self) -> int:
        """Parameter elements that one token uses: routed experts by their share, and none that the call never reads."""
        return self.total("active_params")

    @property
    def collectives(self) -> tuple[Exchange, ...]:
        """What this rank exchanges with others, summed by module, phase, kind of collective and size of its group."""
        sums: dict[tuple[str, str, str, int], tuple[int, int]] = {}
        for entry in self.entries:
            if entry.comm_bytes:
                key = self.modules[entry.module].name, entry.stage or entry.phase, entry.operator, entry.group_size
                calls, nbytes = sums.get(key, (0, 0))
                sums[key] = calls + entry.calls, nbytes + entry.comm_bytes
        return tuple(Exchange(*key, *amounts) for key, amounts in sums.items())

    @property
    def unknown_ops(self) -> dict[str, int]:
        """Calls of each operator that has no handle. Empty means that the totals are whole."""
        return _sum_by((item.operator, item.calls) for item in self.unknown)

    @property
    def uncalled_modules(self) -> set[str]:
        """Modules that were never entered, and own no module that was."""
        entered = roll_up(self._parents, enumerate(row.calls for row in self.modules))
        return {row.name for row, calls in zip(self.modules, entered) if not calls}

    def total(self, metric: str = "macs", *, module: str = "", phase: str | None = None) -> int:
        """One module's count, its children included. ``phase=None`` sums all phases.

        Where the model generates tokens, the phases ``"prefill"`` and ``"decode"`` are parts of ``"forward"``.
        """
        return self._rolled(metric, phase)[self._find(module)]

    def by_module(self, metric: str = "macs", *, phase: str | None = None) -> dict[str, int]:
        """Every module's count, its children included; ``""`` is the root."""
        return dict(zip(self._index, self._rolled(metric, phase)))

    def by_operator(self, metric: str = "macs", *, module: str = "", phase: str | None = None) -> dict[str, int]:
        """A module's count split by operator, zeros left out."""
        return self._split("operator", metric, module, phase)

    def by_category(self, metric: str = "macs", *, module: str = "", phase: str | None = None) -> dict[str, int]:
        """A module's count split by category, zeros left out."""
        return self._split("category", metric, module, phase)

    def by_phase(self, metric: str = "macs", *, module: str = "") -> dict[str, int]:
        """A module's count split into forward, backward and recompute, zeros left out."""
        return self._split("phase", metric, module, None)

    @cached_property
    def _parents(self) -> list[int]:
        return [row.parent for row in self.modules]

    @cached_property
    def _index(self) -> dict[str, int]:
        return {row.name: index for index, row in enumerate(self.modules)}

    @cached_property
    def _sums(self) -> dict[tuple[str, str | None], list[int]]:
        return {}

    def _find(self, module: str) -> int:
        if module not in self._index:
            raise unknown_name("module", module, self._index)
        return self._index[module]

    def _or_plain(self, metric: str) -> str:
        if metric not in PLAIN or knows(self, metric):
            return metric
        message = f"This report was saved before {metric} was counted, so {PLAIN[metric]} is given; analyze it again."
        warnings.warn(message, AnalysisWarning, stacklevel=4)
        return PLAIN[metric]

    def _select(self, metric: str, phase: str | None) -> Iterable[tuple[Entry, int]]:
        if metric in MODULE_METRICS:
            raise AnalysisError(f"{metric} belongs to modules, not to operators or phases; use by_module({metric!r})")
        if metric not in METRICS:
            raise UnknownNameError(f"no metric named {metric!r}; choose from {', '.join(map(repr, METRICS))}")
        if phase is not None and phase not in (*PHASES, *STAGES):
            raise unknown_name("phase", phase, (*PHASES, *STAGES))
        return ((entry, getattr(entry, metric)) for entry in self.entries if phase in (None, entry.phase, entry.stage))

    def _rolled(self, metric: str, phase: str | None) -> list[int]:
        metric = self._or_plain(metric)
        if (metric, phase) not in self._sums:
            own: Iterable[tuple[int, int]]
            if metric == "active_params" and phase is None:
                own = enumerate(self._active_params or ())
            elif metric in MODULE_METRICS and phase is None:
                own = enumerate(getattr(row, metric) for row in self.modules)
            else:
                own = ((entry.module, amount) for entry, amount in self._select(metric, phase))
            self._sums[metric, phase] = roll_up(self._parents, own)
        return self._sums[metric, phase]

    def _split(self, key: str, metric: str, module: str, phase: str | None) -> dict[str, int]:
        within, chosen = subtree(self, module), self._select(self._or_plain(metric), phase)
        return _sum_by((getattr(entry, key), n) for entry, n in chosen if n and entry.module in within)


def knows(counts: Counts, metric: str) -> bool:
    """False for a figure that the release which saved the report did not count."""
    return metric not in (*PLAIN, "comm_bytes") or counts._active_params is not None


def figures_that_differ(*reports: Counts) -> list[str]:
    """Those of PLAIN that all these reports know, and that are not the plain count in at least one."""
    known = (metric for metric in PLAIN if all(knows(counts, metric) for counts in reports))
    return [metric for metric in known if any(c.total(metric) != c.total(PLAIN[metric]) for c in reports)]


def subtree(counts: Counts, module: str) -> range:
    """The indices of a module and its descendants, which follow it without a gap."""
    names = [row.name for row in counts.modules]
    if module not in names:
        raise unknown_name("module", module, names)
    first = names.index(module)
    stop = first + 1
    while stop < len(names) and counts.modules[stop].parent >= first:
        stop += 1
    return range(first, stop)


def depends_on_data(counts: Counts) -> bool:
    """Whether values decided the work, in an analysis that was made in this process."""
    return not counts._note_kinds.isdisjoint((NoteKind.DEPENDS_ON_DATA, NoteKind.ASSUMED_ONES))


def _sum_by(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for key, amount in pairs:
        sums[key] = sums.get(key, 0) + amount
    return sums
