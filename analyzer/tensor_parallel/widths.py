"""The numbers that must divide evenly among the ranks: heads, and the widths that a rank goes on to work with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle, RowwiseParallel

from analyzer.errors import AnalysisError
from analyzer.tensor_parallel.plans import general_name
from analyzer.tensor_parallel.styles import OnShards, PackedColwise, divided_dims, leaves_output_divided
from analyzer.trace.scopes.tree import Tree
from analyzer.trace.torch_internals.objects import children_of, parameters_of

# The usual names, since nothing else tells that a width is made of heads.
_HEADS = re.compile(r"(n|num)?_?(local_|attention_|attn_|query_|q_)?heads?")
_KEY_HEADS = re.compile(r"(n|num)?_?(local_)?(kv|key_value)_?heads?|(n|num)_(heads?_kv|query_groups)")
_HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size|width)|d_head|dim_head|d_k")
_KEY_LAYER = re.compile(r"(w_?|to_)?(k|key|kv|v|value)(_proj|_lin|_linear)?")
_ADAPTED = ("base_layer", "original_module")


class Width(NamedTuple):
    size: int
    what: str
    module: int
    attribute: str | None = None  # that holds it, and that has to be this rank's share
    may_be_uneven: bool = False


def widths_of(tree: Tree, entries: Mapping[int, ParallelStyle]) -> list[Width]:
    """Heads come first, as the better reason for a refusal."""
    widths: list[Width] = []
    projections: dict[int, dict[str, tuple[int, Any]]] = {}  # by their parent: a name to the output's width and style
    for index, style in entries.items():
        module = tree.objects[index]
        widths += _of_weights(module, index, style)
        if leaves_output_divided(style) and isinstance(module, nn.Linear) and index:
            while tree.names[index].rpartition(".")[2] in _ADAPTED:
                index = tree.parents[index]
            name = tree.names[index].rpartition(".")[2]
            projections.setdefault(tree.parents[index], {})[name] = module.out_features, style
    heads = [width for index, layers in projections.items() for width in _heads(tree.objects[index], index, layers)]
    return heads + widths


def _of_weights(module: nn.Module, index: int, style: ParallelStyle) -> Iterator[Width]:
    """DTensor pads what it gathers. But it takes a plain tensor for one of equal shares."""
    if isinstance(style, RowwiseParallel):
        is_even = isinstance(style.input_layouts[0], Shard) and isinstance(module, nn.Linear)
    else:
        is_even = isinstance(style, OnShards) or (leaves_output_divided(style) and vars(style)["use_local_output"])
    for name, dim in divided_dims(module, style).items():
        size = parameters_of(module)[name].shape[dim]
        is_packed = isinstance(style, PackedColwise) or (isinstance(style, OnShards) and name in style.packed)
        what = ("outputs", "inputs")[dim] if isinstance(module, nn.Linear) else f"slices of {name}"
        what += " in each half" if is_packed else ""
        yield Width(size // 2 if is_packed else size, what, index, may_be_uneven=not is_even)


def _heads(attention: nn.Module, index: int, layers: dict[str, tuple[int, Any]]) -> Iterator[Width]:
    """``layers`` are its projections whose outputs stay divided. A module that tells of no heads gives nothing."""
    numbers = {name: value for name, value in vars(attention).items() if type(value) is int and value > 0}
    sees_shares = all(getattr(style, "use_local_output", True) for _, style in layers.values())
    has_whole_keys = any(_KEY_LAYER.fullmatch(name) and name not in layers for name in children_of(attention))
    for name, count in numbers.items():
        is_of_keys = _KEY_HEADS.fullmatch(name) and not has_whole_keys
        is_of_queries = _HEADS.fullmatch(name) and any(width % count == 0 for width, _ in layers.values())
        if is_of_keys or is_of_queries:
            yield Width(count, "key-value heads" if is_of_keys else "heads", index, name if sees_shares else None)
    if head_width := next((value for name, value in numbers.items() if _HEAD_WIDTH.fullmatch(name)), None):
        for name, (width, _) in layers.items():
            if width % head_width == 0:
                parts = 3 if name == "query_key_value" and width % (3 * head_width) == 0 else 1  # packed head by head
                what = "key-value heads" if _KEY_LAYER.fullmatch(name) else "heads"
                yield Width(width // head_width // parts, what, index)


def _divides(width: Width, ranks: int) -> bool:
    return ranks <= width.size if width.may_be_uneven else width.size % ranks == 0


def sizes_that_divide(widths: list[Width], most: int) -> list[int]:
    common = math.gcd(*(width.size for width in widths if not width.may_be_uneven))
    most = min([most, *(width.size for width in widths)])
    return [ranks for ranks in range(1, most + 1) if common % ranks == 0]


def require_division(tree: Tree, widths: list[Width], ranks: int) -> None:
    if misfit := next((width for width in widths if not _divides(width, ranks)), None):
        sizes = sizes_that_divide(widths, max(2 * ranks, 64))[1:]
        nearest = sorted(sorted(sizes, key=lambda size: abs(size - ranks))[:6])
        works = f"tensor= can be {', '.join(map(str, nearest))}" if sizes else "no size above 1 divides this model"
        place = general_name(tree.names[misfit.module]) or "the model"
        raise AnalysisError(f"the {misfit.size:,} {misfit.what} of {place} do not divide among {ranks} GPUs; {works}")
