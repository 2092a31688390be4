"""Operators that pick indices out of scores: what they choose among, and the indices that are made up for them.

``assumptions.py`` says when these are used.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.trace.recording import Recording
from analyzer.trace.standins.plans import Plan
from analyzer.trace.tensors import CPU

CHOICES = frozenset(f"aten::{name}" for name in "argmax argmin max min topk multinomial sort argsort".split())
LOOKUPS = frozenset({"aten::embedding", "aten::index", "aten::index_select"})
_PRODUCT = re.compile(r"(mm|matmul|linear|einsum)$")
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CALLERS_SEARCHED = 3  # a router, the layer that holds it and the experts, and one wrapper between the two
_LEVELS_SEARCHED = 3  # of modules below each of those


class Choice(NamedTuple):
    """For each of ``rows``, ``picks`` indices out of ``width``, along ``dim`` of the scores."""

    rows: int
    width: int
    picks: int
    dim: int
    shape: tuple[int, ...]  # of the scores

    def arranged(self, table: Tensor) -> Tensor:
        """A table of [rows, picks], with the dimensions in the scores' order."""
        others = self.shape[: self.dim] + self.shape[self.dim + 1 :]
        return table.expand(self.rows, self.picks).reshape(*others, self.picks).movedim(-1, self.dim)


def choice_of(plan: Plan) -> Choice | None:
    """None for an overload that gives no indices, and for scores that are empty or no floats."""
    op = plan.work.op
    if not (plan.fresh and plan.fresh[-1][1].dtype is torch.int64 and "float" in op.inputs[0].dtype):
        return None
    shape, dim = op.inputs[0].shape, op.args.get("dim", -1)
    if dim is None or not shape:
        shape, dim = (math.prod(shape),), 0
    if not all(shape):
        return None
    rows = math.prod(shape) // shape[dim]
    return Choice(rows, shape[dim], math.prod(plan.fresh[-1][1].shape) // rows, dim % len(shape), shape)


class Vocabularies:
    """A vocabulary is a table that the model looks rows up in."""

    def __init__(self, recording: Recording, modules: Sequence[nn.Module]) -> None:
        self._recording, self._modules = recording, modules
        self.lookups: Counter[int] = Counter()  # by the rows of the table
        self._tables: set[int] | None = None

    def table_for(self, width: int) -> int | None:
        """The rows of the table that scores of this width are for. Tables are often padded, or have spare rows."""
        if self._tables is None:  # a prompt that is given as embeddings is looked up nowhere
            generates = any(hasattr(type(module), "generate") for module in self._modules)
            self._tables = {m.num_embeddings for m in self._modules if generates and isinstance(m, nn.Embedding)}
        near = (rows for rows in (*self.lookups, *self._tables) if rows > 2 and abs(rows - width) <= 1 + width // 50)
        return min(near, key=lambda rows: abs(rows - width), default=None) if width > 2 else None

    def width_of_logits(self) -> int | None:
        """That of the latest product, if it gave a score for each token of a vocabulary."""
        ops = (node.op for node in reversed(self._recording.nodes))
        shape = next((op.outputs[0].shape for op in ops if _PRODUCT.search(op.name)), ())
        return shape[-1] if shape and self.table_for(shape[-1]) else None


class Experts:
    def __init__(self, recording: Recording, modules: Sequence[nn.Module]) -> None:
        self._scopes, self._modules = recording.scopes, modules
        self._holders: dict[tuple[int, int], bool] = {}

    def layer_with(self, count: int) -> int | None:
        """The running module, or a near caller of it, that holds ``count`` experts."""
        call = self._scopes.current
        for _ in range(_CALLERS_SEARCHED if count > 1 else 0):
            module, caller = self._scopes.calls[call]
            if (module, count) not in self._holders:
                self._holders[module, count] = self._holds(call, count)
            if self._holders[module, count]:
                return module
            if (call := caller) < 0:
                break
        return None

    def _holds(self, call: int, count: int) -> bool:
        """Experts wait for the choice. A list that has run in this call already is of layers, or of exits."""
        calls, modules = self._scopes.calls, self._modules
        if calls[call].module >= len(modules):
            return False
        has_run = {id(modules[made.module]) for made in calls[call + 1 :] if made.module < len(modules)}
        for part in _near(modules[calls[call].module], _LEVELS_SEARCHED):
            if any("expert" in name and type(value) is int and value == count for name, value in vars(part).items()):
                return True
            if id(part) in has_run:
                continue
            if isinstance(part, _LISTS) and len(part) == count and has_run.isdisjoint(map(id, part.modules())):
                return True
            stacks = (weight for weight in part.parameters(recurse=False) if not nn.parameter.is_lazy(weight))
            if not hasattr(part, "kernel_size") and any(w.dim() == 3 and w.shape[0] == count for w in stacks):
                return True
        return False


def _near(module: nn.Module, levels: int) -> Iterator[nn.Module]:
    yield module
    for child in module.children() if levels > 1 else ():
        yield from _near(child, levels - 1)


def balanced(choice: Choice, first: int) -> Tensor:
    """Experts are dealt to the rows in turn, from ``first`` on. A whole ranking starts one later in each row."""
    step = 1 if choice.picks == choice.width else choice.picks
    starts = torch.arange(choice.rows, device=CPU)[:, None] * step + first
    return choice.arranged((starts + torch.arange(choice.picks, device=CPU)) % choice.width)


def ordinary_tokens(choice: Choice, vocabulary: int, turn: int, special: Collection[int]) -> Tensor:
    """Ids from the second quarter of the vocabulary, since special ones lie at its ends. Each turn has the next.

    A beam search chooses among the vocabulary once for each beam, and every beam is continued.
    """
    if choice.picks == choice.width:  # a ranking, of which a later choice takes one
        return choice.arranged(torch.arange(choice.width, device=CPU))
    beams, start = choice.width // vocabulary, vocabulary // 4 + turn % (vocabulary // 4 or 1)
    usual = (token for token in itertools.chain(range(start, vocabulary), range(start)) if token not in special)
    tokens = itertools.chain(usual, (token for token in special if 0 <= token < vocabulary))
    picks: Any = (beam * vocabulary + token for token in tokens for beam in range(beams))
    return choice.arranged(torch.tensor(list(itertools.islice(picks, choice.picks)), device=CPU))


def falling_scores(choice: Choice) -> Tensor:
    """Log-probabilities, the best first."""
    return choice.arranged(torch.linspace(-1, -2, choice.picks, device=CPU))
