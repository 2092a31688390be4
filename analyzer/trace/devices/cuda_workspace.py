"""The memory that CUDA's kernels take for themselves while they run, from torch's allocator.

A rule takes the call's record and its arguments by name, and gives bytes. cuDNN's workspace has none: it depends on the
algorithm that cuDNN picks on the GPU itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from analyzer.trace.devices.assumed import assumed_gpu
from handles import Op

Arguments = dict[str, Any]
Rule = Callable[[Op, Arguments], int]
_FLOAT32 = 4  # bytes


def workspace_of(op: Op, arguments: Arguments) -> int:
    rule = _RULES.get(op.name.removeprefix("aten::"))
    return rule(op, arguments) if rule else 0


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _bytes(x: Tensor) -> int:
    return x.numel() * x.itemsize


def _flash_width(width: int) -> int:
    return _round_up(width, 32) if width <= 192 else 256


def flash_forward(a: Arguments) -> int:
    """Each row's log-sum-exp. With too few rows to fill the GPU the keys are split, and each part has its own sums."""
    (batch, heads, queries, width), keys = a["query"].shape, a["key"].shape[2]
    rows = batch * heads * queries
    if queries == 1 and not a.get("dropout_p"):  # in decoding, the heads of a group take the place of queries
        heads, queries = a["key"].shape[1], heads // a["key"].shape[1]
    key_blocks = -(-keys // (256 if width <= 64 else 128 if width <= 128 else 64))
    splits = 1 if a.get("dropout_p") else _flash_splits(batch * heads * -(-queries // 64), key_blocks)
    return _FLOAT32 * rows * (1 + (splits * (1 + _flash_width(width)) if splits > 1 else 0))


def _flash_splits(query_blocks: int, key_blocks: int) -> int:
    """The fewest parts that fill the last wave of blocks nearly as well as any number does."""
    slots = 2 * assumed_gpu().sms
    if query_blocks >= 0.8 * slots:
        return 1
    counts = range(1, min(128, slots, key_blocks) + 1)
    useful = [n for n in counts if n == 1 or -(-key_blocks // n) != -(-key_blocks // (n - 1))]
    filled = {n: query_blocks * n / _round_up(query_blocks * n, slots) for n in useful}
    return next(n for n in useful if filled[n] >= 0.85 * max(filled.values()))


def _heads_moved_inside(*tensors: Tensor) -> int:
    """The attention kernels copy these, unless they lie as (batch, length, heads, width)."""
    return sum(_bytes(x) for x in tensors if not _is_dense_in_order(x, (0, 2, 1, 3)))


def _is_dense_in_order(x: Tensor, order: Any) -> bool:
    expected = 1
    for dim in reversed(order):
        if x.shape[dim] > 1 and x.stride(dim) != expected:
            return False
        expected *= x.shape[dim]
    return True


def _flash_backward(op: Op, a: Arguments) -> int:
    """It sums the queries' gradient in float32, and for grouped heads first makes a gradient for each query head."""
    (batch, heads, queries, width), key = a["query"].shape, a["key"]
    sums = _FLOAT32 * batch * heads * _round_up(queries, 128) * (1 + _flash_width(width))
    groups = heads // key.shape[1]
    return sums + (2 * groups * _bytes(key) if groups > 1 else 0) + _heads_moved_inside(a["grad_out"], a["out"])


def _efficient_backward(op: Op, a: Arguments) -> int:
    """It sums the queries' gradient in float32, and for wide heads in half precision those of keys and values too."""
    (batch, heads, queries, width), keys = a["query"].shape, a["key"].shape[2]
    sums = _FLOAT32 * batch * heads * _round_up(queries, 64) * (1 + _round_up(width, 64))
    if a["query"].itemsize == 2 and width > 128:
        sums += _FLOAT32 * batch * heads * 2 * 64 * _round_up(width, 128) * -(-keys // 64)
    products = _FLOAT32 * a["out"].numel() if a["query"].itemsize == 4 else 0  # of the output and its gradient
    return max(sums, products) + _heads_moved_inside(a["grad_out_"])


def _contiguous(*names: str) -> Rule:
    """For a kernel that copies these arguments unless they are contiguous."""
    return lambda op, a: sum(_bytes(a[name]) for name in names if not a[name].is_contiguous())


def _softmax_backward(op: Op, a: Arguments) -> int:
    """It first multiplies the gradient by the output."""
    return _bytes(a["output"]) * (1 if a["grad_output"].is_contiguous() else 2)


_RULES: dict[str, Rule] = {
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_softmax_backward_data": _softmax_backward,
}
