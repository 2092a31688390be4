"""The kernels of each optimizer's step, which only stream through the parameters and their state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from analyzer.predict.optimizers import master_copies
from analyzer.predict.speed.demand import Demand, ceil_div
from handles import TensorSpec

_TENSORS_IN_A_LAUNCH = 48  # of a foreach kernel, whose arguments have a size limit


class _Update(NamedTuple):
    passes: float  # reads and writes of a tensor of the parameter's size and dtype, over all kernels
    kernels: int
    is_foreach: bool = True  # a kernel takes many parameters
    state_bytes: int = 0  # more for each element, whatever its dtype


# A foreach Adam is lerp (3 passes), mul (2), addcmul (3), sqrt (2), div (2), add (2) and addcdiv (4).
_UPDATES = {
    "sgd": _Update(3, 1),
    "sgd-momentum": _Update(8, 3),
    "adam": _Update(18, 7),
    "adamw": _Update(20, 8),  # the decay is one more mul
    "adam-fused": _Update(7, 1),
    "adamw-fused": _Update(7, 1),
    "adam-8bit": _Update(3, 1, is_foreach=False, state_bytes=4),
    "adamw-8bit": _Update(3, 1, is_foreach=False, state_bytes=4),
    # Four norms (4), the outer product (1), div, clamp and rsqrt (6), mul (3) and add (3); the rest is on vectors.
    "adafactor": _Update(17, 16, is_foreach=False),
}


def step(name: str, parameters: Sequence[TensorSpec], *, master_weights: bool) -> list[Demand]:
    """Its ``rows`` are the tensors that the host goes through."""
    masters = master_copies(parameters) if master_weights else {}
    # Each gradient is cast for its master weight, which is cast back.
    casts = [Demand("cast", parameters[index].nbytes + spec.nbytes, spec.numel) for index, spec in masters.items()]
    updated, update = [masters.get(index, spec) for index, spec in enumerate(parameters)], _UPDATES[name]
    size = _TENSORS_IN_A_LAUNCH if update.is_foreach else 1
    demands = []
    for start in range(ceil_div(len(updated), size)):
        group = updated[start * size : (start + 1) * size]
        nbytes = sum(update.passes * spec.nbytes + update.state_bytes * spec.numel for spec in group)
        demands += [Demand("optimizer", nbytes / update.kernels, rows=len(group))] * update.kernels
    return [*casts, *demands, *casts]
