"""Advice for a forward pass that failed, where the inputs show a common mistake."""

from __future__ import annotations

from typing import Any

from torch import nn

from analyzer.trace.job import Job
from analyzer.trace.tensors import tensors_in


def hint_about_inputs(job: Job) -> str:
    """A sentence, or nothing."""
    args = job.args
    listed: Any = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
    if listed and not tensors_in(job.kwargs) and all(type(item) is int for item in listed):
        return f"inputs= looks like a shape; pass a tensor, such as torch.empty({', '.join(map(str, listed))})"
    is_nested = bool(listed) and all(isinstance(item, (list, tuple)) for item in listed)
    if is_nested and not tensors_in((args, job.kwargs)):
        return "inputs= looks like a list of shapes; pass a tuple of tensors"
    if listed is not args and type(listed) is list and tensors_in(listed):
        return "A list in inputs= is one argument; for several arguments, pass a tuple"
    if any(type(item).__name__ == "ndarray" for item in args):
        return "inputs= has a NumPy array; if the model takes a tensor, pass torch.from_numpy(array)"
    modules = job.tree.objects if isinstance(job.model, nn.Module) else ()
    first = next((module for module in modules if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d))), None)
    x = next(iter(tensors_in((args, job.kwargs))), None)
    if first is not None and x is not None and not x.is_nested and x.dim() - len(first.kernel_size) in (1, 2):
        batch, *sizes, channels = (1, *x.shape)[-len(first.kernel_size) - 2 :]
        if channels == first.in_channels != sizes[0]:
            return f"The input seems to have its channels last; torch wants them second: {[batch, channels, *sizes]}"
    return ""
