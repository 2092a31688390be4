"""The tokens that a model without weights is taken to choose: ordinary ones, which end no text."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.trace.outcomes import NeedsValues
from analyzer.trace.recording import Recording
from analyzer.trace.standins.choices import Choice
from analyzer.trace.standins.placeholders import Read
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.standins.values import BEAM, TOKEN, assume, compute, origins_in
from analyzer.trace.tensors import CPU
from analyzer.trace.torch_internals import clues
from analyzer.trace.torch_internals.dtensor import local_part
from analyzer.trace.torch_internals.objects import PARAMETER_FLAG, parameters_of
from handles import Op

LOOKUPS = frozenset({"aten::embedding", "aten::index", "aten::index_select"})
COMPARISONS = frozenset({"aten::eq", "aten::ne", "aten::not_equal", "aten::isin"})
MOST_TOKENS = 1 << 14  # that are traced one by one. A loop that only a token can end would never end.
_MOST_SPECIAL_IDS = 1 << 10  # a larger tensor that tokens are compared with is no list of special ones
_TAKE_SEVERAL = ("aten::topk", "aten::multinomial")
_PRODUCT = re.compile(r"(mm|matmul|linear|einsum)$")
_STRIDE = 7919  # a prime, between one turn's id and the next's. Whisper decodes a text again if it compresses well.


class Tokens:
    """A vocabulary is a table that the model looks rows up in, and a token is chosen out of a score for each row."""

    def __init__(self, recording: Recording, modules: Sequence[nn.Module]) -> None:
        self._recording, self._modules = recording, modules
        self._lookups: Counter[int] = Counter()  # by the rows of the table
        self._tables: set[int] | None = None
        self._turns = itertools.count()
        self._first: tuple[int, int] | None = None  # the rows of the first token's table, and its lookups until then
        self._special: set[int] = set()
        self._compared: dict[Any, bool] = {}  # what tokens were compared with, and whether it is in _special yet
        self._in_reach: set[int] = set()  # the numbers that the code had at hand at its latest read
        self._read: Read | None = None

    def note_lookup(self, name: str, table: StandIn) -> None:
        if table.dim() == 2 and (name == "aten::embedding" or getattr(table, PARAMETER_FLAG, False)):
            self._lookups[self._whole_rows.get(table.shape[0], table.shape[0])] += 1

    def choose(self, name: str, choice: Choice, results: list[StandIn]) -> None:
        """Give the results values, if the choice is among tokens."""
        if self._table_for(choice.width):
            self._assume_ids(results[-1], choice, choice.width, TOKEN)
        elif name in _TAKE_SEVERAL and len(choice.shape) <= 2 and (width := self._logits_width()):
            if choice.width % width == 0:  # a beam search, which goes by its candidates' scores too
                self._assume_ids(results[-1], choice, width, TOKEN | BEAM)
                for scores in results[:-1]:
                    assume(scores, lambda: choice.arranged(torch.linspace(-1, -2, choice.picks, device=CPU)), TOKEN)
            elif choice.width < width and choice.picks == 1 and self._first:  # a draw among the best few
                assume(results[-1], lambda: torch.zeros((), device=CPU), TOKEN)

    def note_gather(self, index: StandIn, result: StandIn) -> None:
        """A beam search that draws its candidates looks their scores up."""
        if origins_in(index) & BEAM and result.is_floating_point():
            assume(result, lambda: torch.full((), -1.0, device=CPU), TOKEN)

    def avoid(self, ids: Iterable[Any]) -> None:
        """Tokens were compared with these, which ``ids_compared`` gave."""
        self._compared = dict.fromkeys(ids, False) | self._compared

    def before_read(self, what: str) -> None:
        self._read = self._read or Read(self._recording, what)
        if what != "bool()":  # what Python then compares them with is out of the dispatcher's sight
            self._in_reach = clues.integers_in_reach()

    def unmet_request(self) -> NeedsValues | None:
        """After the pass. An index that was never looked up again may be a class, and must have decided no work."""
        if self._read is None or self._first is None:
            return None
        rows, lookups = self._first
        is_refused = self._lookups[rows] == lookups and self._read.may_have_decided(self._modules)
        return self._read.request if is_refused else None

    def _logits_width(self) -> int | None:
        """That of the latest product, if it gave a score for each token of a vocabulary."""
        ops = (node.op for node in reversed(self._recording.nodes))
        shape = next((op.outputs[0].shape for op in ops if _PRODUCT.search(op.name) and op.outputs), ())
        width = self._whole_rows.get(shape[-1], shape[-1]) if shape else 0
        return width if self._table_for(width) else None

    @functools.cached_property
    def _whole_rows(self) -> dict[int, int]:
        """Of the vocabularies whose table or head is divided among ranks, by the rows that this rank has."""
        sizes = {module.num_embeddings for module in self._modules if isinstance(module, nn.Embedding)}
        weights = (parameters_of(module).get("weight") for module in self._modules)
        divided = (weight for weight in weights if local_part(weight) is not weight and weight.dim() == 2)
        return {local_part(weight).shape[0]: weight.shape[0] for weight in divided if weight.shape[0] in sizes}

    def _table_for(self, width: int) -> int | None:
        """The rows of the table that scores of this width are for. Tables are often padded, or have spare rows."""
        if self._tables is None:  # a prompt that is given as embeddings is looked up nowhere
            generates = any(hasattr(type(module), "generate") for module in self._modules)
            self._tables = {m.num_embeddings for m in self._modules if generates and isinstance(m, nn.Embedding)}
        near = (rows for rows in (*self._lookups, *self._tables) if rows > 2 and abs(rows - width) <= 1 + width // 50)
        return min(near, key=lambda rows: abs(rows - width), default=None) if width > 2 else None

    def _assume_ids(self, indices: StandIn, choice: Choice, vocabulary: int, origins: int) -> None:
        """They are settled only when they are read, and by then the code has shown which ids it tests them for."""
        if (turn := next(self._turns)) == 0:
            rows = self._table_for(vocabulary) or 0
            self._first = rows, self._lookups[rows]
        elif turn > MOST_TOKENS and self._read:
            raise self._recording.stop(NeedsValues(f"the end of a text that goes on for over {MOST_TOKENS:,} tokens"))
        assume(indices, lambda: choice.arranged(self._ordinary_ids(choice, vocabulary, turn)), origins)

    def _ordinary_ids(self, choice: Choice, vocabulary: int, turn: int) -> Tensor:
        """From the second quarter of the vocabulary on, since special ids lie at its ends. Every beam is continued."""
        if choice.picks == choice.width:  # a ranking, of which a later choice takes one
            return torch.arange(choice.width, device=CPU)
        for ids in [ids for ids, is_known in self._compared.items() if not is_known]:
            self._special.update(numbers_in(ids))
            self._compared[ids] = True
        start = vocabulary // 4 + turn * _STRIDE % (vocabulary // 4 or 1)
        avoided = dict.fromkeys([*self._in_reach - self._special, *self._special])  # the last resort, in this order
        ordinary = (n for n in itertools.chain(range(start, vocabulary), range(start)) if n not in avoided)
        tokens = itertools.chain(ordinary, (n for n in avoided if 0 <= n < vocabulary))
        picks = (offset + token for token in tokens for offset in range(0, choice.width, vocabulary))
        return torch.tensor(list(itertools.islice(picks, choice.picks)), device=CPU)


def ids_compared(op: Op, inputs: list[StandIn]) -> list[Any]:
    """The constants in a comparison: numbers, and small tensors by their layout and value."""
    constants = [tensor for tensor in inputs if not origins_in(tensor) and tensor.numel() <= _MOST_SPECIAL_IDS]
    numbers = [value for value in op.args.values() if type(value) is int]
    return [*numbers, *((tensor.standin_layout, tensor.standin_storage.value) for tensor in constants)]


def numbers_in(ids: Any) -> list[int]:
    """Those in one item of ``ids_compared``. Run it unrecorded."""
    return [ids] if type(ids) is int else compute(*ids)[0].flatten().tolist()
