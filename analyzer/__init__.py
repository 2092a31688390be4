"""What a PyTorch model costs, and where.

Names load on first use, so that importing the package, or asking the command for help, does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analyzer.api import analyze
    from analyzer.comparison import compare
    from analyzer.compat import (
        ActivationAnalyzer,
        ActivationCountAnalysis,
        FlopAnalyzer,
        FlopCountAnalysis,
        JitModelAnalysis,
        activation_count,
        complexity_stats_str,
        complexity_stats_table,
        flop_count,
        flop_count_str,
        flop_count_table,
        get_model_complexity_info,
        parameter_count,
        parameter_count_table,
    )
    from analyzer.errors import AnalysisError
    from analyzer.measure import dump_activations, filter_modules, profile
    from analyzer.report import Report
    from analyzer.scaling import scale

__all__ = [
    "ActivationAnalyzer",
    "ActivationCountAnalysis",
    "AnalysisError",
    "FlopAnalyzer",
    "FlopCountAnalysis",
    "JitModelAnalysis",
    "Report",
    "activation_count",
    "analyze",
    "compare",
    "complexity_stats_str",
    "complexity_stats_table",
    "dump_activations",
    "filter_modules",
    "flop_count",
    "flop_count_str",
    "flop_count_table",
    "get_model_complexity_info",
    "parameter_count",
    "parameter_count_table",
    "profile",
    "scale",
]

_HOMES = {
    "AnalysisError": "errors",
    "Report": "report",
    "analyze": "api",
    "compare": "comparison",
    "dump_activations": "measure",
    "filter_modules": "measure",
    "profile": "measure",
    "scale": "scaling",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'compat')}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
