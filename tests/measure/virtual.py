"""Models that spend time on a clock of their own, so that a profile has exact expected values."""

from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from analyzer import profile
from analyzer.measure import clocks

ROOF = {"peak_flops": 1e6, "bandwidth": 1e6}
NOW = [0]  # nanoseconds


def spend(ms):
    NOW[0] += round(ms * 1e6)


class Timed(nn.Linear):
    def __init__(self, width_in, width_out, ms):
        super().__init__(width_in, width_out, bias=False)
        self.ms = ms

    def forward(self, x):
        spend(self.ms)
        return super().forward(x)


class Block(nn.Module):
    """2 + 1 ms and a residual sum of its own, around two calls of a 3 ms layer."""

    def __init__(self):
        super().__init__()
        self.twice = Timed(50, 50, 3)
        self.unused = nn.Linear(2, 3)

    def forward(self, x):
        spend(2)
        y = self.twice(self.twice(x))
        spend(1)
        return x + y


def net():
    return nn.Sequential(OrderedDict(stem=Timed(7, 50, 10), block=Block(), head=Timed(50, 2, 1)))


def virtual_profile(model=None, inputs=None, **options):
    with mock.patch.object(clocks, "time", SimpleNamespace(perf_counter_ns=lambda: NOW[0])):
        inputs = torch.ones(3, 7) if inputs is None else inputs
        return profile(net() if model is None else model, inputs, **{"repeats": 3, **ROOF, **options})
