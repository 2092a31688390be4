"""``Training`` reads equivalent spellings alike, and refuses what it cannot read."""

import dataclasses

import pytest
import torch
from torch import nn

from analyzer.errors import AnalysisError, UnknownNameError
from analyzer.predict.optimizers import OPTIMIZERS
from analyzer.predict.training import Training


def test_defaults():
    assert dataclasses.astuple(Training()) == ("adamw", None, 1, False, False)
    assert Training(None).optimizer is None


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("adamw", ["AdamW", " adamw ", "adamw_torch"]),
        ("sgd-momentum", ["SGD_momentum", "sgd momentum", "sgdm"]),
        ("adamw-fused", ["adamw_torch_fused", "fused-adamw", "FusedAdamW"]),
        ("adamw-8bit", ["adamw8bit", "adamw_bnb_8bit", "AdamW 8-bit", "8-bit AdamW"]),
        ("adam-8bit", ["Adam8bit"]),
        *((name, [name.upper()]) for name in OPTIMIZERS),
    ],
)
def test_spellings_of_an_optimizer(name, spellings):
    assert {Training(spelling).optimizer for spelling in spellings} == {name}


@pytest.mark.parametrize("name", ["lion", "", "paged_adamw_8bit", "adamw_torch_8bit"])
def test_an_optimizer_that_is_not_modelled_is_not_taken_for_another(name):
    with pytest.raises(UnknownNameError, match=f"no optimizer named '{name}'.*'adamw-8bit'"):
        Training(name)


def test_a_torch_optimizer_is_refused():
    with pytest.raises(AnalysisError, match=r"takes a name.*the class AdamW"):
        Training(torch.optim.AdamW)
    with pytest.raises(AnalysisError, match=r"takes a name.*type SGD"):
        Training(torch.optim.SGD.__new__(torch.optim.SGD))


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (True, True),
        (nn.Linear, (nn.Linear,)),
        ("layers.0", ("layers.0",)),
        ([nn.Linear, "head", nn.Linear], (nn.Linear, "head")),
        (iter(["a", "b"]), ("a", "b")),
        ([], False),
    ],
)
def test_checkpoint_is_a_bool_or_a_tuple(given, read):
    training = Training(checkpoint=given)
    assert training.checkpoint == read
    assert dataclasses.replace(training) in {training}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"accumulate": wrong}, "whole number of 1 or more") for wrong in (0, -2, 2.5, "4", True, None)),
        ({"loss": "cross_entropy"}, "loss= must be a function.*str"),
        ({"checkpoint": 1}, "checkpoint= takes.*int"),
        ({"checkpoint": nn.ReLU()}, "checkpoint= takes.*ReLU"),
        ({"checkpoint": nn.Sequential(nn.Tanh())}, "checkpoint= takes.*Tanh"),
        ({"master_weights": "yes"}, "True or False"),
        ({"optimizer": None, "master_weights": True}, "belong to an optimizer"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(AnalysisError, match=message):
        Training(**arguments)
