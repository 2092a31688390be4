"""Run a model, and show where its time goes. MODEL may also be a profile that was saved with -o FILE.json."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from analyzer.cli.options import Request, add_model_arguments, flag, reader
from analyzer.cli.shapes import parse_whole
from analyzer.cli.terminal import width
from analyzer.errors import AnalysisError
from analyzer.files import document
from analyzer.render.profile_table import SORTS, sort_key

if TYPE_CHECKING:
    from analyzer.measure import Profile

_RUN_OPTIONS = ("device", "warmup", "repeats", "peak_flops", "bandwidth")
_RATE = re.compile(r"([0-9._e+-]+) *([KMGTP]?)(flops|flop/s|b/s)?", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    whole, or_zero = reader(parse_whole), reader(partial(parse_whole, least=0))
    add = parser.add_argument_group("the run").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: cpu)")
    add("--warmup", type=or_zero, metavar="N", help="rounds that are not timed (default: 2)")
    add("--repeats", type=whole, metavar="N", help="rounds that are timed (default: 10)")
    add("--peak-flops", type=reader(_rate), metavar="RATE", help="FLOP/s, such as 19.5T (default: measured)")
    add("--bandwidth", type=reader(_rate), metavar="RATE", help="bytes/s, such as 900G (default: measured)")
    add = parser.add_argument_group("the result").add_argument
    add("--only", action="append", metavar="CLASS", help="keep modules of a class, such as Conv2d; repeat it for more")
    add(
        "--sort",
        nargs="?",
        const="time",
        type=reader(sort_key),
        metavar="KEY",
        help=f"rank by own {', '.join(SORTS)} (default: time, slowest first)",
    )
    add("--top", type=whole, metavar="N", help="the first N rows of the ranking")
    add("--depth", type=or_zero, metavar="N", help="levels of the tree (default: all)")
    add("-o", "--output", action="append", metavar="FILE", help="write .json, .html, .png or .svg; repeat it for more")


def run(args: argparse.Namespace) -> int:
    from analyzer.measure import filter_modules
    from analyzer.measure.result import format_of

    for path in args.output or ():
        format_of(path)
    if args.depth is not None and (args.sort or args.top):
        raise AnalysisError("--depth is for the tree, and --sort and --top give a ranking; keep one")
    only = [name for names in args.only or () for name in names.split(",")]
    options = {name: getattr(args, name) for name in _RUN_OPTIONS if getattr(args, name) is not None}
    result = _saved(args, options) if _is_saved(args.model) else _measure(args, options, only)
    if only:
        result = filter_modules(result, only)
    try:  # first, so that a reader who leaves early, such as head, costs no file
        for path in args.output or ():
            result.save(path)
    finally:
        print(result.table(sort=args.sort, top=args.top, max_depth=args.depth, width=width()))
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


def _is_saved(name: str) -> bool:
    """A config.json is a model to build; a file of ours has a ``format``."""
    if not name.lower().endswith(".json") or not os.path.isfile(os.path.expanduser(name)):
        return False
    return document.read(name, lambda data: isinstance(data, dict) and "flop-analyzer" in str(data.get("format")))


def _saved(args: argparse.Namespace, options: dict[str, Any]) -> Profile:
    from analyzer.measure import Profile

    if given := [*Request.of(args).given(), *options]:
        raise AnalysisError(f"{flag(given[0])} is for a model to run, and {args.model!r} is a saved result")
    return Profile.load(args.model)


def _rate(text: str) -> float:
    if found := _RATE.fullmatch(text.strip()):
        with contextlib.suppress(ValueError):
            value = float(found[1]) * 1000 ** " KMGTP".index(found[2].upper() or " ")
            if 0 < value < math.inf:
                return value
    raise AnalysisError(f"cannot read the rate {text.strip()!r}; write it like 900G or 2e12")
