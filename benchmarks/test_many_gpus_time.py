"""Predicted throughput on many GPUs beside a few published figures, against drift."""

import pytest

from analyzer import Parallel, Training, estimate
from analyzer.predict.catalog import GPUS
from benchmarks.prediction.foundry import Foundry
from benchmarks.prediction.jobs import Measured
from benchmarks.prediction.titan import H100_96GB, Shape, Titan

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA_8B = Shape(32, 4096, 32, 8, 14336, 128256)


def foundry(workload, gpu, gpus, accumulate, tokens_per_second):
    parallel = Parallel(data=gpus, shard="full")
    return Measured(workload, GPUS[gpu], Training(accumulate=accumulate), parallel, tokens_per_second)


def titan(batch, gpu, gpus, tokens_per_second_per_gpu):
    workload, parallel = Titan("llama3-8B", LLAMA_8B, batch, 8192, "selective-op"), Parallel(data=gpus, shard="full")
    return Measured(workload, gpu, Training(master_weights=True), parallel, gpus * tokens_per_second_per_gpu)


PUBLISHED = [
    # Measured by MosaicML: github.com/mosaicml/llm-foundry, scripts/train/benchmarking/, commit 8c8dd48f.
    foundry(Foundry("125m", 12, 768, 12, 16, 4096), "a100-80gb", 8, 2, 947_172),
    foundry(Foundry("1b", 24, 2048, 16, 14, 2048), "h100", 8, 1, 363_645),
    foundry(Foundry("7b", 32, 4096, 32, 6, 2048), "h100", 512, 1, 4_951_479),
    # Measured by torchtitan's authors: github.com/pytorch/torchtitan, benchmarks/, commit b5bcd76c.
    titan(2, H100_96GB, 128, 5605),
]


@pytest.mark.parametrize("run", PUBLISHED, ids=lambda run: f"{run.workload.name}-{run.parallel.gpus}-{run.gpu.name}")
def test_beside_published_throughput(run, show):
    found, published = estimate(**run.arguments()), run.tokens_per_second
    show(
        f"{run.workload.name} on {run.parallel.gpus}: {found.tokens_per_second:,.0f} tokens/s, published {published:,}"
    )
    assert found.tokens_per_second == pytest.approx(published, rel=0.1)
    assert found.ms_range[0] < 1e3 * found.time.tokens / published < found.ms_range[1]
