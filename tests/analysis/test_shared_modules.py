"""A module without parameters that several blocks share is charged to the block that called it."""

import pytest
import torch
from torch import nn

from analyzer import FlopAnalyzer, analyze
from tests.measure.virtual import Timed, spend, virtual_profile
from tests.nets import TRACERS, Net, dense

X, WIDTHS = torch.rand(3, 4), [(4, 6), (6, 10), (10, 14)]


def blocks(shared):
    return nn.Sequential(*(nn.Sequential(dense(*widths), shared) for widths in WIDTHS))


@pytest.mark.parametrize("tracer", TRACERS)
def test_each_block_pays_for_its_own_call(tracer):
    report = analyze(blocks(nn.SiLU()), X, tracer=tracer)
    assert [report.total("flops", module=name) for name in "012"] == [3 * (2 * a * b + 2 * b) for a, b in WIDTHS]
    assert report.total("flops", module="0.1") == 3 * 2 * 6


def test_the_backward_pass_and_saved_bytes_follow():
    shared, separate = blocks(nn.Tanh()), nn.Sequential(*(nn.Sequential(dense(*w), nn.Tanh()) for w in WIDTHS))
    reports = [analyze(model, X, backward=True) for model in (shared, separate)]
    for metric in ("flops", "bytes", "saved_bytes"):
        first, second = ([report.total(metric, module=name) for name in "012"] for report in reports)
        assert first == second


def test_the_children_of_a_shared_module_follow():
    report = analyze(blocks(nn.Sequential(nn.SiLU(), nn.ReLU())), X)
    assert [report.total("flops", module=name) for name in "012"] == [3 * (2 * a * b + 3 * b) for a, b in WIDTHS]


def test_a_shared_module_with_parameters_keeps_its_work():
    shared = dense(4, 4)
    report = analyze(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), X)
    assert report.by_module() == {"": 2 * 48, "0": 2 * 48, "0.0": 2 * 48, "1": 0}


def test_a_module_that_one_block_calls_twice_keeps_its_work():
    activation = nn.ReLU()
    model = Net(lambda m, x: m.second(m.first(x)), first=activation, second=activation)
    assert analyze(model, X).total("flops", module="first") == 2 * 12


def test_the_fvcore_names_charge_the_first_name():
    analysis = FlopAnalyzer(blocks(nn.SiLU()), X, convention="flops").ancestor_mode("owner")
    assert analysis.by_module()["0.1"] == 3 * 2 * (6 + 10 + 14)
    assert analysis.by_module()["2"] == 3 * 2 * 10 * 14


def test_a_profile_charges_the_time_likewise():
    activation = Net(lambda m, x: spend(1) or x)
    result = virtual_profile(nn.Sequential(*(nn.Sequential(Timed(7, 7, ms), activation) for ms in (10, 20, 30))))
    times = {layer.name: layer.ms for layer in result.layers()}
    assert [times[name] for name in ("0", "0.1", "1", "2")] == [10 + 1, 1, 20 + 1, 30 + 1]
