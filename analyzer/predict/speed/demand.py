"""What a kernel asks of a GPU, and the table in which each family enters its kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import Chip
from handles.table import qualify


class Demand(NamedTuple):
    """One launch, or several alike. The family's efficiencies in ``fitted.py`` say what each amount costs.

    ``elements`` and ``rows`` are the two amounts that cost instructions, which can take longer than the bytes do.
    Where a family means something else by them than the usual, its function says so.
    """

    family: str
    bytes: float  # read plus written
    elements: float = 0  # usually those that its threads step through
    rows: float = 0  # usually those that each cost a block of threads a start, or a sum across it
    flops: float = 0  # of its products, as far as they are needed
    padded_flops: float = 0  # the same with whole tiles, and the multiprocessors that the last wave leaves idle
    dtype: str = "float32"  # a key of Chip.peaks
    busy: float = 1  # the share of the chip that it has blocks for, where ``padded_flops`` does not say
    launches: int = 1


Model = Callable[[Kernel, Chip], list[Demand]]


class Models(dict[str, Model]):
    """Models by operator name. An in-place operator takes the model of its plain form."""

    def add(self, names: str) -> Callable[[Model], Model]:
        def enter(model: Model) -> Model:
            self.update(dict.fromkeys(qualify(names), model))
            return model

        return enter


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit
