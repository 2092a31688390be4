import copy
import random

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, dump_activations, profile
from analyzer.measure.stage import Stage
from tests.trace.test_models import MODELS

SEEN = []
OUTSIDE = {}


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self, fail=False):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 5), nn.BatchNorm1d(5)
        self.history, self.fail = [], fail

    def forward(self, x):
        self.linear.weight.data.mul_(2)
        self.history.append(x.add_(1))
        y = self.norm(self.linear(x)) + torch.rand(5) + random.random() + len(self.history)
        if self.fail:
            raise ValueError("no")
        return y


def run(stage):
    with stage.ready() as forward:
        return forward()


def test_every_pass_is_the_users_next_call():
    model, x = Restless(), torch.randn(3, 7)
    stage = Stage(model, x, None)
    stage.rehearse()
    first, second = run(stage), run(stage)
    assert torch.equal(first, second)
    assert torch.equal(first, model(x))


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("dump", [False, True])
def test_the_model_the_inputs_and_the_process_are_as_before(tmp_path, dump, fail):
    model, x = Restless(fail), torch.zeros(3, 7)
    weights, state, python_state = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    attributes = [set(vars(module)) for module in model.modules()]
    try:
        dump_activations(model, x, tmp_path) if dump else profile(model, x, repeats=1, peak_flops=1, bandwidth=1)
    except AnalysisError as error:
        assert fail and "ValueError: no" in str(error)
    else:
        assert not fail
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.history, x.any(), model.training, torch.is_grad_enabled()) == ([], False, True, True)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(torch.get_rng_state(), state)
    assert random.getstate() == python_state


def test_an_ordinary_model_runs_on_its_own_weights_with_no_mode_in_the_way():
    class Plain(nn.Linear):
        def forward(self, x):
            SEEN.append((self.weight.data_ptr(), torch.overrides.has_torch_function((x,))))

    model = Plain(7, 5)
    stage = Stage(model, torch.ones(3, 7), None)
    stage.rehearse()
    run(stage)
    assert SEEN[-1] == (model.weight.data_ptr(), False)


def test_tensors_reached_through_a_global_stay_guarded():
    class Roundabout(nn.Sequential):
        def forward(self, x):
            OUTSIDE["model"][0].running_mean.add_(1)
            return x

    model = OUTSIDE["model"] = Roundabout(nn.BatchNorm1d(7))
    stage = Stage(model, torch.ones(3, 7), None)
    stage.rehearse()
    run(stage)
    assert not model[0].running_mean.any()
    assert ["from outside the model" in note for note in stage.caveats()] == [True]


def test_a_forward_that_takes_gradients():
    class Forces(nn.Linear):
        def forward(self, x):
            super().forward(x.requires_grad_()).sum().backward()
            return x.grad

    model = Forces(7, 5)
    stage = Stage(model, torch.ones(7), None)
    stage.rehearse()
    assert torch.allclose(run(stage), model.weight.sum(0))
    assert model.weight.grad is None


def test_only_a_copy_moves_to_another_device_and_ties_hold():
    model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7), nn.GRU(7, 2))
    model[1].weight = model[0].weight
    stage = Stage(model, torch.ones(3, 7), None, torch.device("meta"))
    assert stage.model[0].weight is stage.model[1].weight
    assert stage.model(*stage.args)[0].is_meta
    assert stage.originals[0] is model
    assert not any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["cond", "flex_attention_with_a_block_mask", "jagged_batch", "scripted_child", "vmapped"]
)
def test_the_rehearsal_takes_what_the_tracer_does(name):
    build, macs, _ = MODELS[name]
    assert profile(*build(), repeats=1, peak_flops=1, bandwidth=1).report.macs == macs[""]
