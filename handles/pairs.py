"""Which of attention's (query, key) pairs a mask rules out, where an operator's plain arguments say so."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from handles.records import Op

# A mask that is a tensor has values, which only a tracer can read. It adds the share ruled out to the Op's arguments.
MASKED = "masked"
_NONE = Fraction(0)


class Band(NamedTuple):
    """A query sees this many keys ``before`` and ``after`` its own; None is all. By default query i's own is key i."""

    before: int | None = None
    after: int | None = None
    ends_together: bool = False  # the last query's own key is the last key, as in flash attention

    def pairs(self, queries: int, keys: int) -> int:
        """The pairs allowed.

        >>> Band(after=0).pairs(4, 4), Band(1, 0).pairs(4, 4), Band(after=0, ends_together=True).pairs(2, 4)
        (10, 7, 7)
        """
        shift = keys - queries if self.ends_together else 0
        upper = queries * keys if self.after is None else _up_to_diagonal(queries, keys, shift + self.after)
        return upper - (0 if self.before is None else _up_to_diagonal(queries, keys, shift - self.before - 1))

    def masked(self, lengths: Iterable[tuple[int, int]]) -> Fraction:
        """The share of the pairs ruled out, over sequences that each have some (queries, keys)."""
        allowed = dense = 0
        for queries, keys in lengths:
            allowed, dense = allowed + self.pairs(queries, keys), dense + queries * keys
        return Fraction(dense - allowed, dense) if dense else _NONE


CAUSAL = Band(after=0)


def _up_to_diagonal(queries: int, keys: int, diagonal: int) -> int:
    # The pairs with key <= query + diagonal: a triangle, less the corners that stick out of the rectangle.
    def triangle(side: int) -> int:
        return side * (side + 1) // 2 if side > 0 else 0

    last = queries + diagonal
    return triangle(last) - triangle(diagonal) - triangle(last - keys) + triangle(diagonal - keys)


def flash_band(is_causal: bool, before: int | None, after: int | None) -> Band:
    """From flash attention's arguments, in which a negative side of the window has no limit."""
    before, after = (None if side is None or side < 0 else side for side in (before, after))
    return Band(before, 0 if is_causal else after, ends_together=True)


def masked_share(op: Op) -> Fraction:
    """The share of an operator's MACs that is for pairs which its mask rules out."""
    args, name = op.args, op.name
    if MASKED in args:
        return args[MASKED]
    if "attention" not in name and "_attn" not in name and "scaled_dot_product" not in name:
        return _NONE
    query, key, is_causal = args.get("query"), args.get("key"), bool(args.get("is_causal"))
    if query is None or key is None:
        return _NONE
    if name.startswith("torch_attn::"):
        lengths = args.get("lengths")
        band = flash_band(is_causal, *(args.get("window_size") or (None, None)))
        return band.masked([(args["max_q"], args["max_k"])] if lengths is None else lengths)
    length = -2  # (..., heads, length, width)
    if name.startswith("aten::_flash_attention"):
        band, length = flash_band(is_causal, args.get("window_size_left"), args.get("window_size_right")), -3
    elif name.startswith("aten::_efficient_attention"):
        alignment, window = args.get("custom_mask_type"), args.get("window_size")  # 1 is top left, 2 bottom right
        band, length = Band(window - 1 if window else None, 0 if alignment else None, alignment == 2), -3
    elif is_causal:
        is_flash = name.startswith("aten::_scaled_dot_product_flash_attention") and "_for_cpu" not in name
        band = CAUSAL._replace(ends_together=is_flash)
        length = -3 if name.startswith("aten::_cudnn_attention") and len(query.shape) == 3 else -2
    else:
        return _NONE
    if query.parts is not None and key.parts is not None:
        return band.masked((q[length], k[length]) for q, k in zip(query.parts, key.parts))
    return band.masked([(query.shape[length], key.shape[length])])
