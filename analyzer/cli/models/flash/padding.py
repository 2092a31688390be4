"""``flash_attn.bert_padding``: between a padded batch, and its sequences end to end."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    rows = values.new_zeros(first_axis_dim, *values.shape[1:])
    rows[indices] = values
    return rows


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that are kept, their places, where each sequence ends, the longest, and each one's tokens in use."""
    # (batch, length, ...) and (batch, length) -> (tokens, ...)
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    places, lengths = kept.flatten().nonzero().flatten(), kept.sum(-1, dtype=torch.int32)
    ends = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    in_use = lengths if unused_mask is None else attention_mask.sum(-1, dtype=torch.int32)
    return index_first_axis(hidden_states.flatten(0, 1), places), places, ends, int(lengths.max()), in_use


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    # (tokens, ...) -> (batch, seqlen, ...)
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


FUNCTIONS = (index_first_axis, index_put_first_axis, unpad_input, pad_input)
