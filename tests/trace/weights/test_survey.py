"""Where the count of parameters cannot be whole, a note says what it leaves out."""

import pytest
import torch
from torch import nn

from analyzer import analyze
from tests.nets import TRACERS, Net, dense, matrix

X = torch.rand(3, 8)


def only_note(model, tracer="dispatch"):
    [note] = analyze(model, X, tracer=tracer).notes
    return note


@pytest.mark.parametrize(
    ("name", "dtype"), [("qweight", torch.int32), ("codes", torch.uint8), ("weight", torch.float32)]
)
def test_a_weight_in_a_buffer(name, dtype):
    layer = Net(lambda m, x: x @ getattr(m, name).float())
    layer.register_buffer(name, torch.ones(8, 5, dtype=dtype))
    assert f"'0' (Net), '{name}' looks like a weight" in only_note(nn.Sequential(layer))


def test_a_flat_packed_weight_beside_its_scales():
    layer = Net(lambda m, x: x @ (m.weight_packed.view(8, 5) * m.scales), scales=matrix(1, 5))
    layer.register_buffer("weight_packed", torch.ones(40, dtype=torch.uint8))
    assert "'weight_packed' looks like a weight" in only_note(layer)


@pytest.mark.parametrize(("name", "buffer"), [("tril", torch.ones(3, 8).byte()), ("class_weights", torch.ones(1, 8))])
def test_the_buffers_of_a_module_without_parameters_need_not_be_weights(name, buffer):
    model = Net(lambda m, x: x * getattr(m, name))
    model.register_buffer(name, buffer)
    assert analyze(model, X).notes == ()


def test_a_parameter_of_packed_integers():
    packed = nn.Parameter(torch.ones(8, 5, dtype=torch.int32), requires_grad=False)
    assert "by its stored elements" in only_note(Net(lambda m, x: x @ m.packed.float(), packed=packed))


@pytest.mark.parametrize(
    ("name", "dtype"), [("mask", torch.uint8), ("position_ids", torch.int32), ("grid", torch.float32)]
)
def test_other_buffers_get_no_note(name, dtype):
    model = Net(lambda m, x: m.layer(x) * getattr(m, name), layer=dense(8, 5))
    model.register_buffer(name, torch.ones(3, 5, dtype=dtype))
    assert analyze(model, X).notes == ()


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
@pytest.mark.parametrize("holder", [lambda layer: [layer], lambda layer: {0: layer}, lambda layer: (layer,)])
def test_layers_in_a_plain_container(holder, tracer):
    model = Net(lambda m, x: m.head(m.hidden[0](x)), hidden=holder(nn.Linear(8, 200)), head=dense(200, 5))
    report = analyze(model, X, tracer=tracer)
    assert (report.params, report.macs) == (200 * 5, 3 * (8 * 200 + 200 * 5))
    assert "leaves out 1,800 parameters" in only_note(model, tracer)


def test_a_plain_list_of_registered_layers_gets_no_note():
    layer = dense(8, 5)
    assert analyze(Net(lambda m, x: m.order[0](x), layer=layer, order=[layer]), X).notes == ()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("tracer", ["dispatch", "fx"])
def test_two_parameters_on_one_storage(tracer, device):
    model = nn.Sequential(dense(8, 5, device=device), dense(5, 8, device=device))
    model[1].weight = nn.Parameter(model[0].weight.T)
    report = analyze(model, X.to(device), tracer=tracer)
    assert (report.params, report.memory.params) == (2 * 40, 4 * 40)
    assert "counts 40 elements twice" in report.notes[0]


def test_parameters_side_by_side_in_one_storage_get_no_note():
    first, second = map(nn.Parameter, torch.rand(2, 8, 8))
    assert analyze(Net(lambda m, x: x @ m.first @ m.second, first=first, second=second), X).notes == ()


@pytest.mark.parametrize("tracer", TRACERS)
def test_complex_weights(tracer):
    model = Net(lambda m, x: (x @ m.real * m.gain).abs(), real=matrix(8, 5), gain=nn.Parameter(torch.ones(5) * 1j))
    assert analyze(model, X, tracer=tracer).params == 8 * 5 + 5
    assert "a complex number as one" in only_note(model, tracer)
