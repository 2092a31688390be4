"""Count a model's weights as a quantized checkpoint stores them, from its config or from ``--quantize``.

    formats   the bytes of one matrix
    layers    the weights that can be quantized, and how a config's names are matched to them
    fields    a config's fields, checked
    methods   which weights each method takes, and in which format
    marking   marks those weights for the tracer, and says what was done

No library for quantization is needed: the model stays the plain one, and only its bytes change.
"""

from analyzer.cli.models.quantization.marking import quantize

__all__ = ["quantize"]
