"""What a PyTorch model costs, and where.

Names load on first use, so that importing the package, or asking the command for help, does not import torch.
"""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path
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
    from analyzer.estimates import Estimate
    from analyzer.estimator import estimate
    from analyzer.largest import largest_batch
    from analyzer.measure import dump_activations, filter_modules, profile
    from analyzer.planner import plan
    from analyzer.predict.gpu import Gpu
    from analyzer.predict.parallel import Parallel
    from analyzer.predict.training import Training
    from analyzer.report import Report
    from analyzer.scaling import scale
    from analyzer.tables import side_by_side

__all__ = [
    "ActivationAnalyzer",
    "ActivationCountAnalysis",
    "AnalysisError",
    "Estimate",
    "FlopAnalyzer",
    "FlopCountAnalysis",
    "Gpu",
    "JitModelAnalysis",
    "Parallel",
    "Report",
    "Training",
    "activation_count",
    "analyze",
    "compare",
    "complexity_stats_str",
    "complexity_stats_table",
    "dump_activations",
    "estimate",
    "filter_modules",
    "flop_count",
    "flop_count_str",
    "flop_count_table",
    "get_model_complexity_info",
    "largest_batch",
    "parameter_count",
    "parameter_count_table",
    "plan",
    "profile",
    "scale",
    "side_by_side",
]

_HOMES = {
    "AnalysisError": "errors",
    "Estimate": "estimates",
    "Gpu": "predict.gpu",
    "Parallel": "predict.parallel",
    "Report": "report",
    "Training": "predict.training",
    "analyze": "api",
    "compare": "comparison",
    "dump_activations": "measure",
    "estimate": "estimator",
    "filter_modules": "measure",
    "largest_batch": "largest",
    "plan": "planner",
    "profile": "measure",
    "scale": "scaling",
    "side_by_side": "tables",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_handles_is_ours()
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'compat')}"), name)
    return value


def _check_handles_is_ours() -> None:
    """A user's own handles.py is found before the package of that name, which would then fail in a puzzling way."""
    found = importlib.util.find_spec("handles")
    if found and found.origin and not Path(found.origin).with_name("registry.py").exists():
        raise ImportError(f"{found.origin} hides flop-analyzer's package 'handles'; give yours another name")


def __dir__() -> list[str]:
    return sorted(__all__)
