"""The result of an analysis."""

from __future__ import annotations

from analyzer.analysis.counts import Counts


class Report(Counts):
    """What a model costs, and where."""
