"""``--tf32`` and ``--channels-last``: what a script would do in Python to run faster on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.cli.models.tensors import Arguments
from analyzer.errors import AnalysisError

TF32_NOTE = "TF32 is allowed for products in float32, as by torch.backends.cuda.matmul.allow_tf32."
CHANNELS_LAST_NOTE = "The 4-d weights and inputs are in channels-last layout."


@contextlib.contextmanager
def tf32_allowed() -> Iterator[None]:
    """For matrix products. Torch allows it for convolutions and recurrent layers by default."""
    flags: Any = torch.backends.cuda.matmul
    # Where torch has both, mixing them makes it refuse to read the older.
    name, allowed = ("fp32_precision", "tf32") if hasattr(flags, "fp32_precision") else ("allow_tf32", True)
    before = getattr(flags, name)
    setattr(flags, name, allowed)
    try:
        yield
    finally:
        setattr(flags, name, before)


def to_channels_last(model: Any, arguments: Arguments) -> Arguments:
    """The model is changed in place. ``Module.to`` would fail on the weights of a 3-d convolution."""
    if not isinstance(model, nn.Module):
        raise AnalysisError(
            "--channels-last does not apply: an exported program keeps the layouts it was exported with"
        )
    weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if _is_image_like(tensor)]
    if not weights and not any(_is_image_like(value) for _, value in arguments.items()):
        raise AnalysisError("--channels-last does not apply: the model has no 4-d weight or input; leave it out")
    for weight in weights:
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return Arguments.of([(name, _converted(value)) for name, value in arguments.items()])


def _is_image_like(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.layout is torch.strided and value.dim() == 4


def _converted(value: Any) -> Any:
    if not _is_image_like(value):
        return value
    return value.detach().to(memory_format=torch.channels_last).requires_grad_(value.requires_grad)
