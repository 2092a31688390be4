"""How a stand-in can be on a GPU that is not there.

To torch's C++ it is on the CPU, since autograd and indexing need a working device. The CPU has no use for an index, so
one far beyond any real one carries the GPU's: ``cpu:64`` stands for ``cuda:0``. Torch hands that index on as it would
a GPU's, to new tensors and to gradients. Python sees ``cuda:0``.
"""

from __future__ import annotations

import torch

_FIRST = 64
GPU = torch.device("cuda", 0)


def carrier_of(device: torch.device) -> torch.device:
    """Any device but a GPU is its own."""
    return torch.device("cpu", _FIRST + (device.index or 0)) if device.type == "cuda" else device


def carried_by(device: torch.device) -> torch.device:
    """The inverse of ``carrier_of``. A GPU comes back with its index."""
    if device.type == "cpu":
        return torch.device("cuda", device.index - _FIRST) if (device.index or 0) >= _FIRST else torch.device("cpu")
    return GPU if device.type == "cuda" and device.index is None else device
