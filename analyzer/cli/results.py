"""Reports for the subcommands, from a saved file or from a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from analyzer.analysis.counts import Counts
from analyzer.cli.names import public_name
from analyzer.cli.options import Request, flag
from analyzer.cli.terminal import FAILED, exit_cause, one_line, tell
from analyzer.errors import AnalysisError
from analyzer.files import document
from analyzer.render.summary import caveats
from analyzer.report import Report
from analyzer.tables import load_result


def saved_format(name: str) -> str | None:
    """The format of a JSON file that is a saved result; None if MODEL names a model, by its config or otherwise."""
    is_json = name.lower().endswith(".json") and not name.lower().startswith(("hf:", "https://", "http://"))
    return document.read(name, _format_of) if is_json else None


def _format_of(data: Any) -> str | None:
    if not isinstance(data, dict) or not data.keys() & {"format", "model_type", "_class_name"}:
        raise AnalysisError('it has neither the "format" of a saved report nor the "model_type" of a config.json')
    return None if data.keys() & {"model_type", "_class_name"} else str(data["format"])


def refuse_for_saved(given: Sequence[str], name: str) -> None:
    if given:
        raise AnalysisError(f"{flag(given[0])} does not apply to {name}, which is a saved result; name the model")


def reports_of(names: Sequence[str], request: Request) -> list[tuple[Report, str | None]]:
    """The report of each MODEL, with its heading unless it was saved. Files go first, since they fail soonest."""
    saved = {name: _saved_report(name) for name in names if saved_format(name)}
    if saved.keys() == set(names):
        refuse_for_saved(request.given(), names[0])
        return [(saved[name], None) for name in names]
    from analyzer.cli.models import Loader, separately

    def counted(name: str) -> tuple[Report, str]:
        with separately():
            return Loader(name, request).analyze(request)

    return [(saved[name], None) if name in saved else counted(name) for name in names]


def _saved_report(name: str) -> Report:
    result = load_result(name)
    return result if isinstance(result, Report) else result.report


def strict_status(strict: bool, reports: Iterable[Counts]) -> int:
    for report in reports if strict else ():
        if report.unknown:
            tell(f"--strict: {caveats(report)[0]} Give each a handle with handles.register.")
            return FAILED
    return 0


def public_cause(error: BaseException, model: str) -> str:
    """For a table that may be passed around, and so without the folders of an absolute MODEL."""
    said = str(error) if isinstance(error, AnalysisError) else f"{type(error).__name__}: {error}"
    said = exit_cause(error) if isinstance(error, SystemExit) else said
    for private in (model, model.rpartition(":")[0]):  # the whole, and a factory's file
        said = said.replace(private, public_name(private))
    return one_line(said)
