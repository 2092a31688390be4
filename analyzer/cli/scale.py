"""A model's cost over a grid of sizes, and the exact formula where there is one.

flop-analyzer scale hf:openai-community/gpt2 --vary seq=128,256,512,1024
flop-analyzer scale vit_b_16 --vary resolution=224,256,384,512 --vary batch=1,2,4 -o cost.png
flop-analyzer scale hf:facebook/wav2vec2-base-960h --vary seconds=2.5,5,10,20
"""

from __future__ import annotations

import argparse
import contextlib
import io
import re
import warnings
from dataclasses import replace
from fractions import Fraction

from analyzer.analysis.polynomial import step_of
from analyzer.cli import options, terminal
from analyzer.cli.limits import check_size
from analyzer.cli.outputs import check_outputs
from analyzer.cli.results import saved_format, strict_status
from analyzer.cli.shapes import parse_seconds, parse_whole
from analyzer.errors import AnalysisError, AnalysisWarning, unknown_name
from analyzer.progress import report_progress
from analyzer.render.sheet import text_paragraph
from analyzer.render.summary import LABELS
from analyzer.report import Report
from analyzer.scaling import FORMATS, Scaling, scale

_SIZES = (*options.SIZES, *options.WORKLOAD_SIZES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        required=True,
        type=options.reader(parse_vary),
        metavar="NAME=N,N,...",
        help=f"the values of {', '.join(_SIZES[:-1])} or {_SIZES[-1]}; repeat it for a grid",
    )
    options.add_model_arguments(parser)
    options.add_analysis_arguments(parser)
    view = parser.add_argument_group("the result")
    options.add_convention_argument(view)
    options.add_output_argument(view, "the points as .csv, .md or .txt, or a plot as .png, .svg or .pdf")
    options.add_strict_argument(view)


def parse_vary(text: str) -> tuple[str, list[float]]:
    """A size's name and its values.

    >>> parse_vary("seq=[128, 256]")
    ('seq', [128, 256])
    >>> parse_vary("seconds=2.5,30")
    ('seconds', [2.5, 30])
    """
    name, _, listed = (part.strip() for part in text.lower().partition("="))
    if listed[:1] + listed[-1:] in ("()", "[]"):
        listed = listed[1:-1].strip()
    if not listed or ".." in listed:
        raise AnalysisError("write out each value, like seq=128,256,512")
    if name not in _SIZES:
        raise unknown_name("size", name, _SIZES)
    values = re.split(r"\s*,\s*|\s+", listed.removesuffix(","))
    if name == "seconds":
        return name, [parse_seconds(value) for value in values]
    return name, [parse_whole(value, least=0 if name == "past" else 1) for value in values]


def run(args: argparse.Namespace) -> int:
    check_outputs(args.output, FORMATS, [args.model], args.arg)
    request, names = options.Request.of(args), [name for name, _ in args.vary]
    for name in names:
        if names.count(name) > 1 or name in request.given():
            raise AnalysisError(f"{name} is given twice; put all its values in one --vary {name}=...")
    for name, sizes in args.vary:
        check_size(name, max(sizes))
    if saved_format(args.model):
        raise AnalysisError(f"{args.model} is a saved result, which has one size; name the model")
    from analyzer.cli.models import Loader

    # What a loader reads, such as a processor's files, depends on which sizes are asked for.
    loader, headings = Loader(args.model, _at(request, {name: sizes[0] for name, sizes in args.vary})), []

    def at(**point: float) -> Report:
        report, heading = loader.analyze(_at(request, point))
        headings.append(heading)
        return report

    scaling, convention = scale(at, dict(args.vary)), args.convention or "macs"
    for path in args.output:
        report_progress(f"writing {path}")
        scaling.save(path, convention=convention)
    print(
        f"{headings[0]} (at the first point)", scaling.table(convention=convention, width=terminal.width()), sep="\n\n"
    )
    print("", *_formulas(scaling, convention), sep="\n")
    return strict_status(args.strict, scaling.reports)


def _at(request: options.Request, point: dict[str, float]) -> options.Request:
    sizes = {name: (size, size) if name == "resolution" else size for name, size in point.items()}
    return replace(request, **sizes)  # type: ignore[arg-type]


def _formulas(scaling: Scaling, convention: str) -> list[str]:
    report_progress("finding a formula")
    # The further points are not the user's, and nor are the loader's notes about them.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnalysisWarning)
        formulas = {LABELS[metric]: scaling.formula(metric) for metric in (convention, "macs", "flops")}
    said = (str(warning.message) for warning in caught if warning.category is AnalysisWarning)
    limits = dict.fromkeys(message for message in said if message.startswith("The formula"))
    lengths = {Fraction(str(point["seconds"])) for point in scaling.points if "seconds" in point}
    is_found = any(formula is not None for formula in formulas.values())
    # Unlike the other sizes, time has values between any two, and a model rounds it to samples, frames or windows.
    if is_found and len(lengths) > 1 and not any("where seconds" in limit for limit in limits):
        step = float(step_of(sorted(lengths)))
        limits[f"The formula was checked only where seconds is a multiple of {step:g}."] = None
    return [
        *(
            f"{label}: no exact polynomial was found" if formula is None else f"{label} = {formula}"
            for label, formula in formulas.items()
        ),
        *(text_paragraph(limit, width=terminal.width()) for limit in limits),
    ]
