"""Replace all that ran inside a module with one operator, where the user has a handle for its class."""

from __future__ import annotations

from typing import Any

from analyzer.trace.job import Job
from analyzer.trace.recording import Recording


class ModuleHandles:
    def __init__(self, job: Job, recording: Recording) -> None:
        self.covered: set[int] = set()  # the calls inside such modules
        self._job, self._recording = job, recording
        self._open: tuple[int, int, tuple, dict[str, Any]] | None = None

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._open is None and self._job.module_handle(self._recording.scopes.module):
            self._open = call, len(self._recording.nodes), args, kwargs
        if self._open is not None:
            self.covered.add(call)

    def left(self, call: int, output: Any) -> None:
        if self._open is not None and self._open[0] == call:
            (_, start, args, kwargs), self._open = self._open, None
            module = self._recording.scopes.module
            op = self._job.module_op(module, args, kwargs, output)
            self._recording.replace_since(start, op, self._job.module_handle(module))
