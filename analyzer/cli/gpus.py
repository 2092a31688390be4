"""The built-in GPUs, or every figure of one.

flop-analyzer gpus
flop-analyzer gpus "NVIDIA GeForce RTX 4090" -o my-card.json
"""

from __future__ import annotations

import argparse

from analyzer.cli import options, terminal
from analyzer.cli.outputs import check_outputs
from analyzer.errors import AnalysisError
from analyzer.estimates import as_gpu
from analyzer.files import document, gpu_json
from analyzer.files.atomic import write_atomically
from analyzer.predict.catalog import GPUS
from analyzer.render.gpu_table import gpu_details, gpu_list
from analyzer.render.sheet import text_paragraph

_REMARKS = (
    "Memory is what torch sees, which is less than the size on the box; for most cards it is derived by a rule. "
    "Rates are datasheet figures, and - is one that no source confirmed.",
    f"For another GPU, give --gpu a .json file such as {gpu_json.EXAMPLE}. "
    'With "like": "rtx4090" in it, the figures that it leaves out are that GPU\'s. '
    f"`{terminal.PROGRAM} calibrate` writes such a file for the GPU at hand.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("gpu", nargs="?", metavar="GPU", help="a GPU's name or its .json file (default: list them all)")
    options.add_output_argument(parser.add_argument_group("the result"), ".json, a GPU's file to edit")


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, [".json"], [], None)
    width = terminal.width()
    if args.gpu is None:
        if args.output:
            raise AnalysisError(f"name the GPU to write, as in `{terminal.PROGRAM} gpus h100 -o my-card.json`")
        print(gpu_list(GPUS.values(), width), "", *(text_paragraph(text, width=width) for text in _REMARKS), sep="\n")
        return 0
    gpu = as_gpu(args.gpu)
    for path in args.output:
        write_atomically(path, document.dumps(gpu_json.encode(gpu)))
    print(gpu_details(gpu))
    return 0
