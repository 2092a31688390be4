"""Fused attention: a block of threads takes a tile of queries through the tiles of keys, and stores no scores."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import HALVES, Chip
from analyzer.predict.speed.demand import Demand, Models, ceil_div, round_up
from analyzer.predict.speed.operands import traffic
from handles.pairs import MASKED

MODELS = Models()
FLEX = ("higher_order::flex_attention", "higher_order::flex_attention_backward")

_EFFICIENT = "efficient attention"
_QUERY_TILE, _KEY_TILE = 128, 64
_MASK_BLOCK = 128  # keys; flex attention's default
_FEWEST_QUERIES = 16  # the rows of one tensor-core instruction
_WIDTH_ALIGNMENT = 32
_BACKWARD_PRODUCTS = 2.5  # five products for the forward pass's two, since the scores are computed again
_TF32_PASSES = 3  # for float32 from Ampere on, which keeps its precision so
# Torch's flash and efficient kernels are written with Ampere's instructions, which reach only a share of the peak of
# later tensor cores, by major capability. The efficiency of the family is that of kernels written for each chip.
_WITH_AMPERES_INSTRUCTIONS = {9: 0.6, 10: 0.3}


class Attention(NamedTuple):
    heads: int  # of the queries, over the whole batch
    queries: int
    keys: int
    widths: tuple[int, int]  # of a key and of a value
    is_causal: bool
    dtype: str
    window: tuple[int, int] | None = None  # the keys that a query sees before its own, and after it
    masked: float = 0  # the share of the pairs that a block mask rules out


def attention(family: str, shape: Attention, nbytes: float, chip: Chip, backward: bool = False) -> Demand:
    """Its ``elements`` are the scores, each of which takes an exponential."""
    heads, queries, keys, widths, is_causal, dtype, window, masked = shape
    tile = min(_QUERY_TILE, round_up(max(queries, 1), _FEWEST_QUERIES))
    blocks, seen = heads * ceil_div(queries, tile), round_up(keys, _KEY_TILE)
    pairs = queries * keys
    if is_causal:  # query i sees keys 0 to i, and the tiles on the diagonal are run whole
        square = min(queries, keys)
        pairs = _triangle(square) + (queries - square) * keys
        seen = min(seen, round_up(square + tile, 2) // 2 if queries <= keys else ceil_div(pairs, queries) + tile // 2)
    if window and queries == keys:  # a band: the square, less a triangle on each side
        pairs = min(pairs, queries * keys - sum(_triangle(keys - 1 - side) for side in window))
        seen = min(seen, round_up(sum(window) + tile, _KEY_TILE))
    if masked:  # the blocks on the mask's edges are run whole, which is about one more for each tile of queries
        pairs = round(pairs * (1 - masked))
        seen = min(seen, ceil_div(pairs, queries) + _MASK_BLOCK)
    # Flash attention splits fewer blocks along the keys, and unequal ones even themselves out.
    if blocks > chip.sms and not (is_causal or masked):
        blocks = round_up(blocks, chip.sms)
    scores, products = blocks * tile * seen, _BACKWARD_PRODUCTS if backward else 1
    padded = 2 * scores * sum(round_up(width, _WIDTH_ALIGNMENT) for width in widths) * products
    unit = chip.unit(dtype)
    if dtype not in HALVES and "tf32" in chip.peaks:
        unit, padded = "tf32", padded * _TF32_PASSES
    flops = 2 * heads * pairs * sum(widths) * products
    # The efficient kernel does not split the keys, so in decoding a few heads leave most of the chip idle.
    busy = min(1, max(blocks, 1) / chip.sms) if family == _EFFICIENT and not backward else 1
    family += " backward" if backward else ""
    return Demand(family, nbytes, scores, blocks, flops, max(padded, flops), unit, busy, 3 if backward else 1)


def _triangle(side: int) -> int:
    return max(side, 0) * (side + 1) // 2


@MODELS.add("""
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    higher_order::flex_attention higher_order::flex_attention_backward
""")
def fused(kernel: Kernel, chip: Chip) -> list[Demand]:
    """A mask that is a tensor is read, and skips nothing. Flex attention skips the blocks that its mask rules out."""
    # (batch, heads, length, width)
    name, args = kernel.op.name, kernel.op.args
    query, key, value = args["query"], args["key"], args["value"]
    heads, queries = prod(query.shape[:-2]), query.shape[-2]
    if queries == 1 and query.numel > key.numel // key.shape[-2]:  # heads that share their keys share a tile
        heads, queries = prod(key.shape[:-2]), heads // prod(key.shape[:-2])
    family = _EFFICIENT if "efficient" in name else "flash attention"
    widths = key.shape[-1], value.shape[-1]
    masked = float(args.get(MASKED, 0)) if name in FLEX else 0
    shape = Attention(heads, queries, key.shape[-2], widths, bool(args.get("is_causal")), query.dtype, None, masked)
    demand = attention(family, shape, traffic(kernel), chip, name.endswith("backward"))
    return [demand if name in FLEX or "cudnn" in name else _as_torch_runs_it(demand, chip)]


def share_of_the_best(capability: tuple[int, int]) -> float:
    """The speed of torch's flash attention beside that of a kernel written for such a GPU."""
    return _WITH_AMPERES_INSTRUCTIONS.get(capability[0], 1)


def _as_torch_runs_it(demand: Demand, chip: Chip) -> Demand:
    return demand._replace(padded_flops=demand.padded_flops / share_of_the_best(chip.capability))


@MODELS.add("torch_attn::_varlen_attn torch_attn::_varlen_attn_out torch_attn::_varlen_attn_backward")
def packed(kernel: Kernel, chip: Chip) -> list[Demand]:
    """As one launch over sequences of equal length with as many pairs as the real ones."""
    # (tokens, heads, width), with the sequences end to end
    args = kernel.op.args
    query, key, value = args["query"], args["key"], args["value"]
    lengths = args.get("lengths") or [(args["max_q"], args["max_k"])] * (args["cu_seq_q"].numel - 1)
    keys = max(1, round(sum(q * k for q, k in lengths) / max(sum(q for q, _ in lengths), 1)))
    before, after = (keys if side < 0 else side for side in args.get("window_size") or (-1, -1))
    after = 0 if args.get("is_causal") else after
    queries = keys if all(q == k for q, k in lengths) else max(q for q, _ in lengths)
    heads = ceil_div(query.shape[-2] * sum(q for q, _ in lengths), max(queries, 1))
    shape = Attention(heads, queries, keys, (key.shape[-1], value.shape[-1]), after == 0, query.dtype, (before, after))
    demand = attention("flash attention", shape, traffic(kernel), chip, kernel.op.name.endswith("backward"))
    return [_as_torch_runs_it(demand, chip)]
