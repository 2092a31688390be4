"""Keep a pipeline of diffusers from drawing its progress bar, and report its steps as our own progress."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any

from analyzer.progress import report_progress
from analyzer.trace.isolation.patches import Patch, PatchSet


def quiet_pipelines() -> AbstractContextManager[None]:
    """In this thread only."""
    return _PATCHES.applied(True)


def _list_patches() -> list[Patch]:
    pipeline = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", None)
    return [(pipeline, "progress_bar", lambda _, original, own, *args, **kwargs: _QuietBar(*args, **kwargs))]


class _QuietBar:
    """Takes the arguments of diffusers' ``progress_bar``, and has those members of tqdm that pipelines use."""

    def __init__(self, iterable: Iterable | None = None, total: int | None = None) -> None:
        self._iterable, self.n = iterable, 0
        self.total = len(iterable) if isinstance(iterable, Sized) else total

    def update(self, n: int = 1) -> None:
        self.n += n
        report_progress("denoising step", self.n, self.total)

    def __iter__(self) -> Iterator[Any]:
        for item in self._iterable if self._iterable is not None else ():
            yield item
            self.update()

    def __enter__(self) -> _QuietBar:
        return self

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    __exit__ = close = refresh = reset = set_description = set_postfix = set_postfix_str = _ignore


_PATCHES = PatchSet(_list_patches)
