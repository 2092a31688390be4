"""What a user asks of an estimate beyond its own figures, and the arithmetic that answers it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from analyzer.errors import AnalysisError
from analyzer.predict.times import Time
from analyzer.render.table import limit
from analyzer.render.time_rows import AUTO

_MS_PER_HOUR = 3_600_000


class Work(NamedTuple):
    """All that a job has to get through."""

    amount: int
    unit: str  # "tokens" or "samples", as the field of a Time is named


class Span(NamedTuple):
    """A predicted figure with its range."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> Span:
        return Span(*(factor * figure for figure in self))


@dataclass(frozen=True)
class EstimateView:
    max_depth: int | str | None = AUTO
    work: Work | None = None
    price: float | None = None  # of a GPU-hour, in any currency
    measured_ms: float | None = None  # of a real call or step
    largest_batch: int | None = None  # where it was searched for; 0 if none fits
    most_tokens: int | None = None  # likewise, for a length

    def __post_init__(self) -> None:
        is_auto = isinstance(self.max_depth, str) and self.max_depth.strip().lower() == AUTO
        object.__setattr__(self, "max_depth", AUTO if is_auto else limit("max_depth", self.max_depth, 0))

    def hours_per_ms(self, time: Time) -> float | None:
        """The GPU-hours that the work takes for each millisecond of a step."""
        if self.work is None:
            return None
        if not (in_a_step := getattr(time, self.work.unit)):
            raise AnalysisError(f"the model's inputs have no {self.work.unit} to count")
        return self.work.amount / in_a_step * time.gpus / _MS_PER_HOUR

    def gpu_hours(self, time: Time) -> Span | None:
        factor = self.hours_per_ms(time)
        return None if factor is None else Span(time.ms, *time.ms_range).times(factor)

    def cost(self, time: Time) -> Span | None:
        hours = self.gpu_hours(time)
        return None if hours is None or self.price is None else hours.times(self.price)

    def measured_utilization(self, time: Time) -> tuple[float, float] | None:
        """MFU and HFU, from the counts and the measured time alone."""
        if self.measured_ms is None:
            return None
        possible = time.peak_flops * self.measured_ms / 1e3
        return time.model_flops / possible, time.hardware_flops / possible


PLAIN = EstimateView()
