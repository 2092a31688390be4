"""What the table says besides its figures: the caption, and the notes on its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from analyzer.notes import NoteKind
from analyzer.predict.records import Prediction
from analyzer.render.several.choices import Choices
from analyzer.render.several.rows import Row, is_worded_as, pass_of
from analyzer.render.speed import untimed_sentence
from analyzer.render.summary import unknown_sentence
from analyzer.render.verdict import CLOSE_PERCENT, is_close, setting, verdict

_CONVENTIONS = {
    "macs": "MACs are the multiply-accumulates of matrix products, convolutions and attention",
    "flops": "FLOPs are two for each multiply-accumulate, plus all other floating-point arithmetic",
    "fvcore": "The count follows fvcore: one for each multiply-accumulate, fused attention included, plus terms for "
    "norms and resampling",
    "thop": "The count is in the style of thop: one for each multiply-accumulate, attention included, plus terms for "
    "biases, norms and pooling",
}
_MODES = {"train": "in train mode", "eval": "in eval mode", "mixed": "partly in train mode", "exported": "as exported"}
_PLAIN_SETTING = "Setting: inference."
_ON_MEMORY_ALONE = (
    NoteKind.UNFUSED_ATTENTION,
    NoteKind.WRITTEN_OUT_ATTENTION,
    NoteKind.FAST_PATH,
    NoteKind.NOT_AS_ON_CUDA,
    NoteKind.OFFLOADED_WEIGHTS,
)
_ON_NO_COLUMN = (NoteKind.UNKNOWN_PAIRS, NoteKind.SKIPPED_STEPS, NoteKind.SCRIPTED_CHILDREN)

# Each of these tells one circumstance of a row's figures, or nothing if the row has no such figure.
Circumstance = Callable[[Row], str | None]


def pass_text(row: Row) -> str | None:
    return pass_of(row.report) if row.report else None


def gpu_text(row: Row) -> str | None:
    if row.prediction is None:
        return None
    parallel, name = row.prediction.parallel, row.prediction.gpu.name
    return f"{parallel.gpus:,} x {name}" if parallel else name


def machine_text(row: Row) -> str | None:
    return f"{row.timings.device} ({row.timings.hardware})" if row.timings else None


def _mode_text(row: Row) -> str | None:
    return _MODES.get(row.report.mode) if row.report else None


def _kernels_text(row: Row) -> str | None:
    return row.report.memory.device if row.report and not row.prediction else None


def _setting_text(row: Row) -> str | None:
    return setting(row.prediction) if row.prediction else None


def _passes_text(row: Row) -> str | None:
    if row.timings is None:
        return None
    return "one pass" if row.timings.repeats == 1 else f"the median of {row.timings.repeats} passes"


def distinct(rows: Sequence[Row], circumstance: Circumstance) -> list[str]:
    return list(dict.fromkeys(filter(None, map(circumstance, rows))))


def _shared(rows: Sequence[Row], circumstance: Circumstance) -> str:
    """Empty if the rows differ in it. Then a column or a note tells it for each."""
    found = distinct(rows, circumstance)
    return found[0] if len(found) == 1 else ""


def caption(rows: Sequence[Row], choices: Choices) -> str:
    """The user's words, the convention, and how each other column was found."""
    opening = (choices.caption or "").strip()
    one = _shared(rows, pass_text).replace("training step", "training step (forward and backward)")
    extent = " ".join(filter(None, [f"one {one}" if one else "the pass shown", _shared(rows, _mode_text)]))
    sentences = [_as_sentence(opening), f"{_CONVENTIONS[choices.metric]}, counted for {extent}."]
    if choices.memory and distinct(rows, _kernels_text):
        kernels = _shared(rows, _kernels_text)
        sentences.append(
            f"Peak memory is counted from the weights and tensors of that pass{kernels and f', on {kernels}'}."
        )
    return " ".join(filter(None, [*sentences, *_on_predictions(rows), *_on_measurements(rows)]))


def _as_sentence(text: str) -> str:
    return text if not text or text.endswith((".", "!", "?", ":", "。")) else f"{text}."


def _on_predictions(rows: Sequence[Row]) -> Iterator[str]:
    if distinct(rows, gpu_text):
        yield f"Predicted figures are for {_shared(rows, gpu_text) or 'the GPU shown'}, and are not measurements."
        if (shared := _shared(rows, _setting_text)) != _PLAIN_SETTING:
            yield shared


def _on_measurements(rows: Sequence[Row]) -> Iterator[str]:
    if distinct(rows, machine_text):
        machine, passes = _shared(rows, machine_text) or "the device shown", _shared(rows, _passes_text)
        yield f"Latency is measured on {machine}{passes and f', as {passes}'}."


def range_sentences(rows: Sequence[Row]) -> list[str]:
    """One range that covers every row's."""
    times = [time for row in rows if row.prediction and (time := row.prediction.time) and time.ms]
    factors = [end / time.ms for time in times for end in time.ms_range]
    if not factors:
        return []
    return [f"A real time is expected at {min(factors):.2f} to {max(factors):.2f} times the predicted one."]


def notes_on(rows: Sequence[Row], choices: Choices) -> list[list[str]]:
    """For each row, what a reader must know before quoting it."""
    notes = [list(_own_notes(row, choices)) for row in rows]
    wordings: dict[Circumstance, str] = {_mode_text: "Counted {}.", _setting_text: "{}"}
    wordings |= {_passes_text: "The latency is {}."}
    wordings |= {_kernels_text: "The peak memory is counted on {}."} if choices.memory else {}
    for circumstance, wording in wordings.items():
        if not _shared(rows, circumstance):
            for row, said in zip(rows, notes):
                said += [wording.format(text)] if (text := circumstance(row)) else []
    return [list(dict.fromkeys(said)) for said in notes]


def _own_notes(row: Row, choices: Choices) -> Iterator[str]:
    if row.failure:
        yield _as_sentence(row.failure)
    if (report := row.report) is None:
        return
    if report.unknown:
        yield f"The count is incomplete. {unknown_sentence(report)}"
    if report.rank is not None:
        yield f"All but the parameters is the share of rank {report.rank} of {report.world_size}."
    if row.prediction:
        yield from _on_prediction(row.prediction)
    elif choices.memory and report.memory.optimizer:
        yield "The peak memory includes the optimizer's state."
    if (choices.memory or row.prediction or row.timings) and report.params and report.rank is None:
        bits = round(8 * report.memory.params / report.params)
        yield from [f"The weights take {bits} bits each, on average."] if bits not in (0, 32) else []
    hidden = _ON_NO_COLUMN if choices.memory or row.prediction else (*_ON_NO_COLUMN, *_ON_MEMORY_ALONE)
    parts: Iterable = filter(None, (report, row.prediction, row.timings))
    yield from (note for part in parts for note in part.notes if not is_worded_as(note, hidden))


def _on_prediction(prediction: Prediction) -> Iterator[str]:
    time = prediction.time
    if not prediction.fits:
        yield verdict(prediction)
    if is_close(prediction.memory.reserved, prediction.gpu):
        yield f"The need is within {CLOSE_PERCENT}% of the GPU's memory, so a real run may or may not fit."
    if time and time.untimed:
        yield untimed_sentence(time.untimed)
    if time and time.extrapolated:
        yield "The predicted time is extrapolated: no such run was checked against measurements."
