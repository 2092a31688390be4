"""Measure the GPU at hand into a Gpu."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from analyzer.errors import AnalysisError
from analyzer.measure.card import Card, read_card
from analyzer.measure.clocks import CpuClock, clock_for, find_device
from analyzer.measure.findings import Calibration, Measurements, calibration_of
from analyzer.measure.progress import progress_bar
from analyzer.measure.rates import Rate, launch_microseconds, memory_rate, product_rate
from analyzer.predict.catalog import find_gpu
from analyzer.predict.gpu import Gpu
from analyzer.trace.devices.tf32 import allows_tf32
from analyzer.trace.isolation.process import process_restored
from analyzer.trace.torch_internals.gpu_state import has_context


def calibrate(device: Any = "cuda", *, like: Gpu | None = None, progress: bool = False) -> Calibration:
    """``like`` gives the datasheet figures. By default they are a built-in GPU's of that name, or derived."""
    device = _find_gpu_device(device)
    card = read_card(device)
    if has_context(device):  # what it holds and does may be this process's own
        card = card._replace(held=None, load=None)
    if like is None:
        with suppress(AnalysisError):
            like = find_gpu(card.name)
    try:
        with (
            process_restored(lambda: False),
            torch.cuda.device(device),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
        ):
            if allows_tf32("matmul"):
                torch.set_float32_matmul_precision("highest")
            measurements = _measure(card, device, progress)
    except RuntimeError as error:
        raise AnalysisError(
            f"{card.name} on {device} could not be measured. {type(error).__name__}: {error}"
        ) from error
    return calibration_of(card, measurements, like)


def _find_gpu_device(name: Any) -> torch.device:
    if not torch.cuda.is_available():
        why = "no GPU is visible" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        raise AnalysisError(
            f"there is no GPU to measure: {why}. An estimate needs none; `flop-analyzer gpus` lists some"
        )
    if (device := find_device(name)).type != "cuda":
        raise AnalysisError(f"only a GPU can be calibrated, not {str(device)!r}; use 'cuda' or 'cuda:N'")
    return device


def _measure(card: Card, device: torch.device, progress: bool) -> Measurements:
    clock, half = clock_for(device), torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    runs: dict[str, Callable[[int], Rate]] = {
        "memory": partial(memory_rate, clock, device),
        "float32": partial(product_rate, clock, device, torch.float32),
    }
    if card.capability >= (7, 0) or card.capability == (6, 0):  # other old cards have no fast half precision
        runs["tensor"] = partial(product_rate, clock, device, half)
    rates: dict[str, Rate | None] = {}
    with progress_bar(len(runs) + 1, enabled=progress, label="Calibrating") as advance:
        outside = _bytes_outside_allocator(device)
        launch_us = launch_microseconds(CpuClock(), device, partial(torch.cuda.synchronize, device))
        advance()
        for name, run in runs.items():
            try:
                rates[name] = run(torch.cuda.mem_get_info(device)[0] * 2 // 3)  # a neighbour may yet grow
            except torch.cuda.OutOfMemoryError:
                rates[name] = None
            torch.cuda.empty_cache()
            advance()
    return Measurements(rates, launch_us, outside)


def _bytes_outside_allocator(device: torch.device) -> int:
    """With cuBLAS and cuDNN started, as they are for a model. CUDA loads a library's code when it is first used."""
    for dtype in (torch.float32, torch.float16):
        image = torch.ones(2, 16, 16, 16, dtype=dtype, device=device)
        torch.conv2d(image, image[:, :, :3, :3].contiguous()).relu().softmax(-1)
        torch.nn.functional.linear(image[0, 0], image[0, 0], image[0, 0, 0]).sum()
    torch.cuda.synchronize(device)
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)
