"""How far a long analysis has come. The library only logs it; the command shows it on a terminal."""

from __future__ import annotations

import logging

logger = logging.getLogger(__name__)


def report_progress(doing: str, done: int | None = None, total: int | None = None) -> None:
    """As in ``report_progress("generating", 12, 256)``."""
    logger.debug("%s: %s of %s", doing, done, total)
