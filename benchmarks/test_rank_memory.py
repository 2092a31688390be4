"""The worst rank's memory as predicted, beside torch's allocator in real steps on a fake process group."""

import pytest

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
