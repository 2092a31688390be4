"""How many samples and tokens a model's inputs hold. Nothing declares that, so it is read from their shapes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from analyzer.predict.loop_time import Batch
from analyzer.trace import Job
from analyzer.trace.tensors import tensors_in

_SEQUENCES = ("input_ids", "inputs_embeds")
# These often come before the ids, and a cache has more tokens than the call works on.
_NOT_THE_BATCH = ("attention_mask", "position_ids", "cache_position", "past_key_values")
_ID_DTYPES = (torch.int32, torch.int64)  # all that an embedding takes


def batch_of(job: Job) -> Batch:
    """Samples are along the first dimension of the first input that has several. Tokens are a matrix of ids."""
    named = next((job.kwargs[name] for name in _SEQUENCES if isinstance(job.kwargs.get(name), Tensor)), None)
    if named is not None and named.dim() > 1 and not named.is_nested:
        return Batch(named.shape[0], named.shape[0] * named.shape[1])
    if (packed := _packed_input(job)) is not None:
        are_ids = packed.data.dim() == 1 and packed.data.dtype in _ID_DTYPES
        return Batch(int(packed.batch_sizes[0]), packed.data.numel() if are_ids else None)
    others = {name: value for name, value in job.kwargs.items() if name not in _NOT_THE_BATCH}
    first = next((x for x in tensors_in((job.args, others)) if x.dim() > 1 and not x.is_nested), None)
    if first is None:
        return Batch(None, None)
    if first.dim() == 2 and first.dtype in _ID_DTYPES:
        return Batch(first.shape[is_time_first(job)], first.numel())
    if first.dim() == 2 and _takes_steps_of(_first_layer(job), first.shape[-1]):  # one sequence, without a batch
        return Batch(1, None)
    return Batch(first.shape[first.dim() == 3 and is_time_first(job)], None)


def is_time_first(job: Job) -> bool:
    """Whether the first layer with weights is one of torch's for sequences, and takes the batch second.

    A packed batch is always in the order of time.
    """
    return _packed_input(job) is not None or not getattr(_first_layer(job), "batch_first", True)


def _packed_input(job: Job) -> PackedSequence | None:
    return next((value for value in (*job.args, *job.kwargs.values()) if isinstance(value, PackedSequence)), None)


def _first_layer(job: Job) -> nn.Module | None:
    """The first module with weights. An exported program has no modules to ask."""
    modules = job.tree.objects if isinstance(job.model, nn.Module) else ()
    return next((module for module in modules if next(module.parameters(recurse=False), None) is not None), None)


def _takes_steps_of(layer: nn.Module | None, features: int) -> bool:
    """Whether it is one of torch's layers for sequences, with so many features in each step."""
    widths = getattr(layer, "input_size", None), getattr(layer, "embed_dim", None)
    return hasattr(layer, "batch_first") and features in widths
