"""What must really run: timing, and dumps of activations."""

from analyzer.measure.dumps import dump_activations
from analyzer.measure.result import Profile, filter_modules
from analyzer.measure.timing import profile

__all__ = ["Profile", "dump_activations", "filter_modules", "profile"]
