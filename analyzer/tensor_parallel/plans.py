"""A plan of patterns, the user's or the one that the model carries, to a style for each module that it names."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import fx, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from analyzer.errors import AnalysisError, unknown_name
from analyzer.tensor_parallel.styles import (
    EXPERT_PARALLEL,
    OTHER_NAMES,
    PARAMETER_DIMS,
    SEQUENCE,
    STYLES,
    GatherSequence,
    OnShards,
    divided_dims,
    has_stacked_experts,
)
from analyzer.trace import Job
from analyzer.trace.scopes.tree import Tree
from analyzer.trace.torch_internals.objects import children_of, parameters_of
from analyzer.trace.torch_internals.torchscript import any_scripted

_EXAMPLE = "tensor_plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
_SHARDED_BY = ("torch.distributed.tensor", "torch.distributed.fsdp")


class Plan(NamedTuple):
    entries: dict[int, ParallelStyle]  # by the module's number in the tree
    notes: list[str]


class _Place(NamedTuple):
    module: int
    parameter: str | None = None


def plan_for(job: Job, given: Mapping[str, Any] | None) -> Plan:
    if not isinstance(job.model, nn.Module) or isinstance(job.model, fx.GraphModule):
        raise AnalysisError("a graph has no layers to divide among GPUs; pass the model that it was made from")
    tree = job.tree
    _refuse_indivisible(tree)
    plan = Plan(_entries(tree, _carried(tree) if given is None else _given(tree, given)), [])
    if given is None:
        _require_divided_layers(tree, plan)
        _add_experts(tree, plan)
    elif not any(_may_divide(tree.objects[index], style) for index, style in plan.entries.items()):
        raise AnalysisError(
            f"tensor_plan= divides no weight, so every GPU would do all the work; write it like {_EXAMPLE}"
        )
    _add_tied(tree, plan)
    if _begins_with_divided_sequence(plan):
        plan.notes.append(
            "The tensor-parallel plan expects a divided sequence, and nothing in it divides one before that. So the "
            "inputs are taken to be one GPU's part of a sequence that is longer by the number of GPUs."
        )
    return plan


def general_name(name: str) -> str:
    """The pattern for this module and its like in the other blocks."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _refuse_indivisible(tree: Tree) -> None:
    if any_scripted(tree.objects):
        raise AnalysisError("TorchScript cannot be divided among GPUs; pass the model that it was made from")
    classes = {type(item) for module in tree.objects for item in (module, *parameters_of(module).values())}
    if any(base.__module__.startswith(_SHARDED_BY) for cls in classes for base in cls.__mro__):
        raise AnalysisError("the model is sharded already, so it cannot be divided again; pass it as it was before")
    if tree.offloaded:
        raise AnalysisError("a model with offloaded weights cannot be divided among GPUs; build it on meta instead")


class _Names:
    """Finds modules and parameters by a pattern, in which a * stays within one part of a name, as in torch's plans."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._numbers = tree, {id(module): index for index, module in enumerate(tree.objects)}

    def under(self, start: int, pattern: str) -> list[_Place]:
        modules = [self._tree.objects[start]]
        *above, last = pattern.split(".")
        for part in above:
            modules = [child for module in modules for _, child in _matching(children_of(module), part)]
        children = [child for module in modules for _, child in _matching(children_of(module), last)]
        return [_Place(self._numbers[id(child)]) for child in children] or [
            _Place(self._numbers[id(module)], name)
            for module in modules
            for name, _ in _matching(parameters_of(module), last)
        ]

    def anywhere(self, pattern: str) -> list[_Place]:
        """From the root, or failing that from any module, so that a plan also serves for a wrapper of its model."""
        if not pattern:
            return [_Place(0)]
        starts = range(1, len(self._tree.objects))
        return self.under(0, pattern) or [place for start in starts for place in self.under(start, pattern)]


def _matching(members: Mapping[str, Any], part: str) -> list[tuple[str, Any]]:
    names = [part] if part in members else [name for name in members if fnmatchcase(name, part)]
    return [(name, members[name]) for name in names if members[name] is not None]


def _carried(tree: Tree) -> dict[_Place, Any]:
    """An outer model's plan goes before an inner one's. A plan serves a family, so a pattern may match nothing."""
    names, styles = _Names(tree), dict[_Place, Any]()
    for index, module in enumerate(tree.objects):
        # Not by getattr, which a wrapper hands on to a model whose names are not its own.
        for plan in (vars(module).get("_tp_plan"), getattr(type(module), "_tp_plan", None)):
            for pattern, style in plan.items() if isinstance(plan, Mapping) else ():
                for place in names.under(index, pattern):
                    styles.setdefault(place, style)
    return styles


def _given(tree: Tree, given: Mapping[str, Any]) -> dict[_Place, Any]:
    names, patterns = _Names(tree), dict[_Place, str]()
    for pattern, style in given.items():
        if not isinstance(pattern, str) or not isinstance(style, (str, ParallelStyle)):
            raise AnalysisError(
                f"tensor_plan= maps names of modules to a style's name or a ParallelStyle, not {pattern!r} to {style!r}"
            )
        if not (places := names.anywhere(pattern.strip())):
            known = list(dict.fromkeys(map(general_name, tree.names[1:])))
            nearest = ", ".join(map(repr, difflib.get_close_matches(pattern, known, cutoff=0)))
            advice = f"the nearest are {nearest}" if known else "the model has none inside it, and is itself named ''"
            raise AnalysisError(f"{pattern!r} in tensor_plan= matches no module; {advice}")
        for place in places:
            if given[earlier := patterns.setdefault(place, pattern)] != style:
                name = tree.names[place.module]
                raise AnalysisError(f"tensor_plan= gives {name} two styles, by {earlier!r} and by {pattern!r}")
    return {place: given[pattern] for place, pattern in patterns.items()}


def _entries(tree: Tree, styles: dict[_Place, Any]) -> dict[int, ParallelStyle]:
    numbers = {id(module): index for index, module in enumerate(tree.objects)}
    entries: dict[int, ParallelStyle] = {}
    for place in sorted(styles, key=lambda place: place.parameter is not None):  # a parameter adds to its module's
        module, style = tree.objects[place.module], styles[place]
        name = _style_name(style, place.parameter is not None) if isinstance(style, str) else None
        try:
            if place.parameter is not None:
                entries[place.module] = _with_parameter(entries.get(place.module), module, place.parameter, name)
                continue
            parent = tree.objects[max(tree.parents[place.module], 0)]
            made = STYLES[name](_innermost(module), parent) if name else style
            for layer in _layers(module, made):
                entries[numbers[id(layer)]] = made
        except AnalysisError as error:
            whole = ".".join(filter(None, (tree.names[place.module], place.parameter))) or "the model"
            raise AnalysisError(f"{whole} cannot be {name or type(style).__name__}: {error}") from None
    return dict(sorted(entries.items()))


def _style_name(given: str, is_for_parameter: bool) -> str:
    name = re.sub("[- ]", "_", given.strip().lower())
    name = OTHER_NAMES.get(name, name)
    if name in EXPERT_PARALLEL:
        raise AnalysisError(
            f"the plan's style {name!r} is expert parallelism, which is not covered; pass a tensor_plan= in which "
            "stacked experts have the style 'experts', which divides the width of each"
        )
    known = (*PARAMETER_DIMS, "replicate") if is_for_parameter else STYLES
    if name not in known:
        raise unknown_name("style for a parameter" if is_for_parameter else "tensor-parallel style", given, known)
    return name


def _with_parameter(style: ParallelStyle | None, module: nn.Module, parameter: str, name: str | None) -> ParallelStyle:
    style = style or OnShards()
    if name is None or not isinstance(style, OnShards):
        raise AnalysisError("it is a parameter, and torch's styles divide whole modules")
    if name == "replicate":
        return style
    if not (ndim := parameters_of(module)[parameter].ndim):
        raise AnalysisError("it is a single number")
    packed = (*style.packed, parameter) if "packed" in name else style.packed
    return replace(style, dims={**style.dims, parameter: max(ndim + PARAMETER_DIMS[name], 0)}, packed=packed)


def _innermost(module: nn.Module) -> nn.Module:
    """The layer inside PEFT's wrappers."""
    inner = children_of(module).get("base_layer") or children_of(module).get("original_module")
    return module if inner is None else _innermost(inner)


def _layers(module: nn.Module, style: ParallelStyle) -> Iterator[nn.Module]:
    """What gets the module's style. Under LoRA, that is the base layer and the factor on its divided side."""
    children = children_of(module)
    if not isinstance(style, (ColwiseParallel, RowwiseParallel)):
        if _innermost(module) is not module and divided_dims(module, style):
            raise AnalysisError("it has an adapter, which only colwise and rowwise can divide")
        yield module
    elif "modules_to_save" in children:
        for layer in (children["original_module"], *children["modules_to_save"].children()):
            yield from _layers(layer, style)
    elif "base_layer" in children:
        factors = children.get("lora_B" if isinstance(style, ColwiseParallel) else "lora_A")
        if not factors or getattr(module, "lora_variant", None):
            raise AnalysisError("of PEFT's adapters, only plain LoRA on a linear layer can be divided")
        for layer in (children["base_layer"], *factors.children()):
            yield from _layers(layer, style)
    elif not isinstance(module, (nn.Linear, nn.Embedding)):
        raise AnalysisError(f"that is for an nn.Linear or nn.Embedding, and it is a {type(module).__name__}")
    elif type(weight := parameters_of(module).get("weight")) is not nn.Parameter:
        kind = "computed from others" if weight is None else f"a {type(weight).__name__}"
        raise AnalysisError(f"its weight is {kind}, and DTensor divides only plain parameters")
    else:
        yield module


def _may_divide(module: nn.Module, style: ParallelStyle) -> bool:
    is_users_own = not type(style).__module__.startswith(("torch.", "analyzer."))
    return is_users_own or bool(divided_dims(module, style))


def _require_divided_layers(tree: Tree, plan: Plan) -> None:
    """Many models of transformers have a plan for their head or embedding, and for nothing else."""
    divided = [tree.names[index] for index, style in plan.entries.items() if _may_divide(tree.objects[index], style)]
    if all(general_name(name) == name for name in divided) and len(divided) <= 2:
        has = f"a tensor-parallel plan only for {' and '.join(divided)}" if divided else "no tensor-parallel plan"
        raise AnalysisError(
            f"{type(tree.objects[0]).__name__} carries {has}, so nothing says how to divide its layers. Give one in "
            f"Python, as in Parallel({_EXAMPLE}), or use data or pipeline parallelism, which need none"
        )


def _begins_with_divided_sequence(plan: Plan) -> bool:
    """A rowwise layer may divide it, and so may a style whose doings we do not know."""
    for _, style in sorted(plan.entries.items()):
        if isinstance(style, (SequenceParallel, GatherSequence)):
            return True
        if not isinstance(style, (ColwiseParallel, RowwiseParallel, OnShards)):
            return False
        if isinstance(style, RowwiseParallel) and SEQUENCE in style.output_layouts:
            return False
        if isinstance(style, ColwiseParallel) and SEQUENCE in style.input_layouts:
            return True
    return False


def _add_experts(tree: Tree, plan: Plan) -> None:
    """Transformers 5 leaves stacked experts to expert parallelism. Left whole, they would be most of the model."""
    whole = [i for i, module in enumerate(tree.objects) if i not in plan.entries and has_stacked_experts(module)]
    for index in whole:
        plan.entries[index] = STYLES["experts"](tree.objects[index], tree.objects[tree.parents[index]])
    if whole:
        plan.notes.append(
            f"The model's own tensor-parallel plan leaves {general_name(tree.names[whole[0]])} whole. Here every "
            "expert is divided by its width, like any feed-forward layer; a real run needs a plan that does so too."
        )


def _add_tied(tree: Tree, plan: Plan) -> None:
    """A weight that several layers share stays one weight, so all of them must divide it alike."""
    holders: dict[int, list[tuple[int, str]]] = defaultdict(list)
    for index, module in enumerate(tree.objects):
        for name, weight in parameters_of(module).items():
            if weight is not None:
                holders[id(weight)].append((index, name))
    for tied in (places for places in holders.values() if len(places) > 1):
        dims = {i: divided_dims(tree.objects[i], plan.entries[i]).get(name) for i, name in tied if i in plan.entries}
        if set(dims.values()) <= {None}:
            continue
        first, dim = next((index, dim) for index, dim in dims.items() if dim is not None)
        for index, name in tied:
            module = tree.objects[index]
            if index not in dims and name == "weight" and isinstance(module, (nn.Linear, nn.Embedding)):
                is_colwise = dim == isinstance(module, nn.Embedding)
                plan.entries[index] = STYLES["colwise_gather_output" if is_colwise else "rowwise_split_input"](
                    module, module
                )
                plan.notes.append(
                    f"{tree.names[index]} is divided too, since it shares its weight with {tree.names[first]}."
                )
            elif dims.get(index) != dim:
                raise AnalysisError(
                    f"{tree.names[first]} and {tree.names[index]} share a weight, which the plan divides in two ways. "
                    "A rowwise embedding goes with a colwise head"
                )
