"""Small functions, traced as on CUDA and compiled."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import nn

from analyzer.predict.fusion import FUSED, compiled_pass
from analyzer.trace import Job, trace


class Function(nn.Module):
    """The function is called with the tensors. Those of floating point are trained."""

    def __init__(self, function, tensors):
        super().__init__()
        self.function = function
        self.tensors = nn.ParameterList(nn.Parameter(x, x.is_floating_point()) for x in tensors)

    def forward(self):
        return self.function(*self.tensors)


def floats(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def traced(model, *tensors, backward=False, autocast=None):
    model, tensors = (model, tensors) if isinstance(model, nn.Module) else (Function(model, tensors), ())
    return trace(Job(model, tensors, {}, backward=backward, detail=True, device="cuda", autocast=autocast))


def compiled(model, *tensors, **options):
    return compiled_pass(traced(model, *tensors, **options).lifetimes)


def as_compiled(graph):
    return replace(graph, lifetimes=compiled_pass(graph.lifetimes))


def kernels(lifetimes, phase=None):
    return [kernel for node in lifetimes.nodes if phase in (None, node.phase) for kernel in node.kernels]


def traffic(lifetimes, phase=None):
    """For each generated kernel the bytes read and written, and for any other its name."""
    return [
        tuple(sum(place.spec.nbytes for place in side) for side in (inputs, outputs)) if op.name == FUSED else op.name
        for op, inputs, outputs in kernels(lifetimes, phase)
    ]


def peak(lifetimes):
    """Without what was there before the pass."""
    return max(accumulate((event.nbytes for event in lifetimes.events), initial=0))
