"""A measured run with the tasks that it gives the GPU, and its time by our model and by two plain formulas."""

import functools
from collections import Counter
from typing import NamedTuple

from analyzer.api import split_handles
from analyzer.predict.catalog import GPUS
from analyzer.predict.fusion import compiled_pass
from analyzer.predict.loop_time import Step, step_of, workload_of
from analyzer.predict.speed.chip import Chip, chip_of
from analyzer.predict.speed.evidence import Workload
from analyzer.predict.speed.rates import Family
from analyzer.predict.speed.timeline import Machine
from benchmarks.prediction.fit import WEIGHTS, Sample
from benchmarks.prediction.runs import Run

_cost_of = functools.cache(split_handles(None)[0].cost)


class Case(NamedTuple):
    run: Run
    chip: Chip
    step: Step


class Outcome(NamedTuple):
    case: Case
    machine: Machine
    workload: Workload
    ms: float

    @property
    def error(self):
        return self.ms / self.case.run.ms - 1


def case_of(run, lifetimes):
    chip, compiled = chip_of(GPUS[run.gpu], run.workload.tf32), run.kind == "compiled"
    lifetimes = compiled_pass(lifetimes) if compiled else lifetimes
    return Case(run, chip, step_of(lifetimes, chip, run.workload.training, _cost_of, compiled))


def samples_of(cases, kernels):
    """All that may be fitted. The whole models of NeuSight and fms-acceleration never are."""
    sources = ((run.kind if run.source == "timm" else run.source, run, step) for run, _, step in cases)
    return [
        *(Sample(name, run.gpu, run.family, step.demands(), run.ms) for name, run, step in sources if name in WEIGHTS),
        *(Sample(row.source, row.gpu, "", Counter(row.demands), row.ms) for row in kernels),
    ]


def predict(case, constants):
    """As ``estimate`` would with these constants."""
    run, chip, step = case
    families = {name: Family(**fields) for name, fields in constants.families.items()}
    machine = Machine(constants.gpu(run.gpu), chip, families, constants.shared)
    workload = workload_of(step, machine, chip, trains=run.kind == "training", compiled=run.kind == "compiled")
    return Outcome(case, machine, workload, 1e3 * step.seconds(machine))


def peak_ms(outcome):
    """The products' FLOPs over the datasheet's peak."""
    _, chip, step = outcome.case
    flops = sum(times * demand.flops for demand, times in step.demands().items())
    return 1e3 * flops / chip.peaks[outcome.workload.dtype]


def roofline_ms(outcome):
    """For each kernel, the larger of its FLOPs over the peak and its bytes over the bandwidth."""
    return 1e3 * outcome.case.step.least_seconds(outcome.case.chip)
