"""What is known of one model of the table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from analyzer.analysis.counts import Counts
from analyzer.analysis.timings import Timings
from analyzer.notes import NoteKind
from analyzer.predict.records import Prediction
from analyzer.render.summary import phases_of
from handles import TensorSpec

_INPUTS_SHOWN = 3
_USUAL_DTYPES = ("float32", "int64", "int32", "bool")
_LEAVE_OUT_PARAMS = (
    NoteKind.PACKED_WEIGHTS,
    NoteKind.UNREGISTERED_WEIGHTS,
    NoteKind.BUILT_IN_THE_CALL,
    NoteKind.SCRIPT_CONSTANTS,
)


class Row(NamedTuple):
    """A model that failed has no report. One that could be counted, but not timed, has a report and a failure."""

    name: str
    report: Counts | None = None
    prediction: Prediction | None = None
    timings: Timings | None = None
    failure: str = ""  # a sentence

    @property
    def lacks_work(self) -> bool:
        """Whether the counts are lower bounds."""
        return self.report is not None and (bool(self.report.unknown) or self._has_note([NoteKind.MEMORY_ESCAPES]))

    @property
    def lacks_params(self) -> bool:
        return self._has_note(_LEAVE_OUT_PARAMS)

    @property
    def misfits(self) -> bool:
        return self.prediction is not None and not self.prediction.fits

    def _has_note(self, kinds: Sequence[NoteKind]) -> bool:
        return self.report is not None and any(is_worded_as(note, kinds) for note in self.report.notes)


def is_worded_as(note: str, kinds: Sequence[NoteKind]) -> bool:
    """Whether a note is of one of these kinds. A saved report keeps only the words of its notes."""
    patterns = (".*".join(map(re.escape, re.split(r"\{.*?\}", kind.value))) for kind in kinds)
    return any(re.fullmatch(pattern, note, re.DOTALL) for pattern in patterns)


def pass_of(report: Counts) -> str:
    """What the counts are of."""
    if generation := report.generation:
        return f"generation of {generation.new_tokens:,} token{'s' * (generation.new_tokens != 1)}"
    return "training step" if phases_of(report) else "forward pass"


def input_text(inputs: Sequence[TensorSpec], times: str = "x") -> str:
    """The shapes, short enough for a paper. Token ids and their mask, which have one shape, are given once.

    >>> input_text([TensorSpec((1, 128), "int64")] * 2 + [TensorSpec((1, 3, 8, 8), "float16")] * 2)
    '1x128, 1x3x8x8 float16 (2 of them)'
    """
    runs = []
    for text, run in groupby(inputs, lambda spec: _shape_text(spec, times)):
        number = sum(not spec.dtype.startswith(("int", "bool")) for spec in run)
        runs.append(f"{text} ({number} of them)" if number > 1 else text)
    runs = list(dict.fromkeys(runs))
    more = ["..."] if len(runs) > _INPUTS_SHOWN else []
    return ", ".join([*runs[:_INPUTS_SHOWN], *more]) or "none"


def _shape_text(spec: TensorSpec, times: str) -> str:
    shape = times.join(map(str, spec.shape)) or "scalar"
    return shape if spec.dtype in _USUAL_DTYPES else f"{shape} {spec.dtype}"
