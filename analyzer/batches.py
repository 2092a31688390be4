"""How many samples and tokens a model's inputs hold. Nothing declares that, so it is read from their shapes."""

from __future__ import annotations

from torch import Tensor

from analyzer.predict.loop_time import Batch
from analyzer.trace import Job
from analyzer.trace.tensors import tensors_in

_SEQUENCES = ("input_ids", "inputs_embeds")
# These often come before the ids, and a cache has more tokens than the call works on.
_NOT_THE_BATCH = ("attention_mask", "position_ids", "cache_position", "past_key_values")


def batch_of(job: Job) -> Batch:
    """Samples are along the first dimension of the first input that has several. Tokens are a matrix of ids."""
    named = next((job.kwargs[name] for name in _SEQUENCES if isinstance(job.kwargs.get(name), Tensor)), None)
    if named is not None and named.dim() > 1 and not named.is_nested:
        return Batch(named.shape[0], named.shape[0] * named.shape[1])
    others = {name: value for name, value in job.kwargs.items() if name not in _NOT_THE_BATCH}
    first = next((x for x in tensors_in((job.args, others)) if x.dim() > 1 and not x.is_nested), None)
    if first is None:
        return Batch(None, None)
    are_ids = first.dim() == 2 and not (first.is_floating_point() or first.is_complex())
    return Batch(first.shape[is_time_first(job)], first.numel() if are_ids else None)


def is_time_first(job: Job) -> bool:
    """Whether the first layer with weights is one of torch's for sequences, and takes the batch second."""
    layers = (module for module in job.tree.objects if next(module.parameters(recurse=False), None) is not None)
    return not getattr(next(layers, None), "batch_first", True)
