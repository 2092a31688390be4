"""What a PyTorch model costs, and where.

flop-analyzer resnet50
flop-analyzer timm:convnext_tiny --resolution 384 --by category
flop-analyzer hf:openai-community/gpt2 --seq 1024 --train --optimizer adamw
flop-analyzer model.py:build --input 1x3x512x512 -o report.html
"""

from __future__ import annotations

import argparse
from typing import Any

from analyzer.cli import estimate, options, profile, terminal
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import refuse_for_saved, reports_of, saved_format, strict_status
from analyzer.errors import AnalysisError
from analyzer.files import estimate_json, profile_json
from analyzer.render.table import GROUPINGS
from analyzer.report import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_analysis_arguments(parser)
    view = parser.add_argument_group("the result")
    options.add_depth_argument(view, "3")
    view.add_argument("--by", type=str.lower, choices=GROUPINGS, help="what the rows are (default: module)")
    options.add_convention_argument(view)
    view.add_argument("--memory", action="store_true", default=None, help="show output sizes and the peak memory")
    options.add_output_argument(view, ".json, .txt, .csv, .md, .tex or .html")
    options.add_strict_argument(view)


def run(args: argparse.Namespace) -> int:
    saved = saved_format(args.model)
    if saved == profile_json.FORMAT:
        return _show_profile(args)
    if saved == estimate_json.FORMAT and not (args.by or args.convention or args.memory or "depth" in args):
        return _show_estimate(args)  # those options ask for rows, which are its report's
    check_outputs(args.output, FORMATS, [args.model], args.arg)
    [(report, heading)] = reports_of([args.model], options.Request.of(args))
    view: dict[str, Any] = {"by": args.by or "module", "convention": args.convention or "macs", "memory": args.memory}
    if "depth" in args:
        view["max_depth"] = args.depth
    for path in args.output:  # before printing, which a closed pipe would cut short
        report.save(path, **view)
    print(*filter(None, [heading, report.table(**view, width=terminal.width())]), sep="\n\n")
    return strict_status(args.strict, [report])


def _show_estimate(args: argparse.Namespace) -> int:
    refuse_for_saved(options.Request.of(args).given(), args.model)
    parser = argparse.ArgumentParser()
    estimate.add_arguments(parser)
    shown = argparse.Namespace(output=args.output, strict=args.strict)
    return estimate.run(parser.parse_args(["--", args.model], shown))


def _show_profile(args: argparse.Namespace) -> int:
    refuse_for_saved(options.Request.of(args).given(), args.model)
    for option in ("by", "convention", "memory", "strict"):
        if getattr(args, option):
            raise AnalysisError(f"--{option} does not apply to a saved profile; see flop-analyzer profile --help")
    parser = argparse.ArgumentParser()
    profile.add_arguments(parser)
    shown = argparse.Namespace(output=args.output, depth=getattr(args, "depth", None))
    return profile.run(parser.parse_args(["--", args.model], shown))
