"""Run a table of cases as one model, each case a child module, so that a tracer runs once per table."""

from functools import cache
from typing import NamedTuple

import pytest
import torch
from torch import nn

from analyzer import analyze
from handles import Cost
from tests.nets import TRACERS

METRICS = ("macs", "flops", "fvcore", "thop", "activations")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Case(NamedTuple):
    module: nn.Module
    inputs: tuple
    expected: dict


def tensors(inputs):
    return tuple(torch.rand(item) if isinstance(item, tuple) else item for item in inputs)


def case(function, *inputs, **expected):
    """An input is a tensor or a shape. ``expected`` has the fields, and the defaults, of a Cost."""
    return Case(function if isinstance(function, nn.Module) else Apply(function), tensors(inputs), expected)


def numbers(cost):
    return {metric: getattr(cost, metric) for metric in METRICS}


def counts(function, *inputs, tracer="dispatch"):
    report = analyze(case(function).module, tensors(inputs), tracer=tracer)
    assert report.unknown_ops == {}
    return {metric: report.total(metric) for metric in METRICS}


class Cases(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.arities = {name: len(item.inputs) for name, item in cases.items()}
        self.cases = nn.ModuleDict({f"case_{name}": item.module for name, item in cases.items()})

    def forward(self, *inputs):
        results, start = [], 0
        for name, arity in self.arities.items():
            results.append(self.cases[f"case_{name}"](*inputs[start : start + arity]))
            start += arity
        return results


def table_test(cases, *, category="other", tracers=TRACERS, phase="forward"):
    """A test of every case on every tracer. A backward table gives every floating input a gradient."""

    @cache
    def report(tracer):
        inputs = tuple(tensor for item in cases.values() for tensor in item.inputs)
        if phase == "forward":
            return analyze(Cases(cases), inputs, tracer=tracer)
        inputs = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in inputs)
        return analyze(Cases(cases), inputs, tracer=tracer, backward=True)

    @pytest.mark.parametrize("name", cases)
    @pytest.mark.parametrize("tracer", tracers)
    def test(tracer, name):
        found, module, given = report(tracer), f"cases.case_{name}", cases[name].expected
        expected = Cost(**{"category": category, **given})
        wanted = numbers(expected) if phase == "forward" else given
        assert found.unknown_ops == {}
        assert {metric: found.total(metric, module=module, phase=phase) for metric in wanted} == wanted
        if phase == "forward" and expected.flops and tracer == tracers[0]:
            assert set(found.by_category("flops", module=module)) == {expected.category}

    return test


def backward_test(cases):
    """Only the metrics that a case names are held."""
    return table_test(cases, tracers=("dispatch",), phase="backward")
