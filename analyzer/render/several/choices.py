"""What a user asks of the table."""

from __future__ import annotations

import re
from dataclasses import dataclass

from analyzer.errors import AnalysisError
from analyzer.render.summary import LABELS
from analyzer.render.table import View

COUNT_UNITS = ("", "K", "M", "G", "T", "P", "E")  # by power of 1000
_UNIT = re.compile(r"(1|[kmgtpeb]?) ?(?:(mac|flop)s?)?")
_MOST_DECIMALS = 9
_LABEL = re.compile(r"[A-Za-z0-9_:./+-]+")


@dataclass(frozen=True)
class Choices:
    """The options of ``side_by_side``, as they were given. Making one checks them."""

    convention: str | None = None
    unit: str | None = None
    memory: bool = False
    best: bool = True
    caption: str | None = None
    label: str | None = None
    decimals: int | None = None

    def __post_init__(self) -> None:
        metric, named = self.metric, self._unit_parts()[1]
        if {named, metric} == {"macs", "flops"}:
            raise AnalysisError(
                f"the unit {self.unit!r} counts {LABELS[named]}, but the convention is {metric}; "
                "give the unit as a letter alone, such as G"
            )
        if self.decimals is not None and not (type(self.decimals) is int and 0 <= self.decimals <= _MOST_DECIMALS):
            raise AnalysisError(f"decimals must be a whole number from 0 to {_MOST_DECIMALS}, not {self.decimals!r}")
        if self.caption is not None and not isinstance(self.caption, str):
            raise AnalysisError(f"the caption must be text, not {self.caption!r}")
        if self.label is not None and not (isinstance(self.label, str) and _LABEL.fullmatch(self.label)):
            raise AnalysisError(f"{self.label!r} cannot be a LaTeX label; write it like tab:models, without spaces")

    @property
    def metric(self) -> str:
        """The convention. A unit such as GFLOPs chooses it too."""
        return View(convention=self.convention or self._unit_parts()[1] or "macs").convention

    @property
    def count_name(self) -> str:
        """For the heading. Papers call fvcore's and thop's counts FLOPs or MACs, so the unit may name them so."""
        return LABELS[self._unit_parts()[1] or self.metric]

    @property
    def power(self) -> int | None:
        """The count's unit as a power of 1000, or None if the figures are to decide."""
        return self._unit_parts()[0]

    def _unit_parts(self) -> tuple[int | None, str]:
        text = "auto" if self.unit is None else str(self.unit).strip().lower()
        if text == "auto":
            return None, ""
        found = _UNIT.fullmatch(text)
        if found is None or not (found[1] or found[2]):
            raise AnalysisError(f"no unit named {self.unit!r}; choose from K, M, G, T, P and E, or 1 for exact counts")
        prefix = {"1": "", "b": "G"}.get(found[1], found[1].upper())  # B is a billion
        return COUNT_UNITS.index(prefix), f"{found[2]}s" if found[2] else ""
