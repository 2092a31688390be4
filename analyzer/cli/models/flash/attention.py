"""flash_attn's attention functions, on ``scaled_dot_product_attention``.

They have the real ones' shapes, counts and memory. A window, ALiBi slopes, a soft cap, and a causal mask that is not
square change only values, since attention is counted as dense. They are left out: each would take a dense mask, which
the real kernel never holds. The window and the causal mask are declared to the tracer, for ``effective_macs``.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from analyzer.cli.models.flash.uses import Use, record
from analyzer.errors import AnalysisError
from analyzer.trace.dispatch.masks.watch import declared_band
from analyzer.trace.standins.tensor import StandIn
from handles.pairs import flash_band

Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    # (batch, queries, heads, width), and twice (batch, keys, heads or a divisor of them, width)
    _refuse(return_attn_probs=return_attn_probs)
    _check_shapes(q, k, v, "batch, length, heads, width")
    _note_window(window_size)
    return _attend(q, k, v, dropout_p, softmax_scale, causal, window_size)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # (batch, length, 3, heads, width)
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # kv: (batch, keys, 2, heads, width)
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    # (tokens, heads, width), with the sequences end to end; each cu_seqlens has zero and then where each one ends
    _refuse(return_attn_probs=return_attn_probs, block_table=block_table)
    _check_shapes(q, k, v, "tokens, heads, width")
    _note_window(window_size)
    if cu_seqlens_q.dim() != 1 or len(cu_seqlens_q) < 2 or cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must each have one entry more than there are sequences")
    settings, count = (dropout_p, softmax_scale, causal, window_size), len(cu_seqlens_q) - 1
    queries, keys = _lengths(cu_seqlens_q, len(q), max_seqlen_q), _lengths(cu_seqlens_k, len(k), max_seqlen_k)
    if queries is None or keys is None:
        record(Use.LONGEST_LENGTHS)
        longest = q[: int(max_seqlen_q)], k[: int(max_seqlen_k)], v[: int(max_seqlen_k)]
        q_each, k_each, v_each = (tensor.expand(count, -1, -1, -1) for tensor in longest)
        return _with_rows(_attend(q_each, k_each, v_each, *settings).flatten(0, 1), len(q))
    tokens, q, k, v = len(q), _with_rows(q, sum(queries)), _with_rows(k, sum(keys)), _with_rows(v, sum(keys))
    if len(set(zip(queries, keys))) == 1:
        q, k, v = q.unflatten(0, (count, -1)), k.unflatten(0, (count, -1)), v.unflatten(0, (count, -1))
        return _with_rows(_attend(q, k, v, *settings).flatten(0, 1), tokens)
    sequences = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1))
    output = torch.cat([_attend(q, k, v, *settings) for q, k, v in sequences], 1).squeeze(0)
    if output.requires_grad:
        record(Use.UNEQUAL_LENGTHS)
    return _with_rows(output, tokens)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    # (tokens, 3, heads, width)
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # kv: (tokens, 2, heads, width)
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor:
    # The caches are (batch or more, room, heads, width). k and v are written after the cache_seqlens that are there.
    _refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin, return_softmax_lse=return_softmax_lse)
    _refuse(cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, block_table=block_table)
    _check_shapes(q, k_cache[: len(q)], v_cache[: len(q)], "batch, length, heads, width")
    _note_window(window_size)
    new = 0 if k is None else k.shape[1]
    most = k_cache.shape[1] - new
    if isinstance(cache_seqlens, Tensor):
        cached = _values(cache_seqlens)
    elif cache_seqlens is None and new:
        raise ValueError("cache_seqlens must say where in the cache k and v go")
    else:
        cached = [most if cache_seqlens is None else cache_seqlens] * len(q)
    if cached is None:
        record(Use.LONGEST_LENGTHS)
        cached = [most] * len(q)
    if len(cached) != len(q) or not 0 <= min(cached) <= max(cached) <= most:
        raise ValueError(f"cache_seqlens must have {len(q)} lengths from 0 to {most}, but is {cached}")

    def step(rows: slice, length: int) -> Tensor:
        keys, values = k_cache[rows, : length + new], v_cache[rows, : length + new]
        if k is not None and v is not None:
            keys[:, length:], values[:, length:] = k[rows], v[rows]
        return _attend(q[rows], keys, values, 0.0, softmax_scale, causal, window_size)

    if len(set(cached)) == 1:
        return step(slice(len(q)), cached[0])
    return torch.cat([step(slice(row, row + 1), length) for row, length in enumerate(cached)])


FUNCTIONS = (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_kvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_with_kvcache,
)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, scale: float | None, causal: bool, window: Window
) -> Tensor:
    # (batch, length, heads, width) in and out; torch has the heads before the length
    record(Use.CALLED)
    groups = q.shape[2] // k.shape[2]
    if q.dtype.itemsize > 2 and not torch.is_autocast_enabled(q.device.type):
        record(Use.FULL_PRECISION)
        if groups > 1:  # CUDA's fused kernel for float32 takes no grouped heads
            k, v, groups = k.repeat_interleave(groups, 2), v.repeat_interleave(groups, 2), 1
    with declared_band(flash_band(bool(causal), *window)):
        output = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=dropout_p,
            is_causal=bool(causal) and q.shape[1] == k.shape[1],
            scale=scale,
            enable_gqa=groups > 1,
        )
    return output.transpose(1, 2).contiguous()


def _note_window(window: Window) -> None:
    if max(window) > 0:
        record(Use.WINDOW)


def _lengths(ends: Tensor, tokens: int, longest: int) -> list[int] | None:
    """None if ``ends`` has no values, or has ones that no real call could, as an input that the command made up has."""
    count, values = len(ends) - 1, _values(ends)
    if values is not None and values[0] == 0 < values[-1] <= tokens and values == sorted(values):
        return [end - start for start, end in pairwise(values)]
    if count * int(longest) < tokens:
        raise ValueError(f"{count} sequences of at most {int(longest)} tokens cannot hold {tokens}")
    return [int(longest)] * count if count * int(longest) == tokens else None


def _values(tensor: Tensor) -> list[int] | None:
    is_empty = tensor.standin_storage.value is None if isinstance(tensor, StandIn) else tensor.is_meta
    return None if is_empty else tensor.tolist()


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Cut, or padded with zeros: a packed batch may end in tokens that belong to no sequence."""
    if len(tensor) < rows:
        return F.pad(tensor, (0, 0, 0, 0, 0, rows - len(tensor)))
    return tensor if len(tensor) == rows else tensor[:rows]


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    ranks_fit = q.dim() == k.dim() == len(layout.split(","))
    if not ranks_fit or k.shape[:-1] != v.shape[:-1] or q.shape[:-3] != k.shape[:-3] or q.shape[-2] % k.shape[-2]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise ValueError(
            f"flash_attn takes q, k and v of shape ({layout}), where the heads of k and v divide those of q, "
            f"but got {shapes}"
        )


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise AnalysisError(
                f"flash_attn is not installed, and its stand-in cannot count a call with {name}; leave that out"
            )
