"""What a PyTorch model costs, and where."""

from __future__ import annotations

import argparse

from analyzer.cli.options import Request, add_analysis_arguments, add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_analysis_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from analyzer.cli.models import Loader

    report, heading = Loader(args.model).analyze(Request.of(args))
    print(heading, report, sep="\n")
    return 0
