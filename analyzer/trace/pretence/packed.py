"""Packed sequences under autograd. Torch's C++ reads their batch sizes from memory, of which a stand-in has none."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices.cuda_kernels import GATES
from analyzer.trace.torch_internals.modes import unrecorded

_PAD = "_pad_packed_sequence"
READ_BATCH_SIZES = (_PAD, "_pack_padded_sequence_backward", *(f"{name}.data" for name in GATES))


def run_packed(name: str, proceed: Callable[..., Any], a: dict[str, Any]) -> Any:
    sizes = a["batch_sizes"].tolist()
    if name == _PAD:  # it also writes the lengths into memory
        return _padded(a["data"], sizes, a["batch_first"], a["padding_value"], a["total_length"])
    with unrecorded():
        real = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    return proceed(**{**a, "batch_sizes": real})


def _padded(data: Tensor, sizes: list[int], batch_first: bool, fill: Any, total_length: int) -> tuple[Tensor, Tensor]:
    # (all steps, ...) -> (length, batch, ...), with one copy for each run of steps that have the same batch size
    padded = data.new_full((max(len(sizes), total_length), sizes[0], *data.shape[1:]), fill)
    step = row = 0
    for size, run in itertools.groupby(sizes):
        steps = len(list(run))
        padded[step : step + steps, :size] = data.narrow(0, row, steps * size).view(steps, size, *data.shape[1:])
        step, row = step + steps, row + steps * size
    lengths = torch.tensor([sum(size > item for size in sizes) for item in range(sizes[0])], device="cpu")
    return padded.transpose(0, 1) if batch_first else padded, lengths
