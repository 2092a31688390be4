"""One run on several GPUs, a row for each, as text, Markdown, LaTeX or CSV."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from analyzer.predict.gpu import Gpu
from analyzer.predict.records import Prediction
from analyzer.predict.times import Time
from analyzer.render import speed
from analyzer.render.estimate_csv import csv_of, run_cells, subject_cells
from analyzer.render.estimate_table import Block, blocks_as_latex, blocks_as_markdown, blocks_as_text
from analyzer.render.estimate_view import EstimateView
from analyzer.render.sheet import Sheet
from analyzer.render.summary import title
from analyzer.render.units import format_bytes
from analyzer.render.verdict import CLOSE_PERCENT, advice_on_room, estimate_caveats, is_close, setting

_GPU = "Predicted on"  # the first column's heading, so that a table that is quoted alone still says so
_LEFT_ALIGNED = (_GPU, "Fits", "Checked")
# By the field of a view that has the size which was searched for: its column, and its words in the opening.
_SEARCHES = {"largest_batch": ("Batch", ", at its largest batch"), "most_tokens": ("Tokens", ", at its most tokens")}


class OnGpu(NamedTuple):
    prediction: Prediction
    view: EstimateView


class Failure(NamedTuple):
    gpu: Gpu
    cause: str


Outcomes = Sequence[OnGpu | Failure]  # at least one is no failure


def comparison_text(outcomes: Outcomes, width: int | None) -> str:
    return blocks_as_text([*_blocks(outcomes), _remarks(outcomes)], width)


def _markdown(outcomes: Outcomes) -> str:
    return blocks_as_markdown([*_blocks(outcomes), _remarks(outcomes)])


def _latex(outcomes: Outcomes) -> str:
    return blocks_as_latex(_blocks(outcomes), _remarks(outcomes))


def _csv(outcomes: Outcomes) -> str:
    first = _runs(outcomes)[0].prediction
    return csv_of(
        run_cells(*item) if isinstance(item, OnGpu) else subject_cells(first, item.gpu) | {"notes": _failed(item)}
        for item in outcomes
    )


FORMATS: dict[str, Callable[[Outcomes], str]] = {
    ".txt": lambda outcomes: comparison_text(outcomes, None) + "\n",
    ".csv": _csv,
    ".md": _markdown,
    ".tex": _latex,
}


def _runs(outcomes: Outcomes) -> list[OnGpu]:
    return [item for item in outcomes if isinstance(item, OnGpu)]


def _failed(failure: Failure) -> str:
    return f"No estimate for {failure.gpu.name}: {failure.cause.rstrip('. ')}."


def _blocks(outcomes: Outcomes) -> list[Block]:
    runs = _runs(outcomes)
    first, view = runs[0]
    searched = next((words for field, (_, words) in _SEARCHES.items() if getattr(view, field) is not None), "")
    opening = [f"Predicted for {speed.period(first)} on each GPU{searched}."]
    # Where each GPU has a batch of its own, the inputs' shapes hold for one row only.
    model = first.report.model_name or first.report.modules[0].kind
    opening += _gathered(runs, lambda run: [f"Model: {model}." if searched else f"{title(run.report)}.", setting(run)])
    rows = [_row(item) if isinstance(item, OnGpu) else {_GPU: item.gpu.name, "Fits": "failed"} for item in outcomes]
    rate = "Tokens/s" if any("Tokens/s" in row for row in rows) else "Samples/s"
    sheet = _sheet(
        [_GPU, "Batch", "Tokens", "Fits", "Need", "First token", "Time", "Range", rate, "MFU", "Checked"], rows
    )
    if searched and len(runs) == len(outcomes):  # the batch tells whether it fits, should a terminal lack the room
        sheet = sheet._replace(spare=[sheet.header.index("Fits")])
    blocks: list[Block] = [opening, sheet]
    jobs = [_job_row(run, time) for run in runs if view.work and (time := run.prediction.time)]
    if view.work and jobs:
        blocks.append([f"Predicted for {speed.work_text(*view.work)}. {speed.job_proviso(first)}"])
        blocks.append(_sheet([_GPU, "GPU-hours", "Range", "Price", "Cost", "Cost's range"], jobs))
    return blocks


def _sheet(columns: Iterable[str], rows: Sequence[dict[str, str]]) -> Sheet:
    """Without the columns that no row has."""
    header = [name for name in columns if any(name in row for row in rows)]
    align = "".join("l" if name in _LEFT_ALIGNED else "r" for name in header)
    return Sheet(header, [[row.get(name, "") for name in header] for row in rows], align)


def _row(run: OnGpu) -> dict[str, str]:
    prediction, time = run.prediction, run.prediction.time
    close = "*" if is_close(prediction.memory.reserved, prediction.gpu) else ""
    row = {
        _GPU: prediction.gpu.name,
        "Fits": ("yes" if prediction.fits else "no") + close,
        "Need": format_bytes(prediction.memory.reserved),
    }
    for field, (column, _) in _SEARCHES.items():
        if (size := getattr(run.view, field)) is not None:
            row[column] = f"{size:,}" if size else "none"
    if time is None:
        return row
    figures = {"Time": _at_least(time) + speed.duration(time.ms), "Range": speed.duration(*time.ms_range)}
    figures |= {f"{unit.capitalize()}/s": speed.rough(amount) for unit, amount in speed.throughput(time, time.ms)}
    figures |= {} if time.first_token_ms is None else {"First token": speed.duration(time.first_token_ms)}
    figures |= {"MFU": speed.percent(prediction.mfu)} if prediction.mfu else {}
    return row | _bracketed(figures, prediction) | {"Checked": "no" if time.extrapolated else "yes"}


def _job_row(run: OnGpu, time: Time) -> dict[str, str]:
    row = {_GPU: run.prediction.gpu.name}
    figures: dict[str, str] = {}
    if hours := run.view.gpu_hours(time):
        figures |= {"GPU-hours": _at_least(time) + speed.rough(hours.value), "Range": speed.span_range(hours)}
    if (cost := run.view.cost(time)) and run.view.price is not None:
        row["Price"] = speed.price_text(run.view.price)
        figures |= {"Cost": _at_least(time) + speed.rough(cost.value), "Cost's range": speed.span_range(cost)}
    return row | _bracketed(figures, run.prediction)


def _at_least(time: Time) -> str:
    return "at least " if time.untimed else ""


def _bracketed(figures: dict[str, str], prediction: Prediction) -> dict[str, str]:
    """A run that does not fit must not be picked for its speed or its cost."""
    return figures if prediction.fits else {name: f"({cell})" for name, cell in figures.items()}


def _remarks(outcomes: Outcomes) -> list[str]:
    runs = _runs(outcomes)
    predictions = [run.prediction for run in runs]
    remarks = [_failed(item) for item in outcomes if isinstance(item, Failure)]
    if any(run.view.largest_batch == 0 for run in runs):
        remarks.append("none: no batch fits, and the row is of the smallest.")
    if any(run.view.most_tokens == 0 for run in runs):
        remarks.append("none: no length fits, and the row is of one token.")
    if any(each.time and not each.fits for each in predictions):
        remarks.append("In brackets: the run does not fit, and the figure is as if the GPU had the memory.")
    if any(is_close(each.memory.reserved, each.gpu) for each in predictions):
        remarks.append(f"A need within {CLOSE_PERCENT}% of the GPU's memory (*) may go either way in a real run.")
    largest = (each for each, view in runs if view.largest_batch or view.most_tokens)
    if close := next((each for each in largest if is_close(each.memory.reserved, each.gpu)), None):
        remarks.append(advice_on_room(close))
    if peaks := _gathered(runs, _peak):
        remarks += [*speed.dense_attention(predictions[0]), *peaks]
    if any(each.time for each in predictions):
        remarks.append("Checked: against measurements of this GPU and kind of workload. Otherwise it is extrapolated.")
    return [*remarks, *_gathered(runs, _doubts), *_gathered(runs, estimate_caveats)]


def _peak(prediction: Prediction) -> list[str]:
    time = prediction.time
    return [f"MFU is a share of the GPU's peak in {time.peak_dtype}."] if time and prediction.mfu else []


def _doubts(prediction: Prediction) -> list[str]:
    if (time := prediction.time) is None:
        return []
    untimed = [speed.untimed_sentence(time.untimed)] if time.untimed else []
    # Without the GPU's name, one sentence serves all that share a reason.
    named = re.compile(rf"(?<=\bon ){re.escape(prediction.gpu.name)}(?![\w-])")
    return [*untimed, *(f"Extrapolated: {named.sub('this GPU', reason)}." for reason in time.extrapolated)]


def _gathered(runs: Sequence[OnGpu], said_of: Callable[[Prediction], Iterable[str]]) -> list[str]:
    """Each sentence once, with the GPUs that it holds for unless that is all of them."""
    gpus: dict[str, list[str]] = {}
    for prediction, _ in runs:
        for sentence in dict.fromkeys(said_of(prediction)):
            gpus.setdefault(sentence, []).append(prediction.gpu.name)
    everyone = [prediction.gpu.name for prediction, _ in runs]
    return [_scope(names, everyone) + text for text, names in gpus.items()]


def _scope(names: Sequence[str], everyone: Sequence[str]) -> str:
    others = [name for name in everyone if name not in names]
    if not others:
        return ""
    return f"[all but {', '.join(others)}] " if len(names) > 2 * len(others) else f"[{', '.join(names)}] "
