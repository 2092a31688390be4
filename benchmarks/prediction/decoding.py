"""``python -m benchmarks.prediction.decoding``: fit the weight-only product to gpt-fast's rates, and check the fit.

It prints the two constants for ``priors.py``, and the error of each run with constants from the other model's runs.
"""

import functools
import itertools
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from analyzer.cli.models.builder import Builder
from analyzer.cli.models.hf import Transformers
from analyzer.cli.options import Request
from analyzer.estimator import job_for
from analyzer.predict.catalog import GPUS
from analyzer.predict.decoding import tasks_by_span
from analyzer.predict.loop_time import Step
from analyzer.predict.speed.chip import chip_of
from analyzer.predict.speed.quantized import WEIGHT_ONLY
from analyzer.predict.speed.rates import FAMILIES
from analyzer.predict.speed.timeline import Machine
from analyzer.trace import trace

GPU, PROMPT, NEW_TOKENS = "a100-80gb", 5, 200
_LLAMA_2 = {"model_type": "llama", "torch_dtype": "bfloat16", "max_position_embeddings": 4096}
_LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
CONFIGS = {"Llama-2-7B": _LLAMA_2, "Llama-2-70B": {**_LLAMA_2, **_LARGE, "num_key_value_heads": 8}}
_SHARES = [percent / 100 for percent in range(50, 100)]  # of the bandwidth that the GPU sustains
_CYCLES = [thousandths / 1000 for thousandths in range(150)]  # of a multiprocessor, to unpack one number


class Run(NamedTuple):
    model: str
    scheme: str
    tokens_per_second: float | None  # of the whole request; None if it ran out of memory


# Measured by gpt-fast's authors: github.com/pytorch-labs/gpt-fast, README.md, commit 32971d31.
PUBLISHED = [
    Run("Llama-2-7B", "none", 104.9),
    Run("Llama-2-7B", "int8", 155.58),
    Run("Llama-2-7B", "int4:32", 196.80),
    Run("Llama-2-70B", "none", None),
    Run("Llama-2-70B", "int8", 19.13),
    Run("Llama-2-70B", "int4:32", 25.25),
]


def main():
    runs = [run for run in PUBLISHED if run.tokens_per_second]
    quantized = [run for run in runs if run.scheme != "none"]
    family = _fit(quantized)
    print(f'From all runs: "memory": {family.memory}, "per_row": {family.per_row}\n')
    for run in runs:
        family = _fit([other for other in quantized if other.model != run.model])
        rate = NEW_TOKENS / _step(run).seconds(_machine(family))
        error = rate / run.tokens_per_second - 1
        print(f"| {run.model} | {run.scheme} | {run.tokens_per_second:.1f} | {rate:.1f} | {error:+.1%} |")


def _fit(runs):
    """The GPU never waits for the host within a step, so a change in these kernels' time is one in the run's."""
    usual = _machine(FAMILIES[WEIGHT_ONLY])
    own = [[item for item in _step(run).demands().items() if item[0].family == WEIGHT_ONLY] for run in runs]
    rests = [_step(run).seconds(usual) - _seconds(demands, usual) for run, demands in zip(runs, own)]

    def loss(family):
        machine = _machine(family)
        rates = (NEW_TOKENS / (rest + _seconds(demands, machine)) for rest, demands in zip(rests, own))
        return sum(math.log(rate / run.tokens_per_second) ** 2 for rate, run in zip(rates, runs))

    grid = itertools.product(_SHARES, _CYCLES)
    return min((FAMILIES[WEIGHT_ONLY]._replace(memory=share, per_row=cycles) for share, cycles in grid), key=loss)


def _seconds(demands, machine):
    return sum(times * sum(machine.busy((demand,))) for demand, times in demands)


def _machine(family):
    return Machine(GPUS[GPU], chip_of(GPUS[GPU]), {**FAMILIES, WEIGHT_ONLY: family})


@functools.cache
def _step(run):
    """The run's tasks, as ``estimate --compile --generate`` has them."""
    request = Request(quantize=run.scheme)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[run.model]), encoding="utf-8")
        model = Builder(Transformers(run.model, folder, request)).built(request, real=False).model
    prompt, options = torch.ones(1, PROMPT, dtype=torch.int64), {"max_new_tokens": NEW_TOKENS}
    job = job_for(model, prompt, {**options, "cache_implementation": "static"}, gpu=GPUS[GPU], method="generate")
    return Step(tasks_by_span(trace(job), chip_of(GPUS[GPU]), job.handles.cost, compiled=False))


if __name__ == "__main__":
    main()
