"""Sizes that no model has. They are refused at once, since trying them would take hours or all of the memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from analyzer.errors import AnalysisError

MOST_TOKENS = 2**24  # in one sequence; the longest contexts have ten million
MOST_TOKENS_IN_A_BATCH = 2**27
MOST_LAYERS = 10_000
MOST_PARTS = 250_000  # modules, or parameter tensors; a trillion parameters in separate experts take about half of it
_SIZES = {"batch": 2**24, "seq": MOST_TOKENS, "past": MOST_TOKENS, "resolution": 2**16, "lora": 2**16}
_SIZES |= {"generate": 2**20, "steps": 10_000, "images": 1024, "seconds": 86_400, "frames": 2**16}
# Settings that a builder loops over, by how they are named.
_COUNTS = (
    (re.compile(r"^(?!max_)(\w+_)?(layers|depths?|blocks|stages|(n|num)_?layers?)$"), MOST_LAYERS, "layers"),
    (re.compile(r"(^|_)experts$"), 2**16, "experts"),
    (re.compile(r"^num_labels$"), 2**22, "labels"),
)


def check_size(option: str, size: float) -> None:
    if size > _SIZES[option]:
        raise AnalysisError(f"--{option} {size} is over the limit of {_SIZES[option]:,}")


def check_tokens(batch: int, length: int) -> None:
    if length > MOST_TOKENS:
        raise AnalysisError(f"a sequence of {length:,} tokens is over the limit of {MOST_TOKENS:,}")
    if batch * length > MOST_TOKENS_IN_A_BATCH:
        raise AnalysisError(
            f"a batch of {batch:,} times {length:,} tokens is over the limit of {MOST_TOKENS_IN_A_BATCH:,} in all"
        )


def check_counts(settings: Mapping[Any, Any], within: str = "") -> None:
    """For a config or the arguments of a builder, at any depth."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            check_counts(value, f"{within}{key}.")
            continue
        name = str(key).rpartition(".")[2]
        # A list of depths has one for each stage, but a list named "layers" often holds widths.
        counts = value if isinstance(value, (list, tuple)) and not name.endswith("layers") else [value]
        largest = max((count for count in counts if isinstance(count, (int, float))), default=0)
        for pattern, limit, things in _COUNTS:
            if largest > limit and pattern.search(name):
                raise AnalysisError(f"{within}{key} asks for {largest:,} {things}, over the limit of {limit:,}")
