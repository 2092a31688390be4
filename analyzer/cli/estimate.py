"""Whether a model fits on a GPU and how fast it runs there, predicted on any machine. MODEL may be a saved estimate.

flop-analyzer estimate resnet50 --gpu rtx4090 --train --autocast float16 --batch max
flop-analyzer estimate hf:openai-community/gpt2 --gpu a100-80gb,h100 --seq 1024 --batch 8 --train --tokens 10B --price 2
flop-analyzer estimate hf:mistralai/Mistral-7B-v0.1 --gpu a100-40gb --seq 4096 --lora 16 -o estimate.html
flop-analyzer estimate hf:mistralai/Mistral-7B-v0.1 --gpu l4 --seq 2048 --generate 256 --batch max
flop-analyzer estimate hf:mistralai/Mistral-7B-v0.1 --gpu h100 --seq 4096 --train --dp 16 --shard full --tp 2
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from analyzer.cli import loop, options, questions, ranks, terminal
from analyzer.cli.gpu_list import gpu_words, read_gpus
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import public_cause, refuse_for_saved, saved_format, strict_status
from analyzer.errors import AnalysisError
from analyzer.estimates import FORMATS, Estimate, save_estimate
from analyzer.files import estimate_json
from analyzer.files.atomic import write_atomically
from analyzer.predict.gpu import Gpu
from analyzer.progress import progress_stage
from analyzer.render import gpu_comparison
from analyzer.render.estimate_table import estimate_text
from analyzer.render.estimate_view import EstimateView
from analyzer.render.formats import format_among
from analyzer.render.gpu_comparison import Failure, OnGpu
from analyzer.render.sheet import text_paragraph

if TYPE_CHECKING:
    from analyzer.cli.search import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_input_arguments(parser, searches=True)
    analysis = parser.add_argument_group("the analysis")
    options.add_train_argument(analysis)
    options.add_real_weights_argument(analysis)
    loop.add_arguments(parser, several_gpus=True)
    ranks.add_arguments(parser)
    questions.add_arguments(parser)
    view = parser.add_argument_group("the result")
    options.add_depth_argument(view, "as many as give a short table")
    options.add_output_argument(view, ".json, .txt, .csv, .md, .tex or .html (for several GPUs, not .json or .html)")
    options.add_strict_argument(view)


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, FORMATS, [args.model], args.arg, gpus=gpu_words(args.gpu))
    if saved_format(args.model):
        estimate = _load(args)
        return _show(args, estimate, *questions.read(args, [estimate.gpu]))
    if not args.gpu:
        raise AnalysisError(f"--gpu is missing; name one, such as --gpu h100, from {terminal.PROGRAM} gpus")
    gpus = read_gpus(args.gpu)
    views = questions.read(args, gpus)
    if len(gpus) > 1:
        return _compare(args, gpus, views)
    found = _runner(args, gpus[0]).on(gpus[0])
    view = replace(views[0], largest_batch=found.largest_batch, most_tokens=found.most_tokens)
    return _show(args, found.estimate, view, heading=found.heading, finding=found.finding)


def _load(args: argparse.Namespace) -> Estimate:
    if (found := saved_format(args.model)) != estimate_json.FORMAT:
        raise AnalysisError(f"{args.model} is a saved {found}, from which no estimate can be made; name the model")
    given = [option for option in ("optimizer", *options.SEARCHABLE) if getattr(args, option)] + loop.given(args)
    refuse_for_saved(given or options.Request.of(args).given(), args.model)
    return Estimate.load(args.model)


def _runner(args: argparse.Namespace, gpu: Gpu) -> Runner:
    searches = options.searched(args)
    # The search sets its size. A length has to be there from the start, as it decides what else may be asked.
    start = {searches: None if searches == "batch" else 1} if searches else {}
    request, settings = loop.read(argparse.Namespace(**{**vars(args), **start}), gpu)
    from analyzer.cli.search import Runner

    return Runner(args.model, request, settings, searches=searches)


def _show(
    args: argparse.Namespace, estimate: Estimate, view: EstimateView, *, heading: str = "", finding: str = ""
) -> int:
    """The terminal has a search's ``finding`` above the table, and the files have it among their notes."""
    questions.check_answers(args, estimate)
    noted = replace(estimate, notes=(*estimate.notes, finding)) if finding else estimate
    for path in args.output:  # before printing, which a closed pipe would cut short
        save_estimate(noted, path, view)
    width = terminal.width()
    texts = heading, text_paragraph(finding, width=width), estimate_text(estimate, width, view)
    print(*filter(None, texts), sep="\n\n")
    return strict_status(args.strict, [estimate.report])


def _compare(args: argparse.Namespace, gpus: Sequence[Gpu], views: Sequence[EstimateView]) -> int:
    for path in args.output:
        if format_among(path, FORMATS) not in gpu_comparison.FORMATS:
            raise AnalysisError(
                f"cannot write {path!r}: that format holds the estimate for one GPU; "
                "for several, use .txt, .csv, .md or .tex"
            )
    runner = _runner(args, gpus[0])
    outcomes: list[OnGpu | Failure] = []
    headings, reports = set(), []
    errors: list[Exception] = []
    for number, (gpu, view) in enumerate(zip(gpus, views), 1):
        try:
            with progress_stage("GPU", number, len(gpus)):
                found = runner.on(gpu, remedies=False)
        except Exception as error:
            errors.append(error)
            outcomes.append(Failure(gpu, public_cause(error, args.model)))
            continue
        questions.check_answers(args, found.estimate, needs_time=False)
        headings.add(found.heading)
        reports.append(found.estimate.report)
        view = replace(view, largest_batch=found.largest_batch, most_tokens=found.most_tokens)
        outcomes.append(OnGpu(found.estimate, view))
    if not reports:
        raise errors[0]
    for path in args.output:
        write_atomically(path, gpu_comparison.FORMATS[format_among(path, gpu_comparison.FORMATS)](outcomes))
    shared = headings if len(headings) == 1 else ()  # they differ where each GPU has its own batch
    print(*shared, gpu_comparison.comparison_text(outcomes, terminal.width()), sep="\n\n")
    if failed := [item.gpu.name for item in outcomes if isinstance(item, Failure)]:
        raise AnalysisError(f"there is no estimate for {', '.join(failed)}; the table says why") from errors[0]
    return strict_status(args.strict, reports)
