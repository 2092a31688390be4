from collections import defaultdict

import pytest
import torch
from torch import nn

from analyzer import activation_count, flop_count, get_model_complexity_info, parameter_count, parameter_count_table
from analyzer.compat import costing
from analyzer.errors import AnalysisError, AnalysisWarning
from tests.compat.nets import CONV, IMAGE, LINEAR, NORM, ROWS, small_cnn, with_unknown
from tests.nets import Net


def test_flop_count():
    gflops, unsupported = flop_count(small_cnn(), (IMAGE,), {"aten::add": lambda *_: 5e8, "aten::linear": None})
    assert gflops == {"conv": CONV / 1e9, "batch_norm": NORM / 1e9, "add": 0.5}
    assert isinstance(gflops, defaultdict)
    assert unsupported == {"aten::mul": 1}


def test_activation_count():
    millions, unsupported = activation_count(small_cnn(), (IMAGE,))
    assert millions == {"conv": 2 * 4 * 5 * 7 / 1e6, "linear": 2 * 6 / 1e6}
    assert unsupported == {"aten::batch_norm": 1, "aten::mul": 1, "aten::add": 1}


def test_tied_parameters_count_once():
    model = nn.Sequential(nn.Linear(7, 7), nn.ReLU(), nn.Linear(7, 7))
    model[2].weight = model[0].weight
    counts = parameter_count(model)
    assert counts == {"": 49 + 7 + 7, "0": 49 + 7, "0.weight": 49, "0.bias": 7, "2": 7, "2.bias": 7}
    assert counts["1"] == 0


def test_model_without_parameters():
    assert parameter_count(nn.ReLU()) == {}
    assert "| model | 0 " in parameter_count_table(nn.ReLU())
    info = get_model_complexity_info(Net(lambda m, a, b: a @ b), ((3, 7), (7, 5)))
    assert (info["flops"], info["activations"], info["params"]) == (3 * 7 * 5, 3 * 5, 0)


@pytest.mark.parametrize("entry", [parameter_count, lambda model: flop_count(model, ROWS)])
def test_class_in_place_of_a_model(entry):
    with pytest.raises(AnalysisError, match=r"must be a torch\.nn\.Module"):
        entry(nn.Linear)


def test_complexity_info_traces_once(monkeypatch):
    tracers = []
    trace = costing.trace
    monkeypatch.setattr(costing, "trace", lambda *a, **k: tracers.append(k["tracer"]) or trace(*a, **k))
    info = get_model_complexity_info(small_cnn(), inputs=IMAGE)
    assert (info["flops"], info["activations"]) == (CONV + NORM + LINEAR, 2 * 4 * 5 * 7 + 2 * 6)
    assert tracers == ["jit"]


def test_complexity_info_warns_once_and_names_unknown_operators():
    with pytest.warns(AnalysisWarning) as caught:
        info = get_model_complexity_info(with_unknown(), inputs=ROWS)
    assert [warning.filename for warning in caught if warning.category is AnalysisWarning] == [__file__]
    assert info["out_table"].count("opaque x2 in 'odd'") == info["out_arch"].count("opaque x2 in 'odd'") == 1


@pytest.mark.parametrize("target", [torch.float64, torch.bfloat16, "meta"])
def test_generated_inputs_follow_the_model_and_leave_the_random_state(target):
    model = small_cnn().to(target)
    state = torch.get_rng_state()
    info = get_model_complexity_info(model, (3, 7, 9), show_table=False, show_arch=False)
    assert info["flops"] == (CONV + NORM + LINEAR) // 2
    assert info["out_table"] == info["out_arch"] == ""
    assert torch.equal(torch.get_rng_state(), state)


def test_integer_parameters_do_not_set_the_dtype():
    steps = nn.Parameter(torch.tensor(3), requires_grad=False)
    model = Net(lambda m, x: m.fc(x), steps=steps, fc=nn.Linear(7, 5).double())
    assert get_model_complexity_info(model, (7,))["flops"] == 7 * 5


def test_lazy_layers_have_their_parameters_counted():
    model = nn.Sequential(nn.LazyLinear(5))
    info = get_model_complexity_info(model, (7,))
    assert (info["flops"], info["params"]) == (7 * 5, 7 * 5 + 5)
    assert "(5, 7)" in info["out_table"]
    with pytest.raises(AnalysisError, match=r"'0\.weight' of a lazy module has no size"):
        parameter_count(model)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"input_shape": (7,), "inputs": ROWS}, *({"input_shape": s} for s in (7, "7", (7.0,), (-1, 7), ((7,), 7)))],
)
def test_bad_input_shape(arguments):
    with pytest.raises(ValueError, match="input_shape"):
        get_model_complexity_info(nn.Linear(7, 5), **arguments)
