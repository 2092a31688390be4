"""Predict every run with constants, and a range, that were found without it."""

import math
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

from analyzer.predict.speed import evidence
from analyzer.predict.speed.rates import efficiency_of
from benchmarks.prediction import priors
from benchmarks.prediction.cases import Outcome, predict

FOLDS = 5
KINDS = ("inference", "compiled", "training")
_TAILS = 16  # a range leaves out one run in so many on each side, so that it still holds 80% of other runs
_LARGE_SHARE, _ENOUGH_SAMPLES = 0.1, 10  # a family of kernels is measured if it has this much of so many samples' time
_ENOUGH_RUNS = 3


class Result(NamedTuple):
    outcome: Outcome
    is_in_range: bool

    @property
    def run(self):
        return self.outcome.case.run


def without_families(problem, cases):
    """timm's runs, by fold. The families are dealt to the folds in the order of their names."""
    cases = [case for case in cases if case.run.source == "timm"]
    families, folds = sorted({case.run.family for case in cases}), []
    for fold in range(FOLDS):
        left_out = set(families[fold::FOLDS])
        constants = problem.fit([not (s.source in KINDS and s.family in left_out) for s in problem.samples])
        folds.append([predict(case, constants) for case in cases if case.run.family in left_out])
    return folds


def without_gpus(problem, cases):
    """Whole models, by GPU. Its single kernels are left out too, so that only its datasheet is known."""
    cases, folds = [case for case in cases if case.run.source in ("timm", "neusight")], []
    for gpu in sorted({case.run.gpu for case in cases}):
        constants = problem.fit([sample.gpu != gpu for sample in problem.samples])
        folds.append([predict(case, constants) for case in cases if case.run.gpu == gpu])
    return folds


def spreads_of(folds):
    """For each kind of run, the factors on a prediction between which most measurements lay."""
    ratios = defaultdict(list)
    for outcome in (outcome for fold in folds for outcome in fold):
        ratios[outcome.workload.kind].append(outcome.case.run.ms / outcome.ms)
    cuts = {kind: statistics.quantiles(ratios[kind], n=_TAILS) for kind in KINDS if ratios[kind]}
    return {kind: (round(min(cut[0], 1), 2), round(max(cut[-1], 1), 2)) for kind, cut in cuts.items()}


def for_other_gpus(family_folds, gpu_folds):
    """The spreads of models, widened by the factor by which a GPU that was left out is typically off as a whole."""
    offsets = [statistics.median(math.log(each.case.run.ms / each.ms) for each in fold) for fold in gpu_folds]
    factor = math.exp(math.sqrt(statistics.mean(offset**2 for offset in offsets)))
    spreads = spreads_of(family_folds).items()
    return {kind: (round(low / factor, 2), round(high * factor, 2)) for kind, (low, high) in spreads}


def judged_by_family(folds):
    """Each fold is held to the range that the other folds give."""
    results = []
    for fold in folds:
        spreads = spreads_of([other for other in folds if other is not fold])
        results += [judged(outcome, spreads) for outcome in fold]
    return results


def judged_by_gpu(family_folds, gpu_folds):
    """Each GPU is held to the range that the other GPUs' runs give. Only one has timm's training, so for that kind the
    spread of models is that of compiled runs.
    """
    results = []
    for fold in gpu_folds:
        gpu = fold[0].case.run.gpu
        models = [[each for each in part if each.case.run.gpu != gpu] for part in family_folds]
        spreads = for_other_gpus(models, [other for other in gpu_folds if other is not fold])
        results += [judged(outcome, {"training": spreads["compiled"]} | spreads) for outcome in fold]
    return results


def judged(outcome, spreads):
    factors = zip(spreads[outcome.workload.kind], evidence.HOST_SPREAD)
    low, high = (1e3 * outcome.case.step.seconds(outcome.machine, *pair) for pair in factors)
    return Result(outcome, low <= outcome.case.run.ms <= high)


def gpus_by_workload(results):
    """The GPUs on which enough runs of each description were measured."""
    runs, gpus = Counter((r.outcome.workload.description, r.run.gpu) for r in results), defaultdict(tuple)
    for (description, gpu), count in sorted(runs.items()):
        if count >= _ENOUGH_RUNS:
            gpus[description] += (gpu,)
    return dict(gpus)


def gpus_by_cores(measured):
    """From pairs of a GPU and a dtype that was measured on it."""
    pairs = sorted({(gpu, efficiency_of(dtype)) for gpu, dtype in measured})
    return {cores: tuple(gpu for gpu, used in pairs if used == cores) for cores in ("tensor", "float32")}


def unmeasured_families(problem, constants):
    large = Counter(name for shares in problem.shares(constants) for name in shares if shares[name] >= _LARGE_SHARE)
    return tuple(name for name in constants.families if large[name] < _ENOUGH_SAMPLES or name in priors.FIXED)
