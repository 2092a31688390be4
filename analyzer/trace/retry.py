"""The one retry policy: start with the cheapest pass, and add reality only where the model needs it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from analyzer.errors import AnalysisError, ModelError, NeedsRealWeights
from analyzer.notes import Note, NoteKind
from analyzer.trace.outcomes import (
    Failed,
    NeedsAutograd,
    NeedsCuda,
    NeedsTracedSizes,
    NeedsValues,
    Outcome,
    Settings,
    WritesWeights,
    summary,
)
from analyzer.trace.torch_internals import clues

_RETRIES_AFTER_IMPORTS = 3


def run_until_whole(run_pass: Callable[[Settings], Outcome], settings: Settings) -> Any:
    """The result of the first pass that meets no obstacle. ``settings`` are left as that pass had them."""
    spare = _RETRIES_AFTER_IMPORTS
    while True:
        outcome = run_pass(settings)
        if outcome.disturbed_by_import and spare:
            spare -= 1
        elif outcome.obstacle is not None:
            _overcome(outcome, settings)
            # In torch 2.6 a checkpoint that an error left keeps its hooks in force for as long as its frame is alive.
            stopped_by = outcome.obstacle.error if isinstance(outcome.obstacle, Failed) else outcome.obstacle
            traceback.clear_frames(stopped_by.__traceback__)
        elif outcome.may_differ and outcome.can_run_for_real and not _is_pretended(outcome, settings):
            settings.real = True
        else:
            if outcome.placeholder_request:
                _try_other_placeholders(run_pass, outcome.placeholder_request, outcome, settings)
            return outcome.result


def _try_other_placeholders(
    run_pass: Callable[[Settings], Outcome], request: NeedsValues, outcome: Outcome, settings: Settings
) -> None:
    """No work followed a placeholder, but a branch on it may have skipped some. An extreme one would take that branch.

    An error that an extreme causes, such as the logarithm of a negative number, says nothing about the work.
    """
    for level in (-1, 1):
        trial = run_pass(replace(settings, placeholder=level, notes=[]))
        gained = trial.operators_after_placeholder - outcome.operators_after_placeholder
        if gained > 0 if isinstance(trial.obstacle, Failed) else gained or trial.obstacle:
            raise _lacks_values(request, outcome)


def _overcome(outcome: Outcome, settings: Settings) -> None:
    """Change the settings so that the next pass may succeed, or raise if none can."""
    obstacle = outcome.obstacle
    lacks_autograd = isinstance(obstacle, Failed) and clues.WANTS_AUTOGRAD.search(str(obstacle.error))
    if isinstance(obstacle, WritesWeights) and not settings.private_weights:
        settings.private_weights = True
    elif isinstance(obstacle, NeedsTracedSizes):
        settings.traced_sizes = True
    elif (isinstance(obstacle, NeedsAutograd) or lacks_autograd) and not settings.autograd:
        settings.autograd = True
        settings.notes.append(Note(NoteKind.USES_AUTOGRAD))
    elif isinstance(obstacle, NeedsCuda):
        _move_to_cuda(obstacle, outcome, settings)
    elif isinstance(obstacle, Failed) and _may_want_cuda(obstacle, settings):
        settings.guessed_from = summary(obstacle.error)
        _move_to_cuda(
            NeedsCuda(os.path.basename(clues.source_line(obstacle.error)), obstacle.module), outcome, settings
        )
    elif isinstance(obstacle, NeedsValues):
        _supply_values(obstacle, outcome, settings)
    else:
        assert isinstance(obstacle, Failed)
        if (
            settings.device == "cuda" and summary(obstacle.error) == settings.guessed_from
        ):  # CUDA was not what it lacked
            settings.device = None
            settings.notes[:] = [note for note in settings.notes if note.kind is not NoteKind.ASKS_FOR_CUDA]
        _rule_out_stand_ins(obstacle, outcome, settings)


def _is_pretended(outcome: Outcome, settings: Settings) -> bool:
    """Whether a real run would be on another device than this one was."""
    return settings.device == "cuda" and not outcome.has_weights_on_gpu


def _may_want_cuda(failure: Failed, settings: Settings) -> bool:
    """By the error, or by the line that raised it, as in ``assert x.is_cuda``."""
    if settings.device or settings.real or settings.guessed_from or isinstance(failure.error, AnalysisError):
        return False
    lines = [frame.line for frame in traceback.extract_tb(failure.error.__traceback__)[-1:]]
    return bool(clues.WANTS_CUDA.search(f"{failure.error} {lines}"))


def _move_to_cuda(request: NeedsCuda, outcome: Outcome, settings: Settings) -> None:
    if settings.device == "cpu":
        place = outcome.modules[request.module].place
        raise AnalysisError(f'{place} asks for CUDA ({request.where}), but device="cpu" was given; leave that out')
    settings.device, settings.keeps_cpu_tensors = "cuda", outcome.has_weights_on_gpu
    settings.gpu = outcome.real_gpu or settings.gpu
    if outcome.real_gpu is None:
        settings.notes.append(Note(NoteKind.ASKS_FOR_CUDA, request.module, request.where))


def _supply_values(request: NeedsValues, outcome: Outcome, settings: Settings) -> None:
    if outcome.can_run_for_real:
        if settings.device == "cuda" and not settings.weight_values:
            settings.weight_values = True
        else:
            _run_for_real(outcome, settings)
        settings.notes.append(Note(NoteKind.DEPENDS_ON_DATA, request.module, request.summary))
    elif outcome.can_assume_ones and not settings.assume_ones:
        settings.assume_ones = True
    else:
        raise _lacks_values(request, outcome)


def _lacks_values(request: NeedsValues, outcome: Outcome) -> NeedsRealWeights:
    if outcome.is_sharded:
        return NeedsRealWeights(
            f"{outcome.modules[request.module].place} needs values for {request.what} at {request.line}, and one rank "
            "of a sharded model cannot have them without the others. Analyse it with real weights before it is "
            "sharded, or in a setting that does not branch on data"
        )
    return NeedsRealWeights(
        f"{outcome.modules[request.module].place} needs values for {request.what} at {request.line}, and a model "
        "or input on the meta device has none. Analyse it with real weights and inputs (random ones will do), or "
        "in a setting that does not branch on data"
    )


def _rule_out_stand_ins(failure: Failed, outcome: Outcome, settings: Settings) -> None:
    """The error may be the stand-ins' doing. Only a real run can tell."""
    failure = settings.first_failure or failure
    error, where = failure.error, failure.explain(outcome.modules)
    if isinstance(error, AnalysisError):
        raise error
    reads_memory = not settings.real and clues.READS_MEMORY.search(str(error))
    if reads_memory:
        where = f"{outcome.modules[failure.module].place}, where compiled code reads a tensor's memory"
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if function := clues.enclosing_function(reversed(frames)):
            settings.compiled_function = failure.module, function
    if outcome.can_run_for_real:
        settings.first_failure = failure if _is_pretended(outcome, settings) else None
        _run_for_real(outcome, settings)
        settings.notes.append(Note(NoteKind.RAN_FOR_REAL, failure.module, where.rstrip(".")))
    elif reads_memory:
        raise NeedsRealWeights(f"stand-ins failed in {where}; analyse it with real weights and inputs") from error
    else:
        raise ModelError(failure.stage, where) from error


def _run_for_real(outcome: Outcome, settings: Settings) -> None:
    settings.real = True
    if _is_pretended(outcome, settings):
        settings.notes.append(Note(NoteKind.NOT_AS_ON_CUDA))
