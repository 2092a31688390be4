"""How far a long analysis has come. The library only logs it; the command shows it on a terminal."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)
_stages: ContextVar[tuple[str, ...]] = ContextVar("stages", default=())


def report_progress(doing: str, done: int | None = None, total: int | None = None) -> None:
    """As in ``report_progress("generating", 12, 256)``. Each report takes the place of the last."""
    if logger.isEnabledFor(logging.DEBUG):
        _log(_worded(doing, done, total))


def report_timed_progress(doing: str, done: int | None = None, total: int | None = None) -> None:
    """The same, before work that is timed. A display has to draw at once, and to keep still until the next report."""
    _log(_worded(doing, done, total), timed=True)


@contextmanager
def progress_stage(doing: str, done: int | None = None, total: int | None = None) -> Iterator[None]:
    """An outer loop's turn. What is reported inside follows it, as in "point 2 of 8: generating 12 of 256"."""
    token = _stages.set((*_stages.get(), _worded(doing, done, total)))
    try:
        _log()
        yield
    finally:
        _stages.reset(token)


def is_shown() -> bool:
    """Whether a display listens, so that no second one is needed."""
    return bool(logger.handlers)


def _worded(doing: str, done: int | None, total: int | None) -> str:
    return doing + ("" if done is None else f" {done:,}") + ("" if total is None else f" of {total:,}")


def _log(*words: str, timed: bool = False) -> None:
    logger.debug("%s", ": ".join((*_stages.get(), *words)), extra={"timed": timed})
