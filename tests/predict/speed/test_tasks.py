import pytest
import torch
from torch import nn

from handles import Cost
from tests.nets import Net
from tests.predict.speed.cards import demands, floats, tasks, total


def host_time(found):
    return sum(task.overhead + task.work.issuing for task in found)


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda x: x.sin(), False),
        (lambda x: x.cpu(), True),
        (lambda x: torch.ones(5).to(x.device), True),
        (lambda x: torch.ones(5).to(x.device, non_blocking=True), False),
        (lambda x: x * torch.ones(5, device=x.device).sum().item(), True),
        (lambda x: x * torch.ones(5).sum().item(), False),
    ],
)
def test_the_host_waits_for_values_and_copies(function, waits):
    assert any(task.work.waits for task in tasks(function, floats(24, 40))) == waits


def test_kernels_of_equal_shapes_differ_by_device_and_by_what_they_share():
    found = demands(lambda x: (x[0] * x[0], x[0] * x[1], torch.ones(40) * torch.ones(40), x[0] * x[0]), floats(2, 40))
    assert [demand.bytes for demand in found] == [4 * 2 * 40, 4 * 3 * 40, 4 * 2 * 40]


def test_modules_and_autograd_take_the_hosts_time():
    x = floats(24, 40)
    plain = host_time(tasks(lambda x: x.relu().relu(), x))
    assert host_time(tasks(nn.Sequential(nn.ReLU(), nn.ReLU()), x)) > plain
    assert host_time(tasks(lambda x: x.relu().relu(), x, backward=True)[:2]) > plain


class Opaque(nn.Module):
    def forward(self, x):
        return torch.empty_like(x)


def test_a_modules_handle_stands_for_kernels_that_torch_does_not_see():
    model, handles = Net(lambda m, x: m.part(x), part=Opaque()), {Opaque: lambda op: Cost(macs=7 * 11 * 13)}
    found = demands(model, floats(24, 40), handles=handles)
    assert (total(found, "flops"), total(found, "bytes")) == (2 * 7 * 11 * 13, 4 * 2 * 24 * 40)


def test_a_modules_handle_does_not_replace_kernels_that_are_known():
    model, handles = nn.Sequential(nn.Linear(40, 56)), {nn.Linear: lambda op: Cost(macs=1)}
    assert total(demands(model, torch.ones(24, 40), handles=handles), "flops") == 2 * 24 * 40 * 56
