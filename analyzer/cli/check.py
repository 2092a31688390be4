"""Hold a model to a budget, a baseline or a GPU's memory. Exit status: 0 passed, 1 failed, 2 bad input.

flop-analyzer check resnet50 --macs 4.2G --params 26M --peak-memory 2GiB
flop-analyzer check model.py:build --baseline cost.json --update
flop-analyzer check model.py:build --baseline cost.json
flop-analyzer check model.py:build --gpu a100-40gb --batch 32 --train --autocast bfloat16
"""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from functools import partial

from analyzer.analysis.counts import knows
from analyzer.analysis.quantities import BUDGETS, parse_quantity, parse_tolerance
from analyzer.cli import loop, options, terminal
from analyzer.cli.gpu_list import gpu_words, read_gpus
from analyzer.cli.outputs import protect_gpus, protect_models
from analyzer.cli.results import refuse_for_saved, reports_of, saved_format
from analyzer.cli.terminal import FAILED
from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate
from analyzer.files import estimate_json
from analyzer.render.budget import standing
from analyzer.render.summary import caveats
from analyzer.render.text import printable
from analyzer.render.verdict import findings, verdict
from analyzer.report import Report
from analyzer.testing import assert_budget, assert_unchanged

_SAID_OF_REAL_WEIGHTS = ("is built with real weights", "for these very weights", "The weights are random")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the budget: the most that is allowed, such as 4.2G, 26M or 2GiB").add_argument
    for metric in BUDGETS:
        add(options.flag(metric), type=options.reader(partial(parse_quantity, metric=metric)), metavar="LIMIT")
    add("--module", default="", metavar="NAME", help="hold this module to the budget, not the whole model")
    add = parser.add_argument_group("the baseline").add_argument
    add("--baseline", metavar="FILE", help="a saved .json, whose counts every module must still have")
    add("--tolerance", type=options.reader(parse_tolerance), help="how far a count may move, such as 0.01 or 1%%")
    add("--update", action="store_true", help="write the baseline, in place of comparing with it")
    options.add_model_arguments(parser)
    options.add_analysis_arguments(parser, optimizer=False)
    loop.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    limits = {metric: getattr(args, metric) for metric in BUDGETS if getattr(args, metric) is not None}
    if not args.baseline and (args.update or args.tolerance is not None):
        raise AnalysisError(f"{'--update' if args.update else '--tolerance'} needs --baseline FILE")
    if not limits and (args.module or not (args.baseline or args.gpu)):
        wanted = (
            "--module needs a limit" if args.module else "nothing to check; give --baseline FILE, --gpu NAME or a limit"
        )
        raise AnalysisError(f"{wanted}, such as --macs 4.2G")
    baseline = args.baseline
    if args.update:
        protect_models(baseline, [args.model], args.arg)
        protect_gpus(baseline, gpu_words(args.gpu))
    elif baseline:
        if not os.path.exists(os.path.expanduser(baseline)):
            raise AnalysisError(f"there is no baseline {baseline!r}; make it by running this once with --update")
        stored = Report.load(baseline)  # a damaged one is refused before the model is built
        args.real_weights = args.real_weights or (_had_real_weights(stored) and not saved_format(args.model))
    report, estimate, heading = _estimated(args) if args.gpu else _counted(args)
    lines = [heading, ""] if heading else []
    failures: list[str] = []
    if estimate and args.gpu:
        if estimate.fits:
            lines.append(" ".join(["ok:", verdict(estimate), *findings(estimate)]))
        else:
            failures.append(estimate.table(width=terminal.width()))
    if estimate and "peak_memory" in limits:  # the report's peak is that of one pass, and the loop's may be higher
        limit = limits.pop("peak_memory")
        said = standing(replace(report, memory=estimate.memory), "peak_memory", limit, args.module)
        said = f"Predicted {said[0].lower()}{said[1:]}"
        if estimate.memory.peak <= limit:
            lines.append(f"ok: {said}")
        else:
            failures.append(f"{said}.")
    if estimate and report.unknown and not limits:  # a budget says so itself
        failures.append(caveats(report)[0])
    try:
        if limits:
            assert_budget(report, module=args.module, **limits)
            lines += [f"ok: {standing(report, metric, limit, args.module)}" for metric, limit in limits.items()]
    except AssertionError as failure:
        failures.append(str(failure))
    try:
        if baseline and not (failures and (args.update or report.unknown)):
            assert_unchanged(report, baseline, tolerance=args.tolerance or 0, update=args.update)
            lines.append(f"{'wrote' if args.update else 'ok: no drift from'} {printable(baseline)}")
    except AssertionError as failure:
        failures.append(str(failure))
    print(*lines, *(f"FAILED: {failure}" for failure in failures), sep="\n")
    return FAILED if failures else 0


def _had_real_weights(baseline: Report) -> bool:
    """An older release gave weights to a model that routes in a loop. On meta its experts would now get equal loads."""
    is_older = not knows(baseline, "active_params")
    return is_older and any(words in note for note in baseline.notes for words in _SAID_OF_REAL_WEIGHTS)


def _counted(args: argparse.Namespace) -> tuple[Report, Estimate | None, str | None]:
    if given := loop.given(args):
        raise AnalysisError(f"{options.flag(given[0])} needs --gpu NAME")
    if args.optimizer not in (None, *options.COUNTED_OPTIMIZERS):
        counted = ", ".join(options.COUNTED_OPTIMIZERS)
        raise AnalysisError(f"--optimizer {args.optimizer} needs --gpu NAME; without one, choose from {counted}")
    [(report, heading)] = reports_of([args.model], options.Request.of(args))
    return report, Estimate.load(args.model) if saved_format(args.model) == estimate_json.FORMAT else None, heading


def _estimated(args: argparse.Namespace) -> tuple[Report, Estimate, str]:
    if saved_format(args.model):
        refuse_for_saved(["gpu"], args.model)
    for option, allowed in (("device", "cuda"), ("tracer", "auto")):
        if getattr(args, option) not in (None, allowed):
            raise AnalysisError(f"--{option} {getattr(args, option)} does not go with --gpu; leave it out")
    gpu, *others = read_gpus(args.gpu)
    if others:
        raise AnalysisError(f"check holds a model to one GPU; for a row on each, use {terminal.PROGRAM} estimate")
    request, settings = loop.read(args, gpu)
    from analyzer.cli.models import Loader

    estimate, heading = Loader(args.model, request).estimate(request, settings)
    return estimate.report, estimate, heading
