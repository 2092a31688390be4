"""An override of ``train`` is called only if it switches the mode."""

import pytest
import torch
from torch import nn

from analyzer.cli.models.modes import set_mode


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.BatchNorm1d(2), nn.Linear(2, 2)


class Trainer(Net):
    def train(self, trainer=None, **settings):
        pytest.fail("a job was started")


class Loop(Net):
    def train(self, loader):
        super().train()
        pytest.fail("a job was started")


class Resumes(Net):
    def train(self, resume=False):
        pytest.fail("a job was started")


class Stages(Net):
    def train(self, mode="finetune"):
        pytest.fail("a job was started")


class Bare(Net):
    def train(self):
        pytest.fail("a job was started")


class LoopAfterSwitch(Net):
    def train(self, mode=True, loader=None, epochs=1):
        super().train(mode)
        pytest.fail("a job was started")


class Settings(Net):
    def train(self, mode, **settings):
        pytest.fail("a job was started")


class Verbose(Net):
    def train(self, train=True, verbose=False):
        pytest.fail("a job was started")


class Negates(Net):
    def train(self, resume=False):
        super().train(not resume)
        pytest.fail("a job was started")


class Steps(Net):
    def train(self, mode=True):
        self(self.batch).backward()


class Heir(Trainer):
    def train(self, mode=True):
        return super().train(mode)


class Flagged(Net):
    def __init__(self):
        super().__init__()
        self.train = True


class Frozen(Net):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()


class Renamed(Net):
    def train(self, on):
        nn.Module.train(self, on)
        self.norm.eval()


class ByHand(Net):
    def train(this, flag=True, freeze=True):
        this.training = flag
        this.fc.train(mode=flag)
        this.norm.train(flag and not freeze)


class Open(Frozen):
    def train(self, *args, **kwargs):
        return super().train(*args, **kwargs)


class FrozenTrainer(Frozen):
    def train(self, data=None):
        pytest.fail("a job was started")


JOBS = [Trainer, Loop, Resumes, Stages, Bare, LoopAfterSwitch, Settings, Verbose, Negates, Steps, Heir, Flagged]


@pytest.mark.parametrize("cls", JOBS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_training_job_is_never_started(cls, nested):
    inner = cls()
    model, own = nn.Sequential(nn.Sequential(inner)) if nested else inner, vars(inner).get("train")
    for mode in (False, True):
        assert set_mode(model, mode) == [cls.__name__]
        assert {module.training for module in model.modules()} == {mode}
    assert vars(inner).get("train") is own


@pytest.mark.parametrize("cls", [Frozen, Renamed, ByHand, Open, FrozenTrainer])
def test_a_switch_that_keeps_batch_norm_frozen_is_honoured(cls):
    model = nn.Sequential(cls()).eval() if cls is Frozen else nn.Sequential(cls())
    assert set_mode(model, True) == ([cls.__name__] if cls is FrozenTrainer else [])
    assert (model[0].fc.training, model[0].norm.training) == (True, False)


def test_a_switch_set_on_an_instance_is_honoured():
    def disabled_train(self, mode=True):  # as latent diffusion freezes its first stage
        return self

    model = nn.Sequential(Net().eval(), Net().eval())
    model[0].train = disabled_train
    assert set_mode(model, True) == []
    assert (model[0].training, model[1].training) == (False, True)


def test_an_exported_child_does_not_keep_the_mode_from_the_others():
    model = nn.Sequential(torch.export.export(nn.ReLU(), (torch.ones(2),)).module(), Net())
    set_mode(model, False)
    assert not model[1].norm.training
