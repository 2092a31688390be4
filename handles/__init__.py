"""What one operator costs: pure functions of shapes and constants, and the records that they read and return."""

from handles.records import Cost, Op, TensorSpec
from handles.registry import register
from handles.shapes import get_shape

__all__ = ["Cost", "Op", "TensorSpec", "get_shape", "register"]
