"""Run a model, and show where its time goes. MODEL may also be a profile that was saved with -o FILE.json."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from analyzer.analysis.quantities import parse_rate
from analyzer.cli.options import (
    MODEL_HELP,
    Request,
    add_depth_argument,
    add_input_arguments,
    add_output_argument,
    flag,
    reader,
)
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import refuse_for_saved, saved_format
from analyzer.cli.shapes import parse_whole
from analyzer.cli.terminal import PROGRAM, width
from analyzer.errors import AnalysisError
from analyzer.measure.result import FORMATS, Profile
from analyzer.render.profile_table import SORTS, sort_key

_RUN_OPTIONS = ("device", "warmup", "repeats", "peak_flops", "bandwidth")
NOT_TIMED = {
    "generate": "it times one forward pass; --seq N times the prompt, and --past N a step of decoding",
    "steps": "it times one forward pass; name the pipeline's denoiser, such as its unet folder, to time a step",
    "quantize": "that only predicts the weights' size; to time quantized layers, return them from a factory",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    add_input_arguments(parser)
    whole, or_zero = reader(parse_whole), reader(partial(parse_whole, least=0))
    add = parser.add_argument_group("the run").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: cpu)")
    add("--warmup", type=or_zero, metavar="N", help="rounds that are not timed (default: 2)")
    add("--repeats", type=whole, metavar="N", help="rounds that are timed (default: 10)")
    flops, traffic = (reader(partial(parse_rate, name=name)) for name in ("peak_flops", "bandwidth"))
    add("--peak-flops", type=flops, metavar="RATE", help="FLOP/s, such as 19.5T (default: measured)")
    add("--bandwidth", type=traffic, metavar="RATE", help="bytes/s, such as 900G (default: measured)")
    view = parser.add_argument_group("the result")
    add = view.add_argument
    add("--only", action="append", metavar="CLASS", help="keep modules of a class, such as Conv2d; repeat it for more")
    add("--sort", nargs="?", const="time", metavar="KEY", help=f"rank by own {', '.join(SORTS)} (alone: slowest first)")
    add("--top", type=whole, metavar="N", help="the first N rows of the ranking")
    add_depth_argument(view, "all")
    add_output_argument(view, ".json, .txt, .csv, .md, .tex or .html, or a plot as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    if args.model is None and args.sort not in (None, *SORTS):  # in "--sort MODEL", argparse takes MODEL for the key
        args.model, args.sort = args.sort, "time"
    if args.model is None:
        raise AnalysisError(f"MODEL is missing; see {PROGRAM} profile --help")
    sort_key(args.sort)
    check_outputs(args.output, FORMATS, [args.model], args.arg)
    depth = getattr(args, "depth", None)
    if depth is not None and (args.sort or args.top):
        raise AnalysisError("--depth is for the tree, and --sort and --top give a ranking; keep one")
    only = [name for names in args.only or () for name in names.split(",")]
    options = {name: getattr(args, name) for name in _RUN_OPTIONS if getattr(args, name) is not None}
    if saved_format(args.model):
        refuse_for_saved([*Request.of(args).given(), *options], args.model)
        result, heading = Profile.load(args.model), ""
    else:
        result, heading = measure(args, options, only)
    if only:
        from analyzer.measure import filter_modules

        result = filter_modules(result, only)
    try:  # first, so that a reader who leaves early, such as head, costs no file
        for path in args.output:
            result.save(path, sort=args.sort, top=args.top, max_depth=depth)
    finally:
        table = result.table(sort=args.sort, top=args.top, max_depth=depth, width=width())
        print(*filter(None, [heading, table]), sep="\n\n")
    return 0


def measure(args: argparse.Namespace, options: dict[str, Any], only: list[str]) -> tuple[Profile, str]:
    request = Request.of(args)
    for option, why in NOT_TIMED.items():
        if option in request.given():
            raise AnalysisError(f"{flag(option)} does not apply to profile: {why}")
    from torch import nn

    from analyzer.cli.models import Loader
    from analyzer.measure import profile
    from analyzer.measure.clocks import find_device
    from analyzer.measure.selection import class_names, split_targets
    from analyzer.trace import list_modules

    device = None if args.device is None else find_device(args.device)  # before a large model is built
    with _explaining_absences():
        loader = Loader(args.model, request, timed=True)
    with _explaining_absences(), loader.running(request, device) as (model, inputs, kwargs, heading):
        if only and isinstance(model, nn.Module):  # before a long run
            kinds = (record.kind for record in list_modules(model)[0])
            split_targets(only, map(class_names, model.modules(), kinds))
        with contextlib.redirect_stdout(sys.stderr):  # what a model prints is no part of the result
            result = profile(model, inputs, kwargs, **options)
    return Profile(loader.annotated(result.report), result.timings), heading


@contextlib.contextmanager
def _explaining_absences() -> Iterator[None]:
    """The other commands stand in for a GPU and for flash_attn, so say why this one does not."""
    import torch

    try:
        yield
    except AnalysisError as error:
        said = str(error).rstrip(". ")
        if "No module named 'flash_attn'" in said:
            absent = "flash_attn is not installed"
        elif re.search("CUDA|NVIDIA", said) and not torch.cuda.is_available():
            absent = "torch finds no GPU here"
        else:
            raise
        raise AnalysisError(
            f"{said}. profile runs the model for real, and {absent}; it can still be counted, or estimated"
        ) from error
