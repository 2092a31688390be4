"""``profile``: time every module inside whole forward passes."""

from __future__ import annotations

import numbers
import statistics
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from analyzer.analysis.rollup import charged_modules, roll_up
from analyzer.analysis.timings import FASTEST, SLOWEST, ModuleTime, Timings
from analyzer.api import analyze
from analyzer.errors import AnalysisError
from analyzer.lookalikes import THOP, mistaken_for
from analyzer.measure.clocks import Clock, clock_for, describe_hardware, device_among, find_device
from analyzer.measure.progress import progress_bar
from analyzer.measure.result import Profile
from analyzer.measure.roof import find_roof
from analyzer.measure.selection import class_names
from analyzer.measure.stage import Stage
from analyzer.trace import guarded_interrupts
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.tensors import spec_of, specs_of
from handles.registry import Handle

_NOTABLE_SHARE = 0.1


@mistaken_for(THOP)
def profile(
    model: Any,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | int | torch.device | None = None,
    warmup: int = 2,
    repeats: int = 10,
    peak_flops: float | None = None,
    bandwidth: float | None = None,
    progress: bool = True,
    handles: Mapping[Any, Handle] | None = None,
) -> Profile:
    """Run ``model`` without gradients, and set each module's time beside its counts and the device's roof.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.ReLU())
    >>> result = profile(model, torch.ones(3, 7))
    >>> result["layer_name_list"], result["flops_list"]
    (['0'], [105])

    thop's function of this name is ``analyzer.thop.profile``.

    Args:
        model: an ``nn.Module`` with real weights. It is left as it was, and each pass starts from that state.
        inputs: a tuple of positional arguments; anything else is one argument.
        kwargs: keyword arguments.
        device: ``"cpu"``, ``"cuda"`` or ``"cuda:N"``, to run a copy there. The default is where the model is.
        warmup: rounds that are not timed. A round is one instrumented pass and one plain one.
        repeats: rounds that are timed.
        peak_flops: the device's matmul rate in FLOP/s, at two FLOPs to a MAC. The default is to measure it.
        bandwidth: the device's memory bandwidth in bytes/s. The default is to measure it.
        progress: show a bar during a long run, if standard error is a terminal.
        handles: cost functions by operator name or module class, as for ``analyze``.
    """
    warmup, repeats = _whole("warmup", warmup, 0), _whole("repeats", repeats, 1)
    peak_flops, bandwidth = _rate("peak_flops", peak_flops), _rate("bandwidth", bandwidth)
    wanted = None if device is None else find_device(device)
    stage = Stage(model, inputs, kwargs, wanted)
    where = wanted or device_among(stage.devices)
    watch, traffic = _Stopwatch(stage, clock_for(where)), _Traffic()
    with (
        guarded_interrupts(),
        torch.cuda.device(where) if where.type == "cuda" else nullcontext(),
        progress_bar(1 + 2 * (warmup + repeats), enabled=progress) as advance,
    ):
        stage.rehearse(traffic.listen)
        counts = analyze(stage.model, stage.args, stage.kwargs, tracer="dispatch", handles=handles)
        advance()
        turns = [watch.time_modules, watch.time_plain]
        for _ in range(warmup + repeats):
            for turn in turns:
                turn()
                advance()
            turns.reverse()  # so that neither always runs on what the other left in the caches
        convolves = counts.by_category().get("conv", 0) > _NOTABLE_SHARE * counts.macs
        roof = find_roof(where, stage.dtype or torch.float32, peak_flops, bandwidth, convolves=convolves)
    own, plain = watch.own[warmup:], watch.plain[warmup:]
    parents = [module.parent for module in stage.modules]
    inclusive = [roll_up(parents, enumerate(times)) for times in own]
    modules = tuple(
        ModuleTime(
            watch.calls[index],
            statistics.median(own_ms),
            _spread(own_ms),
            _spread(inclusive_ms),
            classes=class_names(stage.originals[index], stage.modules[index].kind),
            params=stage.params[index],
            **traffic.modules.get(index, {}),
        )
        for index, (own_ms, inclusive_ms) in enumerate(zip(zip(*own), zip(*inclusive)))
    )
    notes = stage.caveats()
    if watch.varied or any(calls not in (0, row.calls) for calls, row in zip(watch.calls, counts.modules)):
        notes.append("The modules that ran changed from pass to pass, so times and counts may be of different work.")
    setting = (roof, str(where), describe_hardware(where), repeats, warmup, tuple(notes))
    return Profile(counts, Timings(modules, statistics.median(plain), _spread(plain), *setting), stage.originals)


class _Stopwatch:
    """Marks every entry and exit. Each interval is the own time of one module, so together they cover the pass."""

    def __init__(self, stage: Stage, clock: Clock) -> None:
        self._stage, self._clock = stage, clock
        self.own: list[list[float]] = []  # per pass, per module
        self.plain: list[float] = []
        self.calls: list[int] = []
        self.varied = False

    def time_plain(self) -> None:
        with self._stage.ready() as forward:
            self._clock.start()
            self._clock.mark()
            output = forward()
            self._clock.mark()
            del output  # only now: freeing it is no part of the pass
            self.plain += self._clock.intervals()

    def time_modules(self) -> None:
        self._running: list[int] = []  # the call that is current after each mark
        with self._stage.ready(self._listen) as forward:
            self._clock.start()
            forward()
            intervals = self._clock.intervals()
        size, made = len(self._stage.modules), self._scopes.calls
        own, calls = [0.0] * size, [0] * size
        charged = charged_modules(self._stage.modules, made)
        for call, ms in zip(self._running, intervals):
            own[charged[call]] += ms
        for module, _ in made[1:]:
            calls[module] += 1
        self.varied = self.varied or self.calls not in ([], calls)
        self.calls = list(map(max, self.calls or calls, calls))
        self.own.append(own)

    def _listen(self, scopes: Scopes) -> _Stopwatch:
        self._scopes = scopes
        return self

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        self._running.append(call)
        self._clock.mark()

    def left(self, call: int, output: Any) -> None:
        self._clock.mark()
        self._running.append(self._scopes.calls[call].parent)


class _Traffic:
    """What goes into and out of each module, as the fields of its ModuleTime."""

    def listen(self, scopes: Scopes) -> _Traffic:
        self._scopes = scopes
        self.modules: dict[int, dict[str, Any]] = {}
        return self

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        module, given = self._scopes.calls[call].module, (*args, *kwargs.values())
        if module not in self.modules:
            self.modules[module] = {"order": len(self.modules), "read": 0, "written": 0, "input_shapes": _shapes(given)}
        self.modules[module]["read"] += sum(spec.numel for spec in specs_of(given))

    def left(self, call: int, output: Any) -> None:
        self.modules[self._scopes.calls[call].module]["written"] += sum(spec.numel for spec in specs_of(output))


def _shapes(value: Any, depth: int = 4) -> tuple:
    if isinstance(value, Tensor):
        return (spec_of(value).shape,)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return tuple(_shapes(item, depth - 1) for item in items) if depth else ()


def _spread(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return max(high - low, 0.0)


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise AnalysisError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _rate(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not SLOWEST <= float(value) <= FASTEST:
        raise AnalysisError(
            f"{name} must be a number per second from {SLOWEST:g} to {FASTEST:g}, such as 2e12, not {value!r}"
        )
    return float(value)
