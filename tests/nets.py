"""Building blocks for small test models."""

import pytest
import torch
from torch import nn

TRACERS = ("dispatch", "jit", "fx")


class Net(nn.Module):
    """A module that holds ``parts`` and whose forward is ``body(self, ...)``."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def dense(width_in, width_out, **options):
    return nn.Linear(width_in, width_out, bias=False, **options)


def matrix(*shape):
    return nn.Parameter(torch.rand(shape))


def torchscript(name):
    """A function of torch.jit, such as ``script``. The test is skipped on a torch that no longer has it."""
    function = getattr(getattr(torch, "jit", None), name, None)
    return function or pytest.skip(f"this torch has no torch.jit.{name}")
