"""What a model's calls of the stand-in mean for its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from analyzer.errors import AnalysisError


class Use(Enum):
    """Each with its note, whose subject is the model."""

    CALLED = "calls flash_attn, which is not installed, so torch's fused attention is counted in its place"
    FULL_PRECISION = (
        "gives flash_attn tensors that are neither float16 nor bfloat16, which the real package refuses; "
        "--dtype bfloat16 gives the memory of a real run"
    )
    LONGEST_LENGTHS = "gives flash_attn no valid sequence lengths, so each sequence counts as the longest"
    WINDOW = "gives flash_attn a window, which is left out, so a predicted time is longer than the real one"
    UNEQUAL_LENGTHS = (
        "trains on packed sequences of unequal lengths, for which the memory holds each attention's output twice; "
        "flash_attn holds it once"
    )


_open: list[set[Use]] = []


@contextmanager
def collecting(uses: set[Use]) -> Iterator[None]:
    _open.append(uses)
    try:
        yield
    finally:
        _open.pop()


def record(use: Use) -> None:
    if not _open:  # a module that was imported for a count still has the stand-in's functions
        raise AnalysisError("flash_attn is not installed, and its stand-in is only for counting; install it")
    _open[-1].add(use)
