"""The experts that a router without weights is taken to choose: each in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.notes import Note, NoteKind
from analyzer.trace.recording import Recording
from analyzer.trace.standins.choices import Choice
from analyzer.trace.standins.layout import Layout
from analyzer.trace.standins.plans import Plan
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.standins.values import EXPERT, GATE, Step, assume, made_up, origins_in
from analyzer.trace.tensors import CPU

# These can weigh a routing by its gates, which are unknown. The result is zero just where an expert was not chosen.
WEIGHINGS = frozenset(f"aten::{name}" for name in "scatter scatter_ mul div".split())
_KEEP_ZEROS = frozenset(f"aten::{name}" for name in "to _to_copy type_as clone contiguous reshape mul add".split())
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CALLERS_SEARCHED = 3  # a router, the layer that holds it and the experts, and one wrapper between the two
_LEVELS_SEARCHED = 3  # of modules, from each of those down


class Routing:
    def __init__(self, recording: Recording, modules: Sequence[nn.Module]) -> None:
        self._scopes, self._modules = recording.scopes, modules
        self.note: Note | None = None  # on the first routing
        self._holders: dict[tuple[int, int], bool] = {}  # whether a module holds so many experts
        self._unequal: dict[tuple[int, int], bool] = {}  # whether they differ in size
        self._widths: set[int] = set()
        self._dealt: Counter[tuple] = Counter()  # the experts that each row has had, in one call
        self._steps: dict[tuple, Step] = {}

    def choose(self, choice: Choice, indices: StandIn) -> bool:
        """Give the indices values, if the choice is among experts. A second choice in one call gets other ones."""
        if (layer := self._layer_with(choice.width)) is None:
            return False
        if choice.rows * choice.picks < choice.width and self._has_unequal_experts(layer, choice.width):
            return False  # there is no even spread, and the count would be that of whichever comes first
        self.note = self.note or Note(NoteKind.BALANCED_ROUTING, layer, str(choice.width))
        self._widths.add(choice.width)
        call = self._scopes.position, choice.shape
        first = self._dealt[call] % choice.width
        self._dealt[call] += choice.picks
        step = assume(indices, lambda: _balanced(choice, first), EXPERT)
        indices.standin_storage.value = self._steps.setdefault((choice, indices.standin_layout, first), step), 0
        return True

    def shared(self, step: Step) -> Step:
        """Every layer is routed alike, so what follows from a routing is computed once for all of them."""
        key: list[Any] = [step.plan]
        for _, value in step.sources:
            if value is None or value[0].origins:
                key.append(value)
            elif value[0].plan and not value[0].plan.reads:  # such as zeros
                key.append(value[0].plan)
            else:
                return step
        return self._steps.setdefault(tuple(key), step)

    def is_weighing(self, plan: Plan, inputs: list[StandIn], result: StandIn) -> bool:
        """Whether one of WEIGHINGS gives a gate for each expert, from a routing and the gates of those chosen."""
        if result.dim() < 2 or result.shape[-1] not in self._widths or not result.is_floating_point():
            return False
        routed = [bool(origins_in(tensor) & EXPERT) for tensor in inputs]
        if plan.operator.name.startswith("aten::scatter"):
            return routed[1] and inputs[0].standin_storage.value is not None
        return routed[0] or (routed[-1] and plan.operator.name == "aten::mul")

    def weighed(self, step: Step) -> Step:
        """The step of a weighing, with ones for its unknown gates."""
        step.origins |= GATE
        step.sources = [(layout, value or self._unit_gates(layout)) for layout, value in step.sources]
        return self.shared(step)

    def _unit_gates(self, layout: Layout) -> tuple[Step, int]:
        size = layout.nbytes // layout.dtype.itemsize
        step = made_up(lambda: [torch.ones(size, dtype=layout.dtype, device=CPU).untyped_storage()], EXPERT | GATE)
        return self._steps.setdefault((layout,), step), 0

    def _layer_with(self, count: int) -> int | None:
        """The running module, or a near caller of it, that holds ``count`` experts."""
        call = self._scopes.current
        for _ in range(_CALLERS_SEARCHED if count > 1 else 0):
            module, caller = self._scopes.calls[call]
            if (module, count) not in self._holders:
                self._holders[module, count] = module < len(self._modules) and self._holds(call, count)
            if self._holders[module, count]:
                return module
            if (call := caller) < 0:
                break
        return None

    def _has_unequal_experts(self, layer: int, count: int) -> bool:
        if (layer, count) not in self._unequal:
            parts = _near(self._modules[layer], _LEVELS_SEARCHED)
            lists = (part for part in parts if isinstance(part, _LISTS) and len(part) == count)
            self._unequal[layer, count] = any(len({*map(_shapes_in, part.children())}) > 1 for part in lists)
        return self._unequal[layer, count]

    def _holds(self, call: int, count: int) -> bool:
        """Experts wait for the choice. A list that has run in this call already is one of layers, or of exits."""
        calls, modules = self._scopes.calls, self._modules
        has_run = {id(modules[made.module]) for made in calls[call + 1 :] if made.module < len(modules)}
        for part in _near(modules[calls[call].module], _LEVELS_SEARCHED):
            if any("expert" in name and type(value) is int and value == count for name, value in vars(part).items()):
                return True
            if id(part) in has_run or hasattr(part, "kernel_size"):  # a convolution's weight is no stack of matrices
                continue
            if isinstance(part, _LISTS) and len(part) == count and has_run.isdisjoint(map(id, part.modules())):
                return True
            weights = (weight for weight in part.parameters(recurse=False) if not nn.parameter.is_lazy(weight))
            if any(weight.dim() == 3 and weight.shape[0] == count for weight in weights):
                return True
        return False


def origins_after_gates(step: Step) -> int | None:
    """Of an operator on gates, of which nothing is known but where they are zero. None if it needs more than that."""
    op = step.plan.work.op
    is_bool = bool(op.outputs) and op.outputs[0].dtype == "bool"
    if op.name in ("aten::gt", "aten::ne", "aten::eq"):
        return step.origins & ~GATE if op.args["other"] == 0 else None
    if op.name not in _KEEP_ZEROS or (op.name == "aten::add" and len(op.inputs) < 2):
        return None
    return step.origins & ~GATE if is_bool else step.origins if "float" in op.outputs[0].dtype else None


def _near(module: nn.Module, levels: int) -> Iterator[nn.Module]:
    yield module
    for child in module.children() if levels > 1 else ():
        yield from _near(child, levels - 1)


def _shapes_in(module: nn.Module) -> tuple:
    return tuple(weight.shape for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _balanced(choice: Choice, first: int) -> Tensor:
    """Experts are dealt to the rows in turn, from ``first`` on. A whole ranking starts one later in each row."""
    step = 1 if choice.picks == choice.width else choice.picks
    starts = torch.arange(choice.rows, device=CPU)[:, None] * step + first
    return choice.arranged((starts + torch.arange(choice.picks, device=CPU)) % choice.width)
