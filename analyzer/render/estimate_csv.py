"""Estimates as CSV, and as rows for a data frame. The columns are always the same, so that files can be joined."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from analyzer.analysis.rollup import roll_up
from analyzer.predict.gpu import Gpu
from analyzer.predict.records import HOLDERS, LOOP_PHASES, Prediction
from analyzer.predict.times import BOUNDS, Time
from analyzer.render.estimate_view import PLAIN, EstimateView, Span
from analyzer.render.speed import asked_paragraphs, speed_sentences
from analyzer.render.spreadsheet import Cell, csv_columns, csv_text
from analyzer.render.summary import title
from analyzer.render.table import View
from analyzer.render.verdict import estimate_caveats, setting, verdict

Cells = dict[str, Cell | None]  # by column; one that is None or absent is left empty


def _with_range(name: str) -> tuple[str, str, str]:
    return name, f"{name}_low", f"{name}_high"


_HOLDER_COLUMNS = {kind: f"predicted_{kind.replace(' ', '_')}" for kind in HOLDERS}
_COLUMNS = (
    *("model", "gpu", "gpu_memory", "gpus", "remedy", "predicted_fits", "predicted_reserved", "predicted_peak"),
    *("predicted_cache", "predicted_context", *_HOLDER_COLUMNS.values(), "peak_phase", "peak_module"),
    *("predicted_largest_batch", "predicted_most_tokens", "compiled", *_with_range("predicted_ms")),
    *("predicted_first_token_ms", "predicted_ms_per_token"),
    *(f"predicted_{phase}_ms" for phase in LOOP_PHASES),
    *(f"predicted_{bound}_bound_ms" for bound in BOUNDS),
    *("predicted_samples_per_second", "predicted_tokens_per_second", "predicted_mfu", "predicted_hfu"),
    *("peak_dtype", "peak_flops", "extrapolated", "untimed_operators"),
    *("job_samples", "job_tokens", *_with_range("predicted_gpu_hours"), "price", *_with_range("predicted_cost")),
    *("measured_ms", "measured_mfu", "measured_hfu", "notes"),
)
_COUNTED = ("module", "type", "depth", "params", "macs", "flops")  # of the report's CSV


def estimate_csv(prediction: Prediction, view: EstimateView = PLAIN) -> str:
    """A row for the run, and one for each remedy."""
    remedies = (_memory_cells(prediction, item.change, item.reserved, item.peak) for item in prediction.remedies)
    return csv_of([run_cells(prediction, view), *remedies])


def csv_of(rows: Iterable[Mapping[str, Cell | None]]) -> str:
    return csv_text(_COLUMNS, (["" if (cell := row.get(name)) is None else cell for name in _COLUMNS] for row in rows))


def module_rows(prediction: Prediction) -> tuple[list[str], list[list[Cell | None]]]:
    """A header, and a row for each module. A figure of the whole run, such as its memory, is in the root's alone.

    Every row names the model and the GPU, so that the rows of several estimates can be joined.
    """
    counted = csv_columns(prediction.report, View(max_depth=None))
    columns: dict[str, Sequence[Cell | None]] = {name: counted[name] for name in _COUNTED}
    others = [None] * (len(prediction.report.modules) - 1)
    columns["predicted_ms"] = columns["own_predicted_ms"] = [None, *others]
    if prediction.time is not None:
        columns |= _module_times(prediction, prediction.time)
    run, subject = run_cells(prediction, PLAIN), subject_cells(prediction, prediction.gpu)
    columns |= {name: [run.get(name), *[subject.get(name)] * len(others)] for name in _COLUMNS if name not in columns}
    return list(columns), list(map(list, zip(*columns.values())))


def _module_times(prediction: Prediction, time: Time) -> dict[str, list[float]]:
    parents = [row.parent for row in prediction.report.modules]
    own = [0.0] * len(parents)
    for entry in time.entries:
        own[entry.module] += entry.ms
    columns = {"predicted_ms": [time.ms, *list(prediction.by_module().values())[1:]], "own_predicted_ms": own}
    for phase in LOOP_PHASES:
        columns[f"predicted_{phase}_ms"] = list(prediction.by_module(phase=phase).values())
    for bound in BOUNDS:
        parts = ((entry.module, getattr(entry, f"{bound}_ms")) for entry in time.entries)
        columns[f"predicted_{bound}_bound_ms"] = list(map(float, roll_up(parents, parts)))
    return columns


def subject_cells(prediction: Prediction, gpu: Gpu) -> Cells:
    report, gpus = prediction.report, prediction.parallel.gpus if prediction.parallel else 1
    return {
        "model": report.model_name or report.modules[0].kind,
        "gpu": gpu.name,
        "gpu_memory": gpu.memory,
        "gpus": gpus,
    }


def run_cells(prediction: Prediction, view: EstimateView) -> Cells:
    memory, time = prediction.memory, prediction.time
    held = dict(memory.at_peak)
    notes = [verdict(prediction), *speed_sentences(prediction)]
    notes += [sentence for paragraph in asked_paragraphs(prediction, view) for sentence in paragraph]
    notes += [title(prediction.report), setting(prediction), *estimate_caveats(prediction)]
    return {
        **_memory_cells(prediction, "", memory.reserved, memory.peak),
        "predicted_cache": memory.reserved - memory.peak - memory.context,
        "predicted_context": memory.context,
        **{column: held.get(kind, 0) for kind, column in _HOLDER_COLUMNS.items()},
        "peak_phase": memory.peak_phase,
        "peak_module": memory.peak_module,
        "predicted_largest_batch": view.largest_batch,
        "predicted_most_tokens": view.most_tokens,
        "compiled": int(prediction.compiled),
        **({} if time is None else _time_cells(prediction, time) | asked_cells(time, view)),
        "notes": " | ".join(notes),
    }


def _memory_cells(prediction: Prediction, remedy: str, reserved: int, peak: int) -> Cells:
    return {
        **subject_cells(prediction, prediction.gpu),
        "remedy": remedy,
        "predicted_fits": int(reserved <= prediction.gpu.memory),
        "predicted_reserved": reserved,
        "predicted_peak": peak,
    }


def _time_cells(prediction: Prediction, time: Time) -> Cells:
    phases, bounds = prediction.by_phase(), prediction.by_bound()
    return {
        **_span_cells("predicted_ms", Span(time.ms, *time.ms_range)),
        **{f"predicted_{phase}_ms": phases.get(phase, 0) for phase in LOOP_PHASES},
        **{f"predicted_{bound}_bound_ms": bounds.get(bound, 0) for bound in BOUNDS},
        "predicted_first_token_ms": prediction.first_token_ms,
        "predicted_ms_per_token": prediction.ms_per_token,
        "predicted_samples_per_second": prediction.samples_per_second,
        "predicted_tokens_per_second": prediction.tokens_per_second,
        "predicted_mfu": prediction.mfu,
        "predicted_hfu": prediction.hfu,
        "peak_dtype": time.peak_dtype,
        "peak_flops": time.peak_flops,
        "extrapolated": int(bool(time.extrapolated)),
        "untimed_operators": len(time.untimed),
    }


def asked_cells(time: Time, view: EstimateView) -> Cells:
    """The figures that were asked for beyond the estimate's own, and no others."""
    cells: Cells = {} if view.work is None else {f"job_{view.work.unit}": view.work.amount}
    cells |= _span_cells("predicted_gpu_hours", view.gpu_hours(time))
    if (cost := view.cost(time)) is not None:
        cells |= {"price": view.price, **_span_cells("predicted_cost", cost)}
    if (shares := view.measured_utilization(time)) is not None:
        cells |= {"measured_ms": view.measured_ms, "measured_mfu": shares[0], "measured_hfu": shares[1]}
    return cells


def _span_cells(name: str, span: Span | None) -> Cells:
    return {} if span is None else dict(zip(_with_range(name), span))
