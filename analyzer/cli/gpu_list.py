"""Read ``--gpu``, which may name several."""

from __future__ import annotations

import os
from collections.abc import Sequence

from analyzer.errors import AnalysisError
from analyzer.estimates import as_gpu
from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import Gpu

ALL = "all"


def gpu_words(given: Sequence[str] | None) -> list[str]:
    """Each name or file by itself. A comma separates them, unless it is in the name of a file that exists."""
    words = []
    for text in given or ():
        parts = [text] if os.path.isfile(os.path.expanduser(text)) else text.strip().removesuffix(",").split(",")
        if not all(part.strip() for part in parts):
            raise AnalysisError(f"cannot read --gpu {text!r}; write names with a comma between each two")
        words += [part.strip() for part in parts]
    return words


def read_gpus(given: Sequence[str]) -> list[Gpu]:
    """In their order, and each once.

    >>> [gpu.name for gpu in read_gpus(["H100, t4", "NVIDIA H100 80GB HBM3"])]
    ['h100', 't4']
    """
    found: dict[str, Gpu] = {}
    for word in gpu_words(given):
        for gpu in GPUS.values() if word.lower() == ALL else [as_gpu(word)]:
            if found.setdefault(gpu.name, gpu) != gpu:
                raise AnalysisError(f"--gpu has two different GPUs named {gpu.name!r}; rename the one in a file")
    return list(found.values())
