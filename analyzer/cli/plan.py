"""The ways to train a model on many GPUs that are predicted to fit, fastest first.

flop-analyzer plan hf:mistralai/Mistral-7B-v0.1 --gpu h100 --gpus 64 --seq 4096 --global-batch 512 --tokens 1T
flop-analyzer plan vit_h_14 --gpu a100-40gb --gpus 16 --global-batch 4096 --autocast bfloat16 -o plans.csv
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator, Sequence

from analyzer.cli import loop, options, questions, ranks, terminal
from analyzer.cli.gpu_list import gpu_words, read_gpus
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import saved_format
from analyzer.cli.shapes import parse_whole
from analyzer.errors import AnalysisError
from analyzer.files.atomic import write_atomically
from analyzer.render.formats import format_among
from analyzer.render.plan_table import FORMATS, PlanView, plans_text

_SEARCHED = {"batch": "--global-batch is the batch of a step", "accumulate": "it follows from --global-batch"}
_FOR_INFERENCE = ("generate", "past", "steps")
# Options that an estimate of one plan does not take. Each has a value.
_NOT_FOR_AN_ESTIMATE = ("--gpus", "--global-batch", "--top", "--output", "-o")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_input_arguments(parser, hidden=(*_SEARCHED, *_FOR_INFERENCE))
    cluster = parser.add_argument_group("the cluster and the job")
    whole = {"type": options.reader(parse_whole), "metavar": "N"}
    cluster.add_argument("--gpus", required=True, help="how many there are; every plan uses all", **whole)  # type: ignore[arg-type]
    cluster.add_argument("--global-batch", required=True, help="the samples in a step, over all GPUs", **whole)  # type: ignore[arg-type]
    ranks.add_cluster_arguments(cluster)
    questions.add_job_arguments(cluster, "the days")
    questions.add_price_argument(cluster, "PRICE", "of a GPU-hour, to give the cost of those days")
    loop.add_arguments(parser, plans=True)
    view = parser.add_argument_group("the result")
    described = "the plans to show, or 'all' (default: 10)"
    view.add_argument("--top", type=options.reader(_parse_top), default=10, metavar="N", help=described)
    options.add_output_argument(view, ".txt, .csv, .md or .tex")


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, FORMATS, [args.model], args.arg, gpus=gpu_words(args.gpu))
    for option, why in _SEARCHED.items():
        if getattr(args, option):
            raise AnalysisError(f"plan chooses --{option} itself, and {why}; leave it out")
    for option in _FOR_INFERENCE:
        if getattr(args, option) is not None:
            raise AnalysisError(f"--{option} is inference, and plan is for training; use estimate")
    if saved_format(args.model):
        raise AnalysisError(f"{args.model} is a saved result, from which no plan can be made; name the model")
    if len(gpus := read_gpus(args.gpu) if args.gpu else []) != 1:
        raise AnalysisError(f"give --gpu one GPU, such as --gpu h100, from {terminal.PROGRAM} gpus")
    [price] = questions.prices_of(args, gpus)
    request, settings = loop.read(argparse.Namespace(**vars(args), train=True), gpus[0])
    from analyzer.cli.models import Loader

    cluster = {"gpus": args.gpus, "global_batch": args.global_batch, **ranks.cluster_of(args)}
    plans, heading = Loader(args.model, request).plan(request, settings, cluster)
    if args.tokens and any(found.tokens_per_second is None for found in plans):
        raise AnalysisError(questions.NO_TOKENS.format(args.model))
    command = shlex.join([terminal.PROGRAM, "estimate", *_for_an_estimate(args.words), "--train"])
    view = PlanView(args.top, questions.work_of(args), command, price)
    for path in args.output:  # before printing, which a closed pipe would cut short
        write_atomically(path, FORMATS[format_among(path, FORMATS)](plans, view))
    print(heading, plans_text(plans, view, terminal.width()), sep="\n\n")
    return 0


def _parse_top(text: str) -> int | None:
    return None if text.strip().lower() == "all" else parse_whole(text)


def _for_an_estimate(words: Sequence[str]) -> Iterator[str]:
    remaining = iter(words)
    for word in remaining:
        if word in _NOT_FOR_AN_ESTIMATE:
            next(remaining, None)
        elif word.partition("=")[0] not in _NOT_FOR_AN_ESTIMATE and not word.startswith("-o"):
            yield word
