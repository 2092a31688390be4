"""Hold a model to a budget or a baseline. Exit status: 0 passed, 1 failed, 2 bad input.

flop-analyzer check resnet50 --macs 4.2G --params 26M --peak-memory 2GiB
flop-analyzer check model.py:build --baseline cost.json --update
flop-analyzer check model.py:build --baseline cost.json
"""

from __future__ import annotations

import argparse
import os
from functools import partial

from analyzer.analysis.quantities import BUDGETS, parse_quantity, parse_tolerance
from analyzer.cli import options
from analyzer.cli.outputs import protect_models
from analyzer.cli.results import reports_of
from analyzer.cli.terminal import FAILED
from analyzer.errors import AnalysisError
from analyzer.render.budget import standing
from analyzer.render.text import printable
from analyzer.report import Report
from analyzer.testing import assert_budget, assert_unchanged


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
    options.add_analysis_arguments(parser)


def run(args: argparse.Namespace) -> int:
    limits = {metric: getattr(args, metric) for metric in BUDGETS if getattr(args, metric) is not None}
    if not args.baseline and (args.update or args.tolerance is not None):
        raise AnalysisError(f"{'--update' if args.update else '--tolerance'} needs --baseline FILE")
    if not limits and (args.module or not args.baseline):
        wanted = "--module needs a limit" if args.module else "nothing to check; give --baseline FILE or a limit"
        raise AnalysisError(f"{wanted}, such as --macs 4.2G")
    baseline = args.baseline
    if args.update:
        protect_models(baseline, [args.model], args.arg)
    elif baseline:
        if not os.path.exists(os.path.expanduser(baseline)):
            raise AnalysisError(f"there is no baseline {baseline!r}; make it by running this once with --update")
        Report.load(baseline)  # a damaged one is refused before the model is built
    [(report, heading)] = reports_of([args.model], options.Request.of(args))
    lines, failures = [heading, ""] if heading else [], []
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
