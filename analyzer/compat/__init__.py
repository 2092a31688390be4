"""The call signatures of mmengine.analysis and fvcore.nn, over this project's tracers, handles and roll-up.

The parts of ``analyzer.thop`` and ``analyzer.ptflops`` are here too.
"""

from analyzer.compat.analysis import ActivationAnalyzer, FlopAnalyzer, JitModelAnalysis
from analyzer.compat.functions import activation_count, flop_count, get_model_complexity_info
from analyzer.compat.parameters import parameter_count, parameter_count_table
from analyzer.compat.tables import complexity_stats_str, complexity_stats_table, flop_count_table

FlopCountAnalysis = FlopAnalyzer
ActivationCountAnalysis = ActivationAnalyzer
flop_count_str = complexity_stats_str

__all__ = [
    "ActivationAnalyzer",
    "ActivationCountAnalysis",
    "FlopAnalyzer",
    "FlopCountAnalysis",
    "JitModelAnalysis",
    "activation_count",
    "complexity_stats_str",
    "complexity_stats_table",
    "flop_count",
    "flop_count_str",
    "flop_count_table",
    "get_model_complexity_info",
    "parameter_count",
    "parameter_count_table",
]
