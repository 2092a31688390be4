"""Whether a model fits in a GPU's memory, predicted on any machine. MODEL may also be an estimate saved as .json.

flop-analyzer estimate resnet50 --gpu rtx4090 --train --autocast float16 --batch max
flop-analyzer estimate hf:openai-community/gpt2 --gpu t4 --seq 1024 --batch 8 --train --checkpoint
flop-analyzer estimate hf:mistralai/Mistral-7B-v0.1 --gpu a100-40gb --seq 4096 --lora 16 -o estimate.html
"""

from __future__ import annotations

import argparse

from analyzer.cli import loop, options, terminal
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import refuse_for_saved, saved_format, strict_status
from analyzer.errors import AnalysisError
from analyzer.estimates import FORMATS, Estimate
from analyzer.files import estimate_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_input_arguments(parser, searches_batch=True)
    analysis = parser.add_argument_group("the analysis")
    options.add_train_argument(analysis)
    options.add_real_weights_argument(analysis)
    loop.add_arguments(parser)
    view = parser.add_argument_group("the result")
    options.add_output_argument(view, ".json, .csv, .md, .tex or .html")
    options.add_strict_argument(view)


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, FORMATS, [args.model], args.arg, gpu=args.gpu)
    estimate, opening = (_load(args), "") if saved_format(args.model) else _predict(args)
    for path in args.output:  # before printing, which a closed pipe would cut short
        estimate.save(path)
    print(*filter(None, [opening, estimate.table(width=terminal.width())]), sep="\n\n")
    return strict_status(args.strict, [estimate.report])


def _load(args: argparse.Namespace) -> Estimate:
    if (found := saved_format(args.model)) != estimate_json.FORMAT:
        raise AnalysisError(f"{args.model} is a saved {found}, from which no estimate can be made; name the model")
    given = [option for option in ("optimizer", "batch") if getattr(args, option)] + loop.given(args)
    refuse_for_saved(given or options.Request.of(args).given(), args.model)
    return Estimate.load(args.model)


def _predict(args: argparse.Namespace) -> tuple[Estimate, str]:
    """The estimate, and what is printed above it."""
    if args.gpu is None:
        raise AnalysisError(f"--gpu is missing; name one, such as --gpu h100, from {terminal.PROGRAM} gpus")
    searches = args.batch == options.LARGEST
    request, settings = loop.read(argparse.Namespace(**{**vars(args), "batch": None}) if searches else args)
    from analyzer.cli.models import Loader
    from analyzer.cli.search import at_largest_batch

    loader = Loader(args.model, request)
    return at_largest_batch(loader, request, settings) if searches else loader.estimate(request, settings)
