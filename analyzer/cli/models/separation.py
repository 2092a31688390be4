"""Keep the models of one command apart, so that each is counted as it would be alone."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from analyzer.cli.models.importing import imports_undone
from analyzer.trace.isolation.process import settings_undone


@contextmanager
def separately() -> Iterator[None]:
    """Undo what a model's file or factory does to torch's settings, the working directory and Python's imports."""
    folder = os.getcwd()
    with settings_undone(), imports_undone():
        try:
            yield
        finally:
            os.chdir(folder)
