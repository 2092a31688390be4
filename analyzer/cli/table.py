"""Several models in one table, as for a paper: input, parameters and count, and on request memory and time.

flop-analyzer table resnet50 inception_v3 vit_b_16 --convention flops --unit G -o models.tex
flop-analyzer table ResNet-50=resnet50 "ViT-B/16 at 384=vit_b_16 --resolution 384" --memory
flop-analyzer table resnet18 resnet50 --batch 64 --gpu h100 --latency
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Sequence
from functools import partial

from analyzer.cli import loop, options, terminal
from analyzer.cli.entries import read_entries
from analyzer.cli.gpu_list import gpu_words
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import refuse_for_saved, strict_status
from analyzer.cli.shapes import parse_whole
from analyzer.cli.table_rows import RowMaker
from analyzer.errors import AnalysisError
from analyzer.progress import progress_stage
from analyzer.render.several.choices import Choices
from analyzer.render.several.rows import Row
from analyzer.tables import FORMATS, SideBySide


def add_arguments(parser: argparse.ArgumentParser) -> None:
    described = f'{options.MODEL_HELP}. Options in its quotes are for that row alone: "resnet50 --resolution 320"'
    parser.add_argument("models", metavar="[NAME=]MODEL", nargs="+", help=described)
    whole, or_zero = options.reader(parse_whole), options.reader(partial(parse_whole, least=0))
    view = parser.add_argument_group("the table")
    add = view.add_argument
    add("--names", action="append", metavar="NAME,...", help="what to call the rows, in their order")
    options.add_convention_argument(view)
    add("--unit", help="of the count: K, M, G, T, P or E, or 1 for exact counts (default: one that suits the figures)")
    add("--decimals", type=or_zero, metavar="N", help="of the counts and the memory (default: what suits the figures)")
    add("--memory", action="store_true", help="add the peak memory; with --gpu, the predicted one")
    add("--best", action="store_true", default=True, help="mark the lowest figure in each column (the default)")
    add("--no-best", action="store_false", dest="best", help="mark none")
    add("--caption", metavar="TEXT", help="opens the caption, which goes on to state the convention")
    add("--label", help="for LaTeX (default: tab: and the name of the file)")
    add("--markdown", action="store_true", help="print Markdown, as for a pull request")
    options.add_output_argument(view, ".txt, .md, .csv or .tex")
    options.add_strict_argument(view)
    add = parser.add_argument_group("the measured latency").add_argument
    add("--latency", action="store_true", help="run each model on --device, and add the time of a forward pass")
    add("--warmup", type=or_zero, metavar="N", help="rounds that are not timed (default: 2)")
    add("--repeats", type=whole, metavar="N", help="rounds that are timed (default: 10)")
    _add_row_arguments(parser)


def _add_row_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    options.add_analysis_arguments(parser, optimizer=False, numbered_gpus=True)
    loop.add_arguments(parser, several_gpus=True)


def run(args: argparse.Namespace) -> int:
    choices = Choices(args.convention, args.unit, args.memory, args.best, args.caption, args.label, args.decimals)
    entries = read_entries(args.models, args.names, _add_row_arguments)
    for entry in entries:
        given = entry.options(args)
        check_outputs(args.output, FORMATS, [entry.model], given.arg, gpus=gpu_words(given.gpu))
    makers = [RowMaker(entry, args) for entry in entries]
    if all(maker.is_saved for maker in makers):
        asked = [option for option in ("gpu", "latency") if getattr(args, option)]
        refuse_for_saved([*asked, *options.Request.of(args).given()], entries[0].model)
    rows: list[Row] = []
    for number, maker in enumerate(makers, 1):
        with progress_stage("model", number, len(makers)):
            rows += maker.rows()
        gc.collect()  # a model's modules refer to each other, so only this frees it before the next is built
    if not any(row.report for row in rows):
        raise AnalysisError("no model could be counted, so there is no table")
    _refuse_unused(makers)
    table = SideBySide(tuple(rows), choices)
    try:  # first, so that a reader who leaves early, such as head, costs no file
        for path in args.output:
            table.save(path)
    finally:
        print(table.markdown().rstrip("\n") if args.markdown else table.table(width=terminal.width()))
    if failed := dict.fromkeys(row.name for row in rows if row.failure):
        raise AnalysisError(f"{', '.join(failed)} failed; the table says why")
    return strict_status(args.strict, [row.report for row in rows if row.report])


def _refuse_unused(makers: Sequence[RowMaker]) -> None:
    """A size that some models do not take is for the others. One that no model takes is a mistake."""
    left_out = [maker.left_out for maker in makers if not maker.is_saved]
    if left_out and (unused := set.intersection(*left_out)):
        raise AnalysisError(f"{options.flag(min(unused))} applies to none of these models; leave it out")
