"""The host's time to issue work, in units of ``Gpu.launch_us``: what one plain operator takes with its launch."""

from __future__ import annotations

from analyzer.predict.speed.demand import Demand

USUAL_LAUNCH_US = 8.0
QUEUE_LENGTH = 1024  # launches that the driver accepts before it makes the host wait

NO_LAUNCH = 0.3  # a view, or an allocation
MODULE_CALL = 0.5  # with the Python around its operators, and the views that the graph leaves out
WITH_AUTOGRAD = 1.3  # the factor for recording an operator, or for running a node of the backward pass
WAIT = 1.5  # for a value from the GPU, once it is there
COMPILED_CALL = 15.0  # the guards and wrappers around a compiled graph
# These three are guesses: none of the published runs waits for its host.
COLLECTIVE = 12.0  # with the process group's events and streams, and the DTensor calls that lead to it
FSDP_UNIT = 40.0  # the hooks around a block's forward or backward pass
FSDP_WEIGHT = 2.0  # more for each weight of that block
_PER_TENSOR = 0.1  # of a foreach kernel
_FURTHER_LAUNCH = 0.5  # from within the same call of a library
# Families with these words in their names go through a library that has to find its kernel, or through Triton's
# launcher. The first word that matches counts.
_FIRST_LAUNCH = (
    ("convolution", 3.5),
    ("attention", 3.5),
    ("batch norm", 3),
    ("product", 2.2),
    ("norm", 1.6),
    ("fused", 1.3),
)


def issuing(demands: list[Demand]) -> float:
    """For one kernel of the graph."""
    if not demands:
        return NO_LAUNCH
    first = demands[0]
    cost = next((cost for word, cost in _FIRST_LAUNCH if word in first.family), 1.0)
    tensors = first.rows if first.family == "optimizer" else 0
    return cost + _FURTHER_LAUNCH * (sum(demand.launches for demand in demands) - 1) + _PER_TENSOR * tensors
