"""Fourier transforms. Every function of ``torch.fft``, and ``stft``, is made of the three kernels."""

from __future__ import annotations

from collections.abc import Sequence
from math import log2, prod

from handles.records import Cost, TensorSpec
from handles.shapes import reals
from handles.table import Table

HANDLES = Table()


@HANDLES.add("_fft_c2c _fft_r2c")
@HANDLES.add("_fft_c2r", to_real=True)
def fft(x: TensorSpec, out: TensorSpec, dim: Sequence[int], normalization: int, to_real: bool = False) -> Cost:
    """5 n log2(n) flops per transform of n points, half that for a real signal, and 1 per number to normalise."""
    signal = out if to_real else x  # the spectrum of a real signal is stored by half
    points = prod(signal.shape[axis] for axis in dim)
    butterflies = round(2.5 * reals(signal) * log2(points)) if points else 0
    return Cost(flops=butterflies + (normalization != 0) * reals(out))


@HANDLES.add("istft")
def inverse_stft(x: TensorSpec, out: TensorSpec, n_fft: int) -> Cost:
    """An inverse transform per frame, 2 flops per number to window it and add it in, and 1 per output to rescale."""
    # (..., bins, frames) -> (..., samples)
    frames = TensorSpec((*x.shape[:-2], x.shape[-1], n_fft), out.dtype)
    return Cost(flops=fft(frames, frames, (-1,), normalization=1).flops + 2 * reals(frames) + reals(out))
