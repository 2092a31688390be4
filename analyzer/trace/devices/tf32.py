"""Whether torch's flags let float32 run in TF32, on a GPU that has it. Any build of torch has the flags."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from analyzer.graph import Kernel

KINDS = ("matmul", "conv", "rnn")
_NAMES = {
    "matmul": re.compile(r"aten::(mm|bmm|addmm|addmm_|addbmm|baddbmm|baddbmm_|_addmm_activation|_grouped_mm)"),
    "conv": re.compile(r"aten::\w*convolution\w*"),
    "rnn": re.compile(r"aten::(_cudnn_rnn\w*|lstm|gru|rnn_tanh|rnn_relu)"),
}


def allows_tf32(kind: str) -> bool:
    """For one of KINDS. By default torch allows it for convolutions and recurrent layers, and not for products."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    flags: Any = torch.backends.cuda.matmul
    if kind != "matmul" and torch.backends.cudnn.enabled:  # without cuDNN, they are made of products
        flags = getattr(torch.backends.cudnn, kind, torch.backends.cudnn)
    # Where torch has both, reading allow_tf32 raises once fp32_precision has been set.
    return flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32


class Tf32Watch:
    """A model may set the flags for a part of its work. The setting that most float32 elements met holds for all."""

    def __init__(self) -> None:
        self._elements: Counter[tuple[str, bool]] = Counter()

    def note(self, kernels: Iterable[Kernel]) -> None:
        """These run now."""
        for op, inputs, _ in kernels:
            if (kind := _kind_of(op.name)) and inputs[0].spec.dtype == "float32":
                self._elements[kind, allows_tf32(kind)] += sum(item.spec.numel for item in inputs)

    def allowed(self) -> frozenset[str]:
        """A kind of which no kernel ran goes by the flags as they are now."""
        margins = {kind: self._elements[kind, True] - self._elements[kind, False] for kind in KINDS}
        return frozenset(kind for kind, margin in margins.items() if margin > 0 or (not margin and allows_tf32(kind)))


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    return next((kind for kind, names in _NAMES.items() if names.fullmatch(name)), None)
