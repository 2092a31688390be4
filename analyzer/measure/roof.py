"""The best matmul rate and bandwidth that a device shows right now."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from analyzer.analysis.timings import Roof
from analyzer.errors import AnalysisError
from analyzer.measure.clocks import Clock, clock_for
from analyzer.trace.devices.tf32 import allows_tf32
from analyzer.trace.tensors import torch_name

_SIDES = {"cpu": (128, 256, 512, 1024, 2048), "cuda": (1024, 2048, 4096, 8192)}
_LONG_ENOUGH_MS = 10.0  # a product that takes this long has reached its rate; half precision can crawl on a CPU
_BUFFER_BYTES = 1 << 27  # each of two, to be beyond the caches
_TRIES = 5

_Work = Callable[[], object]
_Form = Callable[[Tensor], tuple[_Work, int]]  # from a square matrix to a product of its size, and that one's MACs


def find_roof(
    device: torch.device, dtype: torch.dtype, peak_flops: float | None, bandwidth: float | None, *, convolves: bool
) -> Roof:
    """Measure whichever of the two is not given.

    Convolutions go to another library than products, which can be far faster (oneDNN beside MKL, or cuDNN with TF32).
    For a model that ``convolves``, the product is run in that form too.
    """
    measured = tuple(name for name, given in (("peak_flops", peak_flops), ("bandwidth", bandwidth)) if given is None)
    forms: list[_Form] = [_as_product, _as_convolution] if convolves else [_as_product]
    try:
        with torch.autocast(device.type, enabled=False):
            if peak_flops is None:
                rates = {form: _matmul_rate(device, dtype, form) for form in forms}
                peak_flops, forms = max(rates.values()), [max(rates, key=rates.__getitem__)]
            bandwidth = bandwidth or _bandwidth(device)
    except RuntimeError as error:
        raise AnalysisError(
            f"the roof of {device} could not be measured in {torch_name(dtype)}; pass peak_flops= and bandwidth=. "
            f"{type(error).__name__}: {error}"
        ) from error
    in_tf32 = dtype is torch.float32 and any(_uses_tf32(device, form) for form in forms)
    return Roof(float(peak_flops), float(bandwidth), "tf32" if in_tf32 else torch_name(dtype), measured)


def _uses_tf32(device: torch.device, form: _Form) -> bool:
    """Whether float32 runs on tensor cores. By default torch allows that for convolutions, and not for products."""
    if device.type != "cuda" or not torch.version.cuda or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return allows_tf32("conv" if form is _as_convolution else "matmul")


def _matmul_rate(device: torch.device, dtype: torch.dtype, form: _Form) -> float:
    # Random values, since a GPU clocks higher on constant ones than on a model's.
    clock, generator, best = clock_for(device), torch.Generator(device).manual_seed(0), 0.0
    for side in _SIDES[device.type]:
        work, macs = form(torch.empty(side, side, dtype=dtype, device=device).uniform_(-1, 1, generator=generator))
        ms = _best_ms(clock, work)
        best = max(best, 2 * macs / ms * 1e3)
        if ms > _LONG_ENOUGH_MS:
            break
    return best


def _as_product(square: Tensor) -> tuple[_Work, int]:
    # Transposed, as the weight of a linear layer is.
    return partial(torch.mm, square, square.clone().T, out=torch.empty_like(square)), len(square) ** 3


def _as_convolution(square: Tensor) -> tuple[_Work, int]:
    # A 2x2 kernel: torch hands 1x1 back to the product's library, and 3x3 has algorithms that multiply less.
    channels = len(square) // 4
    weight = square.flatten()[: 4 * channels**2].view(channels, 2, 2, channels).permute(0, 3, 1, 2)
    image = square.view(1, -1, 64, channels).permute(0, 3, 1, 2)  # channels last
    positions = (image.shape[2] - 1) * (image.shape[3] - 1)
    return partial(torch.conv2d, image, weight), positions * weight.numel()


def _bandwidth(device: torch.device) -> float:
    # Both read and write a buffer's worth. On a CPU a copy also fetches what it overwrites, so in place is faster.
    source, target = (torch.ones(_BUFFER_BYTES // 4, dtype=torch.float32, device=device) for _ in range(2))
    clock = clock_for(device)
    ms = min(_best_ms(clock, partial(target.copy_, source)), _best_ms(clock, target.neg_, source.neg_))
    return 2 * _BUFFER_BYTES / ms * 1e3


def _best_ms(clock: Clock, *works: _Work) -> float:
    """The works take turns, so that none finds its data in a cache."""
    clock.start()
    clock.mark()
    for turn in range(_TRIES):
        works[turn % len(works)]()
        clock.mark()
    return min(clock.intervals())
