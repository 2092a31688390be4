"""``python -m benchmarks.prediction.many FOLDER`` checks the time on many GPUs, and fits the pace of the slowest."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from rich.progress import track

from analyzer.predict.ranks.timing import RankTime
from analyzer.predict.speed import pace
from analyzer.predict.times import Time
from benchmarks.prediction.foundry import read_foundry
from benchmarks.prediction.jobs import Measured, replica_of
from benchmarks.prediction.titan import read_titan
from benchmarks.prediction.ultrascale import read_ultrascale

_TOLERANCES = {"llm-foundry": 0.25, "torchtitan": 0.15}
_SPREADS_TRIED = [step / 200 for step in range(41)]
_FEW_NODES = 8
_CHECKS = ("fit", "gpt2", "ultrascale", "ultrascale-default")


class Result(NamedTuple):
    source: str
    run: Measured
    time: Time  # as ``estimate`` gives it
    ms_if_alike: float  # if no GPU were slower than another

    @property
    def measured_ms(self):
        return 1e3 * self.time.tokens / self.run.tokens_per_second

    def error(self, spread=None):
        """Of the tokens a second, or for torchtitan of the time. The time is all but linear in the spread."""
        share = 1 if spread is None else spread / pace.SPREADS[pace.generation_of(self.run.gpu)]
        ratio = (self.ms_if_alike + share * (self.time.ms - self.ms_if_alike)) / self.measured_ms
        return (ratio if self.source == "torchtitan" else 1 / ratio) - 1


def by_trace(runs, cache):
    """Each Replica with its runs, one at a time."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.trace_key, run.gpu].append(run)
    for group in track(groups.values(), "Tracing"):
        yield replica_of(group[0], cache), group


def results_of(source, runs, cache):
    for replica, group in by_trace(runs, cache):
        real, alike = RankTime(replica), RankTime(replica)
        for run in group:
            with mock.patch.dict(pace.SPREADS, dict.fromkeys(pace.SPREADS, 0)):
                ms = alike.ms(run.training, run.parallel)
            yield Result(source, run, real.of(run.training, run.parallel), ms)


def fit(results):
    """The spread that leaves the fewest runs outside their tolerance, with the two sources weighted alike.

    Of several such, the one with the least squared error.
    """

    def loss(spread):
        errors = [
            [abs(x.error(spread)) / limit for x in results if x.source == name] for name, limit in _TOLERANCES.items()
        ]
        misses = sum(statistics.mean(error > 1 for error in some) for some in errors if some)
        return misses, sum(statistics.mean(error**2 for error in some) for some in errors if some)

    return min(_SPREADS_TRIED, key=loss)


def check_fit(folder, cache):
    results = [
        *results_of("llm-foundry", read_foundry(folder), cache),
        *results_of("torchtitan", read_titan(folder), cache),
    ]
    held_out = {}
    for generation in pace.SPREADS:
        own = [result for result in results if pace.generation_of(result.run.gpu) == generation]
        print(f'"{generation}": {fit(own)},')
        for size in {result.run.workload.name for result in own}:
            spread = fit([result for result in own if result.run.workload.name != size])
            held_out |= {id(result): result.error(spread) for result in own if result.run.workload.name == size}
    for source, limit in _TOLERANCES.items():
        own = [result for result in results if result.source == source]
        _show(f"{source}, its model's size left out", [held_out[id(result)] for result in own], limit)
        _show(f"{source}, as shipped", [result.error() for result in own], limit)
        _show(f"{source}, with all GPUs alike", [result.error(0) for result in own], limit)
        inside = sum(x.time.ms_range[0] <= x.measured_ms <= x.time.ms_range[1] for x in own)
        print(f"{source}: {inside} of {len(own)} within the range")
    for result in results:
        if result.source == "torchtitan" or abs(result.error()) > _TOLERANCES[result.source]:
            workload, gpu, _, parallel, *_ = result.run
            sizes = f"{workload.batch} x {workload.length:,}{', compiled' * workload.compiled}"
            print(f"  {result.source} {workload.name}, {parallel.gpus} {gpu.name}, {sizes}: {result.error():+.0%}")


def check_gpt2(folder, cache):
    errors = [result.error() for result in results_of("llm-foundry", read_foundry(folder, "transformers"), cache)]
    _show("llm-foundry as transformers' GPT-2", errors, _TOLERANCES["llm-foundry"])


def check_ranking(folder, cache, plan):
    """For each model and number of nodes, what the plan that we rank first reached of the best throughput."""
    groups, errors = defaultdict(list), defaultdict(list)
    for replica, runs in by_trace(read_ultrascale(folder, plan), cache):
        time = RankTime(replica)
        for workload, _, training, parallel, measured, _ in runs:
            tokens = workload.batch * workload.length * training.accumulate * parallel.data
            predicted, nodes = 1e3 * tokens / time.ms(training, parallel), parallel.gpus // parallel.gpus_per_node
            groups[workload.name, nodes].append((predicted, measured))
            errors[f"up to {_FEW_NODES} nodes" if nodes <= _FEW_NODES else "more nodes"].append(
                predicted / measured - 1
            )
    shares = {key: max(pairs)[1] / max(measured for _, measured in pairs) for key, pairs in sorted(groups.items())}
    name = f"ultrascale, with {plan or 'transformers'}'s tensor plan"
    print(f"{name}: the first plan has {statistics.median(shares.values()):.1%} of the best at the median")
    print("  " + ", ".join(f"{model} on {nodes}: {share:.0%}" for (model, nodes), share in shares.items()))
    for size, found in errors.items():
        _show(f"{name}, {size}", found, _TOLERANCES["llm-foundry"])


def _show(name, errors, limit):
    sizes = sorted(map(abs, errors))
    print(
        f"{name}: median error {statistics.median(sizes):.1%}, {sum(size <= limit for size in sizes)} of {len(sizes)} "
        f"within {limit:.0%}, from {min(errors):+.0%} to {max(errors):+.0%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.prediction.many", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the folders llm-foundry, torchtitan and ultrascale")
    parser.add_argument("--only", choices=_CHECKS, nargs="+", default=_CHECKS)
    parser.add_argument("--cache", type=Path, help="keep the traces here; empty it when the tracer changes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        for check in args.only:
            if check.startswith("ultrascale"):
                check_ranking(args.folder, cache, "nanotron" if check == "ultrascale" else None)
            else:
                (check_fit if check == "fit" else check_gpt2)(args.folder, cache)


if __name__ == "__main__":
    main()
