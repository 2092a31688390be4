"""Find routed experts among a pass's operators, and the share of them that one token uses.

A router scores ``width`` experts for each of some tokens, and picks the best. Experts are as many modules or
parameters side by side, or the slices of one parameter. Their share is the rows that they multiplied, over the rows
that they would have if every token went to every expert. It is the same for each of them, whatever its load.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from analyzer.graph import Call, Module, Node
from handles import Op, TensorSpec
from handles.registry import HandleSet

_CHOICES = frozenset(f"aten::{name}" for name in "topk argmax argmin max min sort argsort multinomial".split())
_GATHERS = frozenset(f"aten::{name}" for name in "index index_select gather repeat_interleave".split())
_LEVELS = 2  # a router is inside the module that is at most this far above the one which holds its experts


class Weight(NamedTuple):
    module: int
    spec: TensorSpec


class Use(NamedTuple):
    """An operator read a weight, a part of it, or something made of it."""

    weight: int
    operand: TensorSpec
    among: int  # if the operand is slices that an index tensor chose, how many the weight has; else 0
    position: int  # of the node
    node: Node


class _Choice(NamedTuple):
    position: int
    module: int
    tokens: int
    width: int
    picks: int
    is_top: bool  # no other pick goes with it, and it is not a whole ranking
    call: int = -1


@dataclass
class _Load:
    """What one set of experts did."""

    rows: Fraction = Fraction(0)  # that were multiplied by the whole set, in effect
    items: Fraction = Fraction(0)  # the same in sequences or images, for a router that routes those
    calls: Fraction = Fraction(0)  # the same in calls, for a model that makes one for each sequence and expert
    choices: dict[int, _Choice] = field(default_factory=dict)  # by position


def may_have_experts(nodes: Sequence[Node], uses: Sequence[Use]) -> bool:
    names = {node[0].name for node in nodes}
    return not names.isdisjoint(_CHOICES) or any("grouped" in name for name in names) or any(use[2] for use in uses)


class Routing:
    def __init__(
        self, nodes: Sequence[Node], calls: Sequence[Call], modules: Sequence[Module], weights: Mapping[int, Weight]
    ) -> None:
        self._nodes, self._modules, self._weights = nodes, modules, weights
        self._parents = [module.parent for module in modules]
        self._choices = [
            choice for at, node in enumerate(nodes) if node[0].name in _CHOICES
            if (choice := _choice(at, node, calls[node.call].module))
        ]  # fmt: skip
        self._positions = [choice.position for choice in self._choices]
        self._by_width: dict[int, list[_Choice]] = defaultdict(list)
        self._picks: Counter[tuple[int, int]] = Counter()  # by the call and the width; a router may pick one at a time
        for choice in self._choices:
            self._by_width[choice.width].append(choice)
            self._picks[choice.call, choice.width] += choice.picks
        self._handles, self._macs = HandleSet(), dict[Op, int]()

    def shares(self, uses: Sequence[Use]) -> dict[int, Fraction]:
        """By weight, for those that are routed."""
        products: dict[int, list[Use]] = defaultdict(list)
        largest: dict[int, Use] = {}  # a product's other weights are biases and scales
        for use in uses:
            is_product = use.node.phase == "forward" and use.weight in self._weights and self._macs_of(use.node.op)
            if is_product and use.operand.numel >= largest.get(use.position, use).operand.numel:
                largest[use.position] = use
        for use in largest.values():
            products[use.weight].append(use)
        shares: dict[int, Fraction] = {}
        for members in self._side_by_side():
            if (share := self._share_of_list(members, products)) < 1:
                shares |= {weight: share for member in members for weight in member}
        stacks: dict[tuple[int, int], Fraction] = {}  # by the module and the number of experts
        for weight, own in products.items():
            if weight not in shares and (share := self._share_of_stack(self._weights[weight], own, largest)) < 1:
                shares[weight] = stacks[self._weights[weight].module, self._weights[weight].spec.shape[0]] = share
        for weight, (module, spec) in self._weights.items() if stacks else ():  # their biases
            if weight not in products and len(spec.shape) > 1 and (module, spec.shape[0]) in stacks:
                shares[weight] = stacks[module, spec.shape[0]]
        return shares

    def _share(self, load: _Load) -> Fraction:
        tokens, picked, most = 0, Fraction(0), Fraction(0)
        for choice in load.choices.values():
            tokens += choice.tokens
            picked += Fraction(choice.tokens * choice.picks, choice.width)
            most += Fraction(choice.tokens * self._picks.get((choice.call, choice.width), choice.width), choice.width)
        if not tokens:
            return Fraction(1)
        if picked == load.items:
            return picked / tokens
        if most == load.calls:
            return most / tokens
        # Rows beyond those that were picked only pad each expert to a fixed capacity.
        return min(load.rows, most) / tokens if load.rows < tokens else Fraction(1)

    def _macs_of(self, op: Op) -> int:
        if op not in self._macs:
            cost = self._handles.cost(op)
            self._macs[op] = cost.macs if cost else 0
        return self._macs[op]

    def _side_by_side(self) -> Iterator[list[list[int]]]:
        """Sets of sibling modules, or of one module's parameters, that are as many as some router's width."""
        within: list[list[int]] = [[] for _ in self._parents]
        siblings: dict[tuple[int, bool], list[list[int]]] = defaultdict(list)
        for weight, (module, _) in self._weights.items():
            within[module].append(weight)
            siblings[module, False].append([weight])
        for module in range(len(within) - 1, 0, -1):
            within[self._parents[module]] += within[module]
            if within[module]:
                siblings[self._parents[module], True].append(within[module])
        fewest = min(self._by_width, default=math.inf)
        for (_, are_modules), members in siblings.items():
            if len(members) < fewest:
                continue
            alike: dict[tuple, list[list[int]]] = defaultdict(list)
            for member in members:
                alike[tuple(self._weights[weight].spec.shape for weight in member)].append(member)
            ranks = {tuple(map(len, shapes)) for shapes in alike}  # experts may differ in size, but not in structure
            sets = [members] if are_modules and len(ranks) == 1 and len(members) in self._by_width else alike.values()
            yield from (found for found in sets if len(found) in self._by_width)

    def _share_of_list(self, members: list[list[int]], products: Mapping[int, list[Use]]) -> Fraction:
        load, count = _Load(), len(members)
        homes = [self._common_ancestor([self._weights[weight].module for weight in member]) for member in members]
        holder = self._common_ancestor(homes)
        experts = set(homes) - {holder}
        for member in members:
            used = (weight for weight in member if weight in products)
            if (weight := max(used, key=lambda weight: self._weights[weight].spec.numel, default=None)) is None:
                continue
            for use in products[weight]:
                choice = self._router(count, use, holder)
                # A list of layers has its routers inside. Layers that run before the choice do not wait for it.
                if choice is None or not experts.isdisjoint(self._ancestors(choice.module)):
                    return Fraction(1)
                shape = use.node.op.outputs[0].shape
                load.rows += Fraction(self._macs_of(use.node.op), self._weights[weight].spec.numel * count)
                load.items += Fraction(shape[0] if len(shape) > 2 else 0, count)
                load.calls += Fraction(1, count)
                load.choices[choice.position] = choice
        return self._share(load)

    def _share_of_stack(self, weight: Weight, uses: list[Use], products: Mapping[int, Use]) -> Fraction:
        load, (module, spec) = _Load(), weight
        if len(spec.shape) < 3 and all(use.operand.numel == spec.numel and not use.among for use in uses):
            return Fraction(1)
        for use in uses:
            op, operand = use.node.op, use.operand
            rows = Fraction(self._macs_of(op), spec.numel)
            if use.among or ("grouped" in op.name and len(operand.shape) == 3):  # no other layer is computed so
                count = use.among or operand.shape[0]
                choice = self._choice_of_rows(rows * count, use) or self._router(count, use, module)
                if choice is None:
                    tokens = self._tokens_without_router(math.ceil(rows * count), use, products)
                    choice = _Choice(-1 - use.node.call, module, tokens, count, 1, False)
            elif operand.numel < spec.numel:  # one expert's slice, or a part of that
                counts = (spec.shape[0] if len(spec.shape) > 2 else 0, spec.numel // operand.numel)
                choice = self._router(counts[0], use, module) or self._router(counts[1], use, module)
            else:  # all experts run on all tokens, or on a padded share, and the router's weights drop the rest
                is_stack = len(spec.shape) == 3 and "conv" not in op.name
                choice = self._router(spec.shape[0], use, module) if is_stack else None
                if choice is None or not choice.is_top:
                    return Fraction(1)
                rows = min(rows, Fraction(choice.tokens * choice.picks, choice.width))
            if choice is None:
                return Fraction(1)
            load.rows += rows
            load.choices[choice.position] = choice
        return self._share(load)

    def _router(self, width: int, use: Use, holder: int) -> _Choice | None:
        """The latest choice among that many, if it was made near the module that holds the experts."""
        made = self._by_width.get(width, ())
        before = bisect.bisect_left(made, (use.position,))
        return made[before - 1] if before and self._is_near(made[before - 1], holder) else None

    def _choice_of_rows(self, rows: Fraction, use: Use) -> _Choice | None:
        """The latest choice, if it picked just that many. A router may score more experts than have weights."""
        before = bisect.bisect_left(self._positions, use.position)
        choice = self._choices[before - 1] if before else None
        is_ours = choice and choice.is_top and self._is_near(choice, self._weights[use.weight].module)
        return choice if choice and is_ours and choice.tokens * choice.picks == rows else None

    def _tokens_without_router(self, rows: int, use: Use, products: Mapping[int, Use]) -> int:
        """The routing is an input or a table. The tokens are the rows before they were repeated for their experts."""
        module, tokens = self._weights[use.weight].module, [rows]
        biases = {spec.shape for holder, spec in self._weights.values() if holder == module}
        for position in range(min(use.position, len(self._nodes) - 1), -1, -1):
            op, call = self._nodes[position][:2]
            if call < use.node.call:  # its caller's
                break
            others = [spec for spec in op.inputs if "float" in spec.dtype and len(spec.shape) > 1 and spec.numel]
            if position in products and (product := products[position]).among:
                tokens += [_rows(spec) for spec in others if spec != product.operand]
            elif op.name in _GATHERS and op.outputs[0].shape[:1] == (rows,):
                tokens += [spec.shape[0] for spec in others if len(spec.shape) == 2 and spec.shape not in biases]
        return min(tokens)

    def _is_near(self, choice: _Choice, holder: int) -> bool:
        """The search stops at a numbered module, which is a layer: another layer's router is not this one's."""
        line = self._ancestors(holder)[: _LEVELS + 1]
        layers = (module for module in line[1:] if self._modules[module].name.rpartition(".")[2].isdigit())
        return next(layers, line[-1]) in self._ancestors(choice.module)

    def _ancestors(self, module: int) -> list[int]:
        """From the module itself up to the root."""
        line = [module]
        while self._parents[line[-1]] >= 0:
            line.append(self._parents[line[-1]])
        return line

    def _common_ancestor(self, modules: Sequence[int]) -> int:
        # A module's descendants follow it without a gap, so the first and the last decide.
        return max(set(self._ancestors(min(modules))) & set(self._ancestors(max(modules))))


def _choice(position: int, node: Node, module: int) -> _Choice | None:
    op = node.op
    if (
        node.phase != "forward"
        or not op.outputs
        or op.outputs[-1].dtype != "int64"
        or "float" not in op.inputs[0].dtype
    ):
        return None
    scores, dim = op.inputs[0], op.args.get("dim", -1)
    if not scores.shape or not scores.numel or (width := scores.numel if dim is None else scores.shape[dim]) < 2:
        return None
    tokens = scores.numel // width
    picks = op.outputs[-1].numel // tokens
    return _Choice(position, module, tokens, width, picks, op.name == "aten::topk", node.call)


def _rows(vectors: TensorSpec) -> int:
    """They may be columns, of the shape [..., width, 1]."""
    return vectors.numel // (vectors.shape[-1] if vectors.shape[-1] > 1 else vectors.shape[-2])
