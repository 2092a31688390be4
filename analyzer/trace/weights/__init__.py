"""Weights in the forms that people have them: packed, frozen into a graph, quantized by a library, or offloaded."""
