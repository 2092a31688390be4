"""The numbers that must divide evenly among the ranks: heads, and the widths that a rank goes on to work with."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle, RowwiseParallel

from analyzer.errors import AnalysisError
from analyzer.tensor_parallel.heads import heads_of
from analyzer.tensor_parallel.plans import general_name
from analyzer.tensor_parallel.styles import OnShards, PackedColwise, divided_dims, leaves_output_divided
from analyzer.trace.scopes.tree import Tree
from analyzer.trace.torch_internals.objects import children_of, parameters_of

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
    styled = {id(tree.objects[index]) for index in entries}
    heads = [width for index, layers in projections.items() for width in _of_heads(tree, index, layers, styled)]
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


def _of_heads(tree: Tree, index: int, layers: dict[str, tuple[int, Any]], styled: set[int]) -> Iterator[Width]:
    """``layers`` are the module's children whose outputs stay divided."""
    module = tree.objects[index]
    sees_shares = all(getattr(style, "use_local_output", True) for _, style in layers.values())
    whole = [name for name, child in children_of(module).items() if id(child) not in styled and _is_linear(child)]
    for count, what, attribute in heads_of(module, {name: width for name, (width, _) in layers.items()}, whole):
        yield Width(count, what, index, attribute if sees_shares else None)


def _is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, (nn.Linear, nn.MultiheadAttention))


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
