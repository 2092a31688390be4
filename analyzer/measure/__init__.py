"""What must really run: timing, and dumps of activations.

Names load on first use, so that a saved profile can be shown without importing torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from analyzer.measure.result import Profile

if TYPE_CHECKING:
    from analyzer.measure.dumps import dump_activations
    from analyzer.measure.selection import filter_modules
    from analyzer.measure.timing import profile

__all__ = ["Profile", "dump_activations", "filter_modules", "profile"]

_HOMES = {"dump_activations": "dumps", "filter_modules": "selection", "profile": "timing"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
