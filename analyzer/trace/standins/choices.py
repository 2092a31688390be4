"""Operators that pick indices out of scores, such as argmax, topk and multinomial."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from analyzer.trace.standins.plans import Plan

CHOICES = frozenset(f"aten::{name}" for name in "argmax argmin max min topk multinomial sort argsort".split())


class Choice(NamedTuple):
    """For each of ``rows``, ``picks`` indices out of ``width``, along ``dim`` of the scores."""

    rows: int
    width: int
    picks: int
    dim: int
    shape: tuple[int, ...]  # of the scores

    def arranged(self, table: Tensor) -> Tensor:
        """A table of [rows, picks], or one row for all, with the dimensions in the scores' order."""
        others = self.shape[: self.dim] + self.shape[self.dim + 1 :]
        return table.expand(self.rows, self.picks).reshape(*others, self.picks).movedim(-1, self.dim)


def choice_of(plan: Plan) -> Choice | None:
    """None for an overload that gives no indices, and for scores that are empty or no floats."""
    op = plan.work.op
    if not (plan.fresh and plan.fresh[-1][1].dtype is torch.int64 and "float" in op.inputs[0].dtype):
        return None
    shape, dim = op.inputs[0].shape, op.args.get("dim", -1)
    if dim is None or not shape:
        shape, dim = (math.prod(shape),), 0
    if not all(shape):
        return None
    rows = math.prod(shape) // shape[dim]
    return Choice(rows, shape[dim], math.prod(plan.fresh[-1][1].shape) // rows, dim % len(shape), shape)
