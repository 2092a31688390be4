"""Small models for the tests of other libraries' names."""

import torch
from torch import nn

from tests.nets import Net


def small_cnn():
    """For IMAGE. Its costs are CONV, NORM and LINEAR."""
    stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return Net(lambda m, x: m.head(m.stem(x).flatten(1)) * 3 + 1, stem=stem, head=nn.Linear(4 * 5 * 7, 6)).eval()


IMAGE = torch.ones(2, 3, 7, 9)
CONV = 2 * 4 * 5 * 7 * 3 * 3 * 3
NORM = 2 * 4 * 5 * 7 * 2
LINEAR = 2 * 4 * 5 * 7 * 6
ROWS = torch.ones(3, 7)


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def with_swish():
    """For ROWS."""
    return nn.Sequential(nn.Linear(7, 5), Swish(), nn.Linear(5, 2))


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight


@torch.library.custom_op("compat_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    """Arithmetic that no tracer can see."""
    return torch.from_numpy(x.detach().numpy() ** 2)


@torch.library.custom_op("compat_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    """An operator without a handle, whose body is torch operators but can be followed only on real values."""
    return x @ x.T if x.isfinite().all() else x.new_zeros(len(x), len(x))


opaque.register_fake(torch.empty_like)
gram.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[0]))


def with_unknown():
    """For ROWS."""
    return Net(lambda m, x: m.odd(m.fc(x)), fc=nn.Linear(7, 5), odd=Net(lambda m, x: opaque(opaque(x))))
