import functools

import pytest
import torch
from torch import nn, rand

from analyzer import AnalysisError, analyze
from tests.nets import dense


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down, self.idle = dense(6, 9), nn.ReLU(), dense(9, 6), dense(2, 2)

    def forward(self, x, scale=1.0):
        return self.down(self.act(self.up(x))) @ (x.T * scale)


def model():
    return nn.Sequential(Block())


def macs(rows):
    return {"": rows * 6 * (18 + rows), "0": rows * 6 * (18 + rows), "0.up": rows * 54, "0.act": 0, "0.down": rows * 54}


export = functools.partial(torch.export.export, strict=False)
GRAPHS = {
    "by dynamo": lambda: export(model(), (rand(4, 6),), strict=True),
    "exported": lambda: export(model(), (rand(4, 6),)),
    "decomposed": lambda: export(model(), (rand(4, 6),)).run_decompositions(),
    "its module": lambda: export(model(), (rand(4, 6),)).module(),
    "on meta": lambda: export(model().to("meta"), (rand(4, 6, device="meta"),)),
    "symbolic": lambda: torch.fx.symbolic_trace(model()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", GRAPHS)
def test_scopes_are_the_original_names(kind):
    report = analyze(GRAPHS[kind](), rand(4, 6))
    assert report.tracer_used == "fx"
    assert {name: report.total(module=name) for name in macs(4)} == macs(4)
    assert report.total("flops", module="0.act") == analyze(nn.ReLU(), rand(4, 9)).flops
    assert report.total("params", module="0.up") == 6 * 9


def test_example_inputs_are_the_default_and_idle_layers_are_uncalled():
    report = analyze(GRAPHS["exported"]())
    assert report.macs == macs(4)[""]
    assert report.uncalled_modules == {"0.idle"}


def test_dynamic_shapes_follow_the_inputs():
    program = export(model(), (rand(4, 6),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert analyze(program, rand(7, 6)).macs == macs(7)[""]


def test_other_shapes_than_the_static_ones_are_refused():
    with pytest.raises(AnalysisError):
        analyze(GRAPHS["exported"](), rand(7, 6))


def test_keyword_arguments():
    program = export(Block(), (), {"x": rand(4, 6), "scale": 2.0})
    assert analyze(program, kwargs={"scale": 2.0, "x": rand(4, 6)}).macs == macs(4)[""]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.yes, self.no = dense(6, 5), nn.Sequential(dense(6, 2), dense(2, 5))

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.yes, self.no, (x,))


@pytest.mark.filterwarnings("ignore")
def test_cond_counts_the_branch_that_is_taken():
    program = export(Branching(), (rand(4, 6),))
    assert analyze(program, rand(4, 6)).macs == 4 * 6 * 5
    assert analyze(program, -rand(4, 6)).macs == 4 * 6 * 2 + 4 * 2 * 5


def test_backward():
    assert analyze(GRAPHS["exported"](), backward=True).by_module(phase="backward")["0.down"] == 2 * 4 * 9 * 6


@pytest.mark.parametrize("tracer", ["jit", "dispatch"])
def test_other_tracers_refuse_a_program(tracer):
    with pytest.raises(AnalysisError, match="fx tracer"):
        analyze(GRAPHS["exported"](), tracer=tracer)


@pytest.mark.parametrize(("weights", "inputs"), [("meta", "cpu"), ("cpu", "meta")])
def test_exporting_a_mix_of_real_and_meta_tensors(weights, inputs):
    assert analyze(model().to(weights), rand(4, 6, device=inputs), tracer="fx").macs == macs(4)[""]
