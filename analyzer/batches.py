"""How many samples and tokens a model's inputs hold. Nothing declares that, so it is read from their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from analyzer.graph import Node
from analyzer.predict.loop_time import Batch
from analyzer.trace import Job
from analyzer.trace.standins.shape_rules import RECURRENT
from analyzer.trace.tensors import swap, tensors_in

_SEQUENCES = ("input_ids", "inputs_embeds")
# These often come before the ids, and a cache has more tokens than the call works on.
_NOT_THE_BATCH = ("attention_mask", "position_ids", "cache_position", "past_key_values")
_ID_DTYPES = (torch.int32, torch.int64)  # all that an embedding takes


def batch_of(job: Job, nodes: Sequence[Node] = ()) -> Batch:
    """Samples are along the first dimension of the first input that has several. Tokens are a matrix of ids."""
    named = next((job.kwargs[name] for name in _SEQUENCES if isinstance(job.kwargs.get(name), Tensor)), None)
    if named is not None and named.dim() > 1 and not named.is_nested:
        return Batch(named.shape[0], named.shape[0] * named.shape[1])
    if (packed := _packed_input(job)) is not None:
        are_ids = packed.data.dim() == 1 and packed.data.dtype in _ID_DTYPES
        return Batch(int(packed.batch_sizes[0]), packed.data.numel() if are_ids else None)
    tensors = _tensors(job)
    if not tensors:
        return Batch(None, None)
    first, layer = tensors[0], _first_layer(job)
    if _is_one_image(first, layer):  # a detector takes a list of them
        return Batch(sum(_is_one_image(x, layer) for x in _list_around(job, first)), None)
    if len({x.shape[0] for x in _list_around(job, first) if x.dim() == first.dim()}) > 1:  # sequences, say
        return Batch(None, None)
    are_ids = first.dim() == 2 and first.dtype in _ID_DTYPES
    if first.dim() == 2 and not are_ids and _takes_steps_of(layer, first.shape[-1]):  # one sequence, without a batch
        return Batch(1, None)
    is_sequence = are_ids or first.dim() == 3
    samples = first.shape[1] if is_sequence and _is_time_first(job, nodes) else first.shape[0]
    return Batch(samples, first.numel() if are_ids else None)


def is_batch_first(job: Job, nodes: Sequence[Node]) -> bool:
    """Whether cutting the inputs along their first dimension gives fewer samples."""
    are_images = any(_is_one_image(x, _first_layer(job)) for x in _tensors(job)[:1])
    return not are_images and not _is_time_first(job, nodes)


def with_batch(job: Job, size: int) -> tuple[tuple, dict[str, Any]]:
    """The job's arguments, with their first sample so many times."""
    batch = batch_of(job).samples

    def resized(tensor: Tensor) -> Tensor:
        if not (tensor.dim() and tensor.layout is torch.strided and not tensor.is_nested and len(tensor) == batch):
            return tensor
        first = tensor.detach()[:1]
        return (first if size == 1 else torch.cat([first] * size)).requires_grad_(tensor.requires_grad)

    return (job.args, job.kwargs) if size == batch else swap((job.args, job.kwargs), Tensor, resized)


def _is_time_first(job: Job, nodes: Sequence[Node] = ()) -> bool:
    """Whether the batch is the inputs' second dimension, as torch's layers for sequences take it by default.

    The first recurrent layer that ran tells, if it got the inputs' steps and samples. So does the first layer with
    weights. A packed batch is always in the order of time.
    """
    if _packed_input(job) is not None:
        return True
    sizes = next((tuple(x.shape[:2]) for x in _tensors(job)), ())
    args = next((node.op.args for node in nodes if node.op.name in RECURRENT and "input" in node.op.args), None)
    if args and len(set(sizes)) == 2 and set(args["input"].shape[:2]) == set(sizes):
        return args["input"].shape[0 if args["batch_first"] else 1] == sizes[1]
    return not getattr(_first_layer(job), "batch_first", True)


def _tensors(job: Job) -> list[Tensor]:
    others = {name: value for name, value in job.kwargs.items() if name not in _NOT_THE_BATCH}
    return [x for x in tensors_in((job.args, others)) if x.dim() > 1 and not x.is_nested]


def _list_around(job: Job, tensor: Tensor) -> list[Tensor]:
    """The tensors of the argument that is a list of them with this one first, or else this one alone."""
    for value in (*job.args, *job.kwargs.values()):
        if isinstance(value, list) and value and value[0] is tensor:
            return [item for item in value if isinstance(item, Tensor) and not item.is_nested]
    return [tensor]


def _is_one_image(x: Tensor, layer: nn.Module | None) -> bool:
    return isinstance(layer, nn.Conv2d) and x.dim() == 3 and len(x) == layer.in_channels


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
