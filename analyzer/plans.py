"""The result of a search for plans."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from analyzer.analysis.quantities import parse_quantity
from analyzer.errors import AnalysisError
from analyzer.files.atomic import write_atomically
from analyzer.predict.plans import Plan, Search
from analyzer.render.estimate_view import Work
from analyzer.render.formats import format_among
from analyzer.render.frames import data_frame
from analyzer.render.plan_table import FORMATS, PlanView, plan_rows, plans_text
from analyzer.render.table import limit
from analyzer.render.table_text import TableText, preformatted


@dataclass(frozen=True, kw_only=True, repr=False)
class Plans(Search, Sequence[Plan]):
    """The plans that fit, fastest first. It is a sequence of plain data, and prints as its table."""

    @property
    def fewest_gpus(self) -> int | None:
        """If no plan fits, the fewest GPUs on which one would, if any number would do. ``smallest`` is that plan."""
        return None if self.smallest is None else self.smallest.parallel.gpus

    def table(
        self,
        *,
        top: int | None = 10,
        tokens: float | str | None = None,
        price: float | None = None,
        width: int | None = 100,
    ) -> str:
        """The ``top`` plans, or all for None.

        With the ``tokens`` of a whole job, such as ``"2T"``, it has the days. With the ``price`` of a GPU-hour as well,
        it has the cost.
        """
        return TableText(plans_text(self, self._view(top, tokens, price), limit("width", width, 1)))

    def to_pandas(self, *, tokens: float | str | None = None, price: float | None = None) -> Any:
        """A DataFrame with the CSV's columns and a row for each plan that fits. The options are those of ``table``."""
        header, rows = plan_rows(self, self._view(None, tokens, price))
        return data_frame(header, rows if self.plans else [])

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        top: int | None = 10,
        tokens: float | str | None = None,
        price: float | None = None,
    ) -> None:
        """Write a .txt, .csv, .md or .tex file. The options are those of ``table``; CSV has every plan."""
        write_atomically(path, FORMATS[format_among(path, FORMATS)](self, self._view(top, tokens, price)))

    def _view(self, top: int | None, tokens: float | str | None, price: float | None) -> PlanView:
        if price is not None and (isinstance(price, bool) or not isinstance(price, Real) or not 0 < price < math.inf):
            raise AnalysisError(f"price= takes a number above 0, such as 2.5, not {price!r}")
        if price is not None and tokens is None:
            raise AnalysisError("price= is that of a GPU-hour, and needs the size of the job; add tokens=")
        if tokens is not None and any(plan.tokens_per_second is None for plan in self.plans):
            raise AnalysisError("tokens= does not apply, since the model's input is not a batch of sequences of tokens")
        work = None if tokens is None else Work(parse_quantity(tokens, "fvcore"), "tokens")  # a count without a unit
        return PlanView(limit("top", top, 1), work, price=price and float(price))

    def __getitem__(self, index: Any) -> Any:
        return self.plans[index]

    def __len__(self) -> int:
        return len(self.plans)

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return preformatted(self.table(width=None))
