"""The worst rank's memory as predicted, beside torch's allocator in real steps on a fake process group."""

from dataclasses import replace

import pytest
import torch

from analyzer import Gpu
from analyzer.predict.ranks.memory import RankMemory
from benchmarks import ranks
from benchmarks.test_gpu_memory import MOCK
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE = [
    "Llama, FSDP 8, mixed, accumulation",
    "Llama, FSDP 8 x tensor 8, mixed",
    "Llama, ZeRO-1 8",
    "Llama, 2 stages, FSDP 4, mixed",
]


def measure(layouts):
    return [ranks.measured(ranks.SPREADS[name], layout) for name, layout in layouts.items()]


@needs_mock_gpu
def test_beside_torchs_allocator(request, show):
    layouts, predicted, errors = {}, [], {}
    for name in ranks.SPREADS if request.config.getoption("zoo") else SAMPLE:
        spread = ranks.SPREADS[name]
        replica = ranks.replica_for(spread, MOCK)
        layouts[name] = ranks.layout_of(spread, replica)
        predicted.append(RankMemory(replica).of(spread.training, spread.parallel))
    for name, memory, stages in zip(layouts, predicted, on_mock_gpu(measure, layouts)):
        allocated, reserved = map(max, zip(*stages))
        errors[name], held = memory.peak / allocated - 1, (memory.reserved - memory.context) / reserved - 1
        show(f"{name}: {allocated / 2**20:,.0f} MiB on the mock GPU; peak {errors[name]:+.2%}, reserved {held:+.2%}")
    assert {name: error for name, error in errors.items() if abs(error) > 0.05} == {}


def least_capacity(spread, replica):
    """The fewest bytes for the allocator, in steps of 1% of the peak, at which the run is predicted to fit."""
    memory = RankMemory(replica).of(spread.training, spread.parallel)
    for percent in range(100, 200):
        capacity = memory.peak * percent // 100
        gpu = Gpu("mock", capacity + memory.context, capability=9.0, context=0, sms=132)
        if RankMemory(replace(replica, gpu=gpu)).figures(spread.training, spread.parallel)[1] <= gpu.memory:
            return capacity
    raise AssertionError("it does not fit in twice its peak")


def run_within(cases):
    for name, (layout, capacity) in cases.items():
        torch.cuda.set_per_process_memory_fraction(1.05 * capacity / torch.cuda.mem_get_info()[1])
        ranks.measured(ranks.SPREADS[name], layout)
    return list(cases)


@needs_mock_gpu
def test_what_barely_fits_runs_with_5_percent_more(request, show):
    if not request.config.getoption("zoo"):
        pytest.skip("pass --zoo")
    cases = {}
    for name in (*SAMPLE, "Llama, FSDP 64, checkpoints", "ViT-B, FSDP 64, mixed", "Llama, DDP 64, accumulation"):
        replica = ranks.replica_for(spread := ranks.SPREADS[name], MOCK)
        cases[name] = ranks.layout_of(spread, replica), least_capacity(spread, replica)
        show(f"{name}: predicted to fit from {cases[name][1] / 2**20:,.0f} MiB")
    assert on_mock_gpu(run_within, cases) == list(cases)  # or else torch's OutOfMemoryError is raised here
