"""Each weight with the modules that hold it, for the predictions that divide a model among GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from analyzer.graph import Weight
from analyzer.trace.tensors import spec_of
from analyzer.trace.torch_internals.dtensor import local_part
from analyzer.trace.torch_internals.objects import parameters_of
from analyzer.trace.weights.quantized import stored_sizes


def list_weights(
    modules: Sequence[nn.Module],
    twins: dict[int, Tensor],
    hidden: Sequence[tuple[int, str, Tensor]],
    gradients: dict[int, int],
) -> list[Weight]:
    """``twins`` are by the id of what the modules hold. ``gradients`` has places in ``Lifetimes.stored``, by twin."""
    holders: dict[int, dict[int, None]] = {key: {} for key in twins}
    for index, module in enumerate(modules):
        for tensor in parameters_of(module).values():
            holders.get(id(tensor), {})[index] = None
    held = [(tuple(holders[key]), twin) for key, twin in twins.items()]
    held += [((index,), tensor) for index, _, tensor in hidden]
    return [
        Weight(owners, spec_of(local_part(tensor)), sum(stored_sizes([tensor])), gradients.get(id(tensor)))
        for owners, tensor in held
    ]
