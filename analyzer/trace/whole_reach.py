"""Trace a callable again until no module runs that its root does not hold."""

from __future__ import annotations

from collections.abc import Callable

from analyzer.errors import AnalysisError
from analyzer.graph import Graph
from analyzer.notes import Note, NoteKind
from analyzer.trace.job import Job

_MOST_TRACES = 4


def with_whole_reach(job: Job, run: Callable[[], Graph]) -> Graph:
    """``run`` traces the job. For a module it is called once."""
    for _ in range(_MOST_TRACES):
        try:
            graph = run()
        except AnalysisError:
            if not job.take_in_strays():  # a stray may be the cause, since its weights were not known
                raise
        else:
            if not job.take_in_strays():
                if job.subject and job.subject.built_parameters:
                    graph.add_note(Note(NoteKind.BUILT_IN_THE_CALL, detail=f"{job.subject.built_parameters:,}"))
                if job.subject and job.subject.made_optimizer_state:
                    graph.add_note(Note(NoteKind.FIRST_OPTIMIZER_STEP))
                return graph
    raise AnalysisError("the function runs other modules on each call; pass the ones to count as inputs")
