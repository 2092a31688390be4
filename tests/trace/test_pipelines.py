"""Pipelines of diffusers in the library, and the replay of a denoiser's repeated calls."""

import logging

import pytest
import torch

from analyzer import analyze, estimate
from analyzer.estimates import as_gpu
from analyzer.estimator import job_for
from analyzer.trace import trace
from analyzer.trace.dispatch import one_pass
from analyzer.trace.dispatch.replay import Replay
from benchmarks.pipelines import write
from tests.real_pipelines import real_pipeline, run_for_real

pytestmark = pytest.mark.filterwarnings("ignore")
CALL = {"num_inference_steps": 5, "height": 16, "width": 16}


@pytest.fixture
def build(tmp_path):
    return lambda name: real_pipeline(write(tmp_path, name, small=True))


@pytest.fixture
def replays(monkeypatch):
    made, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda self, inputs: made.append(self) or run(self, inputs))
    return made


def test_real_weights_are_not_run_for_the_picture_and_all_is_as_before(build, capsys, caplog):
    pipe, modules = build("sdxl")
    generator = torch.Generator().manual_seed(1)
    pipe.vae.decoder.register_forward_hook(lambda module, args, output: print(type(output)))

    def states():
        return [{key: id(item) for key, item in vars(part).items()} for part in (pipe, pipe.scheduler)]

    before, drawn = states(), generator.get_state()
    with caplog.at_level(logging.DEBUG, "analyzer.progress"):
        report = analyze(pipe, "a cat", {**CALL, "generator": generator})
    out, err = capsys.readouterr()
    assert states() == before and torch.equal(generator.get_state(), drawn)
    assert "it/s" not in err and "denoising step 5 of 5" in caplog.text
    assert "StandIn" in out and "torch.Tensor" not in out
    assert report.model_name == "StableDiffusionXLPipeline"
    assert report.macs == run_for_real(pipe, modules, prompt="a cat", **CALL)
    modules.to("meta")
    assert estimate(lambda: pipe("a cat", **CALL).images[0], gpu="t4").report.total(module="pipe") == report.macs


def test_one_part_of_a_pipeline_does_not_bring_the_others(build):
    pipe, _ = build("dit")
    report = analyze(lambda latents: pipe.vae.decode(latents / pipe.vae.config.scaling_factor), torch.ones(1, 4, 2, 2))
    assert report.params == sum(weight.numel() for weight in pipe.vae.parameters())


def traced(pipe, kwargs):
    """All of the graph. Storages without events are numbered as they are met, since only their identity matters."""
    graph = trace(job_for(pipe, "a cat", {**CALL, "output_type": "latent", **kwargs}, gpu=as_gpu("h100")))
    numbers = {}

    def placed(tensors):
        return [
            (*x[:4], x.storage if x.storage >= 0 else numbers.setdefault(x.storage, -1 - len(numbers))) for x in tensors
        ]

    def described(op):
        return op.name, op.inputs, op.outputs, str(op.args)

    kernels = [(described(k.op), placed(k.inputs), placed(k.outputs)) for node in graph.nodes for k in node.kernels]
    nodes = [(described(node.op), *node[1:5]) for node in graph.nodes]
    return graph.calls, nodes, kernels, graph.lifetimes.events, graph.lifetimes.active, graph.notes


@pytest.mark.parametrize(
    ("name", "kwargs", "replayed"),
    [
        ("sdxl", {}, 3),
        ("flux", {"max_sequence_length": 9}, 3),
        ("wan", {"max_sequence_length": 9, "num_frames": 5}, 7),  # two calls a step
    ],
)
def test_a_replay_gives_the_graph_of_tracing_every_step(build, replays, monkeypatch, name, kwargs, replayed):
    pipe, _ = build(name)
    quick = traced(pipe, kwargs)
    assert len(replays) and len(replays) % replayed == 0  # an import may have the pass made twice
    monkeypatch.setattr(one_pass, "replay_repeated_calls", lambda *args: None)
    assert quick == traced(pipe, kwargs)


def test_a_callback_may_change_anything_so_each_step_is_traced(build, replays, monkeypatch):
    pipe, modules = build("sdxl")

    monkeypatch.setattr(torch.nn.SiLU, "forward", usual := torch.nn.SiLU.forward)

    def patch(pipe, step, timestep, tensors):
        torch.nn.SiLU.forward = (lambda self, x: x @ x.new_ones(x.shape[-1], x.shape[-1])) if step == 2 else usual
        return {}

    call = {**CALL, "output_type": "latent", "callback_on_step_end": patch}
    report = analyze(pipe, "a cat", call)
    assert not replays and report.macs == run_for_real(pipe, modules, prompt="a cat", **call)


def test_code_of_the_users_inside_a_denoiser_runs_at_every_step(build, replays):
    pipe, modules = build("ddpm")
    calls = []

    def every_other_step(module, args, output):
        calls.append(None)
        return output @ output if len(calls) % 2 else output

    pipe.unet.conv_in.register_forward_hook(every_other_step)
    assert analyze(pipe, (), {"num_inference_steps": 6}).macs == run_for_real(pipe, modules, num_inference_steps=6)
    assert not replays
