"""Run a model, and show where its time goes. MODEL may also be a profile that was saved with -o FILE.json."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from analyzer.cli.options import (
    MODEL_HELP,
    Request,
    add_depth_argument,
    add_input_arguments,
    add_output_argument,
    flag,
    reader,
)
from analyzer.cli.results import check_outputs, refuse_for_saved, saved_format
from analyzer.cli.shapes import parse_whole
from analyzer.cli.terminal import PROGRAM, width
from analyzer.errors import AnalysisError
from analyzer.render.profile_table import SORTS, sort_key

if TYPE_CHECKING:
    from analyzer.measure import Profile

_RUN_OPTIONS = ("device", "warmup", "repeats", "peak_flops", "bandwidth")
_RATE = re.compile(r"([0-9._e+-]+) *([KMGTP]?)(flops|flop/s|b/s)?", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    add_input_arguments(parser)
    whole, or_zero = reader(parse_whole), reader(partial(parse_whole, least=0))
    add = parser.add_argument_group("the run").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: cpu)")
    add("--warmup", type=or_zero, metavar="N", help="rounds that are not timed (default: 2)")
    add("--repeats", type=whole, metavar="N", help="rounds that are timed (default: 10)")
    add("--peak-flops", type=reader(_rate), metavar="RATE", help="FLOP/s, such as 19.5T (default: measured)")
    add("--bandwidth", type=reader(_rate), metavar="RATE", help="bytes/s, such as 900G (default: measured)")
    view = parser.add_argument_group("the result")
    add = view.add_argument
    add("--only", action="append", metavar="CLASS", help="keep modules of a class, such as Conv2d; repeat it for more")
    add("--sort", nargs="?", const="time", metavar="KEY", help=f"rank by own {', '.join(SORTS)} (alone: slowest first)")
    add("--top", type=whole, metavar="N", help="the first N rows of the ranking")
    add_depth_argument(view, "all")
    add_output_argument(view, ".json, .html, .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    if args.model is None and args.sort not in (None, *SORTS):  # in "--sort MODEL", argparse takes MODEL for the key
        args.model, args.sort = args.sort, "time"
    if args.model is None:
        raise AnalysisError(f"MODEL is missing; see {PROGRAM} profile --help")
    sort_key(args.sort)

    from analyzer.measure import filter_modules
    from analyzer.measure.result import FORMATS

    check_outputs(args.output, FORMATS)
    depth = getattr(args, "depth", None)
    if depth is not None and (args.sort or args.top):
        raise AnalysisError("--depth is for the tree, and --sort and --top give a ranking; keep one")
    only = [name for names in args.only or () for name in names.split(",")]
    options = {name: getattr(args, name) for name in _RUN_OPTIONS if getattr(args, name) is not None}
    result = _saved(args, options) if saved_format(args.model) else _measure(args, options, only)
    if only:
        result = filter_modules(result, only)
    try:  # first, so that a reader who leaves early, such as head, costs no file
        for path in args.output:
            result.save(path)
    finally:
        print(result.table(sort=args.sort, top=args.top, max_depth=depth, width=width()))
    return 0


def _measure(args: argparse.Namespace, options: dict[str, Any], only: list[str]) -> Profile:
    from torch import nn

    from analyzer.cli.models import load
    from analyzer.measure import profile
    from analyzer.measure.clocks import find_device
    from analyzer.measure.selection import class_names, split_targets
    from analyzer.trace import list_modules

    if args.device is not None:  # before a large model is built
        find_device(args.device)
    model, inputs, kwargs, heading = load(args)
    if only and isinstance(model, nn.Module):  # before a long run
        kinds = (record.kind for record in list_modules(model)[0])
        split_targets(only, map(class_names, model.modules(), kinds))
    with contextlib.redirect_stdout(sys.stderr):  # what a model prints is no part of the result
        result = profile(model, inputs, kwargs, **options)
    print(heading, end="\n\n")
    return result


def _saved(args: argparse.Namespace, options: dict[str, Any]) -> Profile:
    from analyzer.measure import Profile

    refuse_for_saved(Request.of(args), args.model)
    if option := next(iter(options), None):
        raise AnalysisError(f"{flag(option)} does not apply to {args.model}, which is a saved result; name the model")
    return Profile.load(args.model)


def _rate(text: str) -> float:
    if found := _RATE.fullmatch(text.strip()):
        with contextlib.suppress(ValueError):
            value = float(found[1]) * 1000 ** " KMGTP".index(found[2].upper() or " ")
            if 0 < value < math.inf:
                return value
    raise AnalysisError(f"cannot read the rate {text.strip()!r}; write it like 900G or 2e12")
