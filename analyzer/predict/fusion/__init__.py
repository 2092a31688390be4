"""A traced pass as it would run under ``torch.compile`` in its default mode: Inductor, without CUDA graphs.

    decomposition   kernels to steps: element-wise, reductions, and calls of libraries
    partition       which values the forward pass keeps, and which the backward pass computes again
    inlining        which values go to memory, and a loop for each
    grouping        which loops share a kernel
    traffic         what each kernel reads and writes
    buffers         when each buffer begins and ends

The model and its loss are taken to be compiled together, with static shapes.
"""

from analyzer.predict.fusion.compiled import FUSED, compiled_pass

__all__ = ["FUSED", "compiled_pass"]
