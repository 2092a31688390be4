"""Measure the GPU at hand into a file for --gpu. It takes some ten seconds, in which the GPU should be idle.

flop-analyzer calibrate -o my-card.json
flop-analyzer estimate resnet50 --gpu my-card.json
"""

from __future__ import annotations

import argparse
from dataclasses import replace

from analyzer.cli import options, terminal
from analyzer.cli.outputs import check_outputs
from analyzer.errors import AnalysisError
from analyzer.estimates import as_gpu
from analyzer.files import document, gpu_json
from analyzer.files.atomic import write_atomically
from analyzer.render.gpu_table import gpu_details
from analyzer.render.sheet import text_paragraph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the GPU").add_argument
    add("--device", default="cuda", help="cuda or cuda:N (default: cuda)")
    add("--like", metavar="GPU", help="take the datasheet figures from this GPU (default: by the device's name)")
    add("--name", help="what an estimate is to call it (default: the device's name)")
    options.add_output_argument(parser.add_argument_group("the result"), ".json, the GPU's file")


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, [".json"], [], None)
    like = None if args.like is None else as_gpu(args.like)
    if args.name is not None and not args.name.strip():
        raise AnalysisError("--name is empty")
    from analyzer.measure.calibration import calibrate  # it imports torch, which --help and bad input do without

    gpu, remarks, warnings = calibrate(args.device, like=like, progress=True)
    gpu = replace(gpu, name=args.name or gpu.name)
    ending = f"Use it with --gpu {args.output[0]}" if args.output else "Nothing was written; -o FILE.json keeps it."
    paragraphs = (text_paragraph(text, width=terminal.width()) for text in (*remarks, ending))
    for path in args.output:
        write_atomically(path, document.dumps(gpu_json.encode(gpu)))
    print(gpu_details(gpu), "", *paragraphs, sep="\n", flush=True)
    for warning in warnings:
        terminal.tell(f"warning: {warning}")
    return 0
