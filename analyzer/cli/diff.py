"""The totals of A and B, and the modules that changed, appeared or went, largest first.

flop-analyzer diff resnet18 resnet34
flop-analyzer diff before.json model.py:build --markdown
"""

from __future__ import annotations

import argparse
from typing import Any

from analyzer.cli import options, terminal
from analyzer.cli.names import public_name
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import reports_of, strict_status
from analyzer.cli.shapes import parse_limit
from analyzer.comparison import FORMATS, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=options.MODEL_HELP)
    parser.add_argument("b", metavar="B", help="likewise; the input options apply to both")
    options.add_input_arguments(parser)
    options.add_analysis_arguments(parser)
    view = parser.add_argument_group("the result")
    options.add_depth_argument(view, "all")
    described = "rows to show, or 'all' (default: 20)"
    view.add_argument("--top", type=options.reader(parse_limit), default=20, metavar="N", help=described)
    options.add_convention_argument(view)
    view.add_argument("--markdown", action="store_true", help="print Markdown, as for a pull request")
    options.add_output_argument(view, ".txt, .md, .csv or .tex")
    options.add_strict_argument(view)


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, FORMATS, [args.a, args.b], args.arg)
    names = args.a, args.b
    (a, _), (b, _) = reports_of(names, options.Request.of(args))
    public = public_name(args.a), public_name(args.b)
    comparison = compare(a, b, names=public if public[0] != public[1] else names)
    view: dict[str, Any] = {"convention": args.convention or "macs", "top": args.top}
    view["max_depth"] = getattr(args, "depth", None)
    for path in args.output:
        comparison.save(path, **view)
    if args.markdown:
        print(comparison.markdown(**view), end="")
    else:
        print(comparison.table(**view, width=terminal.width()))
    return strict_status(args.strict, [a, b])
