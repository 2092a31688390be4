"""``python -m benchmarks.prediction FOLDER``; docs/benchmarks.md says what the folder holds."""

import argparse
import tempfile
from pathlib import Path

from rich.progress import track

from analyzer.predict.speed import fitted
from benchmarks.prediction import output, validation
from benchmarks.prediction.cases import case_of, predict, samples_of
from benchmarks.prediction.fit import Problem
from benchmarks.prediction.runs import read_runs
from benchmarks.prediction.tables import read_kernels, read_layers
from benchmarks.prediction.traces import lifetimes_of

_SOURCES = ("timm", "neusight", "aiconfigurator", "liger", "fms-acceleration")
_PLOT = Path(__file__).parents[2] / "docs" / "prediction.png"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.prediction", description="Fit and check the time model.")
    parser.add_argument("folder", type=Path, help=f"holds the folders {', '.join(_SOURCES)}")
    parser.add_argument("--per-family", type=int, default=6, metavar="N", help="of timm's models (default: 6)")
    parser.add_argument("--cache", type=Path, help="keep the traces here; empty it when the tracer changes")
    parser.add_argument("--write", action="store_true", help="replace the package's constants and the manual's plot")
    args = parser.parse_args()
    if missing := [name for name in _SOURCES if not (args.folder / name).is_dir()]:
        parser.error(f"{args.folder} lacks the folders {', '.join(missing)}")
    if args.per_family < 1:
        parser.error("--per-family must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        runs = [*read_runs(args.folder, args.per_family), *read_layers(args.folder)]
        cases = _traced(runs, args.cache or Path(scratch))
    _fit_and_check(cases, Problem(samples_of(cases, read_kernels(args.folder))), args.write)


def _traced(runs, cache):
    cases, failures = [], {}
    for run in track(sorted(runs, key=lambda run: run.workload.name), "Tracing"):  # so each model is built once
        if isinstance(lifetimes := lifetimes_of(run, cache), str):
            failures[run.workload.name] = lifetimes.splitlines()[0]
        else:
            cases.append(case_of(run, lifetimes))
    for name, error in failures.items():
        print(f"Left out, since it does not run here: {name}. {error}")
    return cases


def _fit_and_check(cases, problem, writes):
    family_folds, gpu_folds = validation.without_families(problem, cases), validation.without_gpus(problem, cases)
    measured = validation.spreads_of(family_folds)
    other = validation.for_other_gpus(family_folds, gpu_folds)
    constants = problem.fit([True] * len(problem.samples))
    fms = [validation.judged(predict(case, constants), measured) for case in cases if case.run.source == "fms"]
    by_family, by_gpu = validation.judged_by_family(family_folds), validation.judged_by_gpu(family_folds, gpu_folds)
    _show(by_family, by_gpu, fms)
    if writes:
        output.write_constants(
            Path(fitted.__file__),
            constants,
            models=validation.gpus_by_workload((*by_gpu, *fms)),
            kernels=validation.gpus_by_cores(
                (s.gpu, d.dtype) for s in problem.samples for d in s.demands if d.flops and not s.family
            ),
            unmeasured=validation.unmeasured_families(problem, constants),
            spreads={kind: {"measured GPU": measured[kind], "other GPU": other[kind]} for kind in validation.KINDS},
        )
        panels = {
            "timm, families left out": output.grouped(by_family, lambda run: run.kind),
            "timm and NeuSight, the GPU left out": output.grouped(by_gpu, lambda run: run.gpu),
        }
        output.plot(panels, _PLOT)


def _show(by_family, by_gpu, fms):
    timm, neusight = ([result for result in by_gpu if result.run.source == name] for name in ("timm", "neusight"))
    eager = [result for result in timm if result.run.kind == "inference"]
    groups = {
        **output.grouped(by_family, lambda run: f"timm, {run.kind}: families left out"),
        **output.grouped(timm, lambda run: f"timm, {run.kind}: GPU left out"),
        **output.grouped(eager, lambda run: f"timm, inference: {run.gpu} left out"),
        "NeuSight: GPU left out": neusight,
        "fms-acceleration": fms,
    }
    print(output.table(groups), output.beside_neusight(neusight), output.throughputs(fms), sep="\n\n", end="\n\n")
    for kind, results in output.grouped(by_family, lambda run: run.kind).items():
        print(f"Worst families, {kind}: {output.worst_families(results)}")


if __name__ == "__main__":
    main()
