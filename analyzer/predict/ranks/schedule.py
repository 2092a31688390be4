"""The length of a step on a 1F1B pipeline whose stages are unequal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class StageTime(NamedTuple):
    """Seconds. The passes are of one micro-batch, with their sends."""

    forward: float
    backward: float
    tail: float  # once, after its last backward pass: the gradients' reduction and the optimizer


def step_seconds(stages: Sequence[StageTime], micro_batches: int) -> float:
    """The longest of the paths that stay with one stage from its first micro-batch to its last.

    A stage waits for its first input, and for its first gradient once it has run the forward passes that 1F1B lets it
    run ahead. At the end it waits likewise for its last gradient, which then goes on through the stages before it.

    >>> step_seconds([StageTime(1, 2, 0)] * 4, 8) == (8 + 4 - 1) * (1 + 2)
    True
    """
    after = sum(stage.forward + stage.backward for stage in stages)
    longest = before = rest = 0.0
    for index, (forward, backward, tail) in enumerate(stages):
        after -= forward + backward
        ahead = min(len(stages) - index, micro_batches)
        stalls = [max(0.0, after - (ahead - 1) * own) for own in (forward, backward)]
        stalled = sum(stalls) if micro_batches > ahead else max(stalls)
        busy = micro_batches * (forward + backward)
        longest = max(longest, before + busy + stalled + max(tail, rest))
        # For the next stage: from the step's start to its first input, and from its last gradient to the step's end.
        before, rest = before + forward, backward + max(tail, rest)
    return longest
