"""The one policy on the values that are assumed when a model on the meta device asks for some that it lacks.

==================  =====================================================================================
What is asked for   What is assumed
==================  =====================================================================================
An integer input    It is all ones, as a mask without padding is. That answers a yes or no, and no size.
A token             It is an ordinary one, and none of the ids that the code tests it for. So no text ends
                    early. A token is an index that is chosen out of scores for a vocabulary.
An expert           The experts take the tokens in turn. An expert is an index that is chosen out of as many
                    scores as the running layer has experts.
A picture           diffusers makes it of zeros, and its safety checker finds nothing.
Any other result    A placeholder, if no work follows, and none would with a much lower or higher one.
==================  =====================================================================================

Each gives a note once it is read. Anything else raises NeedsValues. With real weights nothing is assumed, since the
model can be run. The one exception is ``_HARMLESS_ANSWERS``, which change no count.

Assumed values are lazy values like any others, whose ``origins`` say what they rest on.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.notes import Note, NoteKind
from analyzer.trace.outcomes import Failed, NeedsValues, Outcome, Settings
from analyzer.trace.recording import Recording
from analyzer.trace.standins import choices
from analyzer.trace.standins.choices import CHOICES, LOOKUPS, Choice, Experts, Vocabularies
from analyzer.trace.standins.layout import Layout
from analyzer.trace.standins.placeholders import Read, placeholder
from analyzer.trace.standins.plans import Plan
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.standins.values import BEAM, EXPERT, ONES, TOKEN, Step, compute, made_up
from analyzer.trace.tensors import CPU
from analyzer.trace.torch_internals import clues
from analyzer.trace.torch_internals.objects import PARAMETER_FLAG

WATCHED = CHOICES | LOOKUPS | {"aten::gather"}  # operators on unknown values that the policy must see
MOST_TOKENS = 1 << 14  # that are traced one by one. A loop that only a token can end would never end.
_MOST_PLACEHOLDERS = 1 << 17  # likewise
_COMPARISONS = frozenset({"aten::eq", "aten::ne", "aten::isin", "aten::not_equal"})
_MOST_SPECIAL_IDS = 1 << 10  # a larger tensor that tokens are compared with is no list of special ones
_MAKES_PICTURES = re.compile(r"diffusers\.")
_CHECKS_PICTURES = re.compile(r"diffusers\..*safety_checker")

# Where torch itself reads a value that changes no shape and no count, by its module and the tensor's method.
_HARMLESS_ANSWERS = {
    ("torch.distributions.distribution", "__bool__"): True,  # are the arguments valid?
    ("torch.nn.modules.transformer", "__bool__"): False,  # is the mask causal? Attention counts as dense either way.
    ("torch.nn.modules.batchnorm", "__float__"): 1.0,  # how many batches were seen?
}


def harmless_answer(method: str) -> Any:
    return _HARMLESS_ANSWERS.get((clues.calling_module(), method))


class Assumptions:
    """Those of one pass. The executor consults it only where a tensor of the user's is on the meta device."""

    def __init__(self, recording: Recording, settings: Settings, modules: Sequence[nn.Module]) -> None:
        self._recording, self._settings, self._modules = recording, settings, modules
        self._vocabularies, self._experts = Vocabularies(recording, modules), Experts(recording, modules)
        self._searched_ids: dict[Step, list[Any]] = {}  # for each integer input, what ``isin`` has looked for in it
        self._special_ids: set[int] = set()
        self._compared: dict[Any, bool] = {}  # what tokens were compared with, and whether it is in _special_ids yet
        self._turns = itertools.count()
        self._first_token: tuple[int, int] | None = None  # the rows of its table, and the lookups in that until then
        self._token_read: Read | None = None
        self._dealt: Counter[tuple] = Counter()  # experts that each row has had, in one call
        self._routings: dict[Any, Step] = {}
        self._routing_note: Note | None = None
        self._placeholder_read: Read | None = None
        self._placeholders = 0

    # Integer inputs

    def ones(self, dtype: torch.dtype, nbytes: int) -> tuple[Step, int]:
        """The value of an integer input. If it is searched for the padding's id, it holds a number that is not that."""
        searched: list[Any] = []

        def make() -> list[torch.UntypedStorage]:
            avoided = {number for value in searched for number in _numbers_in(value)}
            fill = next(number for number in itertools.count(1) if number not in avoided)
            return [torch.full((nbytes // dtype.itemsize,), fill, dtype=dtype, device=CPU).untyped_storage()]

        step = made_up(make, ONES)
        self._searched_ids[step] = searched
        return step, 0

    # Tokens and experts

    def watch(self, plan: Plan, inputs: list[StandIn], results: list[StandIn]) -> None:
        """Give values to the results of a WATCHED operator on unknown values, where the policy has any."""
        name = plan.operator.name
        if name in LOOKUPS:
            if inputs[0].dim() == 2 and (name == "aten::embedding" or getattr(inputs[0], PARAMETER_FLAG, False)):
                self._vocabularies.lookups[inputs[0].shape[0]] += 1
        elif name == "aten::gather":  # a beam search that samples takes its candidates' scores so
            if _origins(inputs[1]) & BEAM and plan.fresh and inputs[0].is_floating_point():
                scores = functools.partial(torch.full, (), -1.0, device=CPU)
                results[0].standin_storage.value = _filled(plan.fresh[0][1], scores, TOKEN), 0
        elif choice := choices.choice_of(plan):
            self._choose(choice, results, is_top=name in ("aten::topk", "aten::multinomial"))

    def _choose(self, choice: Choice, results: list[StandIn], *, is_top: bool) -> None:
        indices = results[-1]
        if (layer := self._experts.layer_with(choice.width)) is not None:
            indices.standin_storage.value = self._route(choice, indices.standin_layout, layer), 0
        elif self._vocabularies.table_for(choice.width):
            indices.standin_storage.value = self._tokens(choice, indices.standin_layout, choice.width, TOKEN), 0
        elif is_top and len(choice.shape) <= 2 and (width := self._vocabularies.width_of_logits()):
            if choice.width % width == 0:  # a beam search, which goes by its candidates' scores too
                indices.standin_storage.value = self._tokens(choice, indices.standin_layout, width, TOKEN | BEAM), 0
                for scores in results[:-1]:
                    falling = functools.partial(choices.falling_scores, choice)
                    scores.standin_storage.value = _filled(scores.standin_layout, falling, TOKEN), 0
            elif choice.width < width and choice.picks == 1:  # a draw among the best few tokens
                first = functools.partial(torch.zeros, (), device=CPU)
                indices.standin_storage.value = _filled(indices.standin_layout, first, TOKEN), 0

    def _tokens(self, choice: Choice, layout: Layout, vocabulary: int, origins: int) -> Step:
        """They are settled only when they are read, and by then the code has shown which ids it tests them for."""
        if (turn := next(self._turns)) == 0:
            rows = self._vocabularies.table_for(vocabulary) or 0
            self._first_token = rows, self._vocabularies.lookups[rows]
        elif turn > MOST_TOKENS and self._token_read:
            raise self._recording.stop(NeedsValues(f"the end of a text that goes on for over {MOST_TOKENS:,} tokens"))
        return _filled(layout, lambda: choices.ordinary_tokens(choice, vocabulary, turn, self._special()), origins)

    def _special(self) -> set[int]:
        for value in [value for value, is_counted in self._compared.items() if not is_counted]:
            self._special_ids.update(_numbers_in(value))
            self._compared[value] = True
        return self._special_ids

    def _route(self, choice: Choice, layout: Layout, layer: int) -> Step:
        """A router that picks one expert after another gets another each time."""
        self._routing_note = self._routing_note or Note(NoteKind.BALANCED_ROUTING, layer, str(choice.width))
        key = self._recording.scopes.position, choice.shape
        first = self._dealt[key] % choice.width
        self._dealt[key] += choice.picks
        step = _filled(layout, functools.partial(choices.balanced, choice, first), EXPERT)
        return self._routings.setdefault((choice, layout, first), step)

    def follow(self, step: Step, inputs: list[StandIn]) -> Step | None:
        """The step to use for an operator on assumed values. None if its result is not to be assumed."""
        if step.origins == EXPERT:
            return self._shared(step)
        if step.plan.operator.name not in _COMPARISONS:
            return step
        tokens = [tensor for tensor in inputs if _origins(tensor) & TOKEN]
        if len(tokens) > 1:  # whether two tokens agree, as a draft's and its verifier's may, is not assumed
            return None
        others = [t for t in inputs if not _origins(t) and t.numel() <= _MOST_SPECIAL_IDS]
        ids = [(tensor.standin_layout, tensor.standin_storage.value) for tensor in others]
        ids += [value for value in step.plan.work.op.args.values() if type(value) is int]
        if tokens:
            self._compared = dict.fromkeys(ids, False) | self._compared
        elif step.plan.operator.name == "aten::isin":
            self._searched_ids.get(inputs[0].standin_storage.value[0], []).extend(ids)
        return step

    def _shared(self, step: Step) -> Step:
        """Every layer is routed alike, so what follows from a routing is computed once for all of them."""
        key: list[Any] = [step.plan]
        for _, value in step.sources:
            if value is None or value[0].origins:
                key.append(value)
            elif value[0].plan and not value[0].plan.reads:  # such as zeros
                key.append(value[0].plan)
            else:
                return step
        return self._routings.setdefault(tuple(key), step)

    # Reads

    def permits(self, origins: int, *, yes_or_no: bool) -> bool:
        """Whether a value that rests on assumptions may be read. A prompt may be, to choose what follows it."""
        return yes_or_no or not origins & ONES or bool(origins & TOKEN or self._vocabularies.width_of_logits())

    def before_read(self, origins: int, what: str) -> None:
        """A value that rests on assumptions is about to be computed and to decide something."""
        recording = self._recording
        if origins & TOKEN:
            self._token_read = self._token_read or Read(recording, what)
            if what != "bool()":  # what Python then compares it with is out of the dispatcher's sight
                self._special_ids |= clues.integers_in_reach()
            recording.note(NoteKind.ASSUMED_TOKENS)
        elif origins & ONES and NoteKind.ASSUMED_ONES not in recording.notes:
            recording.note(NoteKind.ASSUMED_ONES, NeedsValues(what).summary)
        if origins & EXPERT and self._routing_note:
            recording.notes.setdefault(NoteKind.BALANCED_ROUTING, self._routing_note)

    def placeholder_for(self, layout: Layout, method: str, what: str) -> Tensor | None:
        """For a read of unknown values. None if there is none: a yes or no is asked only to decide something."""
        recording, reader = self._recording, clues.calling_module()
        is_picture = method == "numpy" and len(layout.shape) > 2 and _MAKES_PICTURES.match(reader)
        if is_picture or _CHECKS_PICTURES.match(reader):
            recording.note(NoteKind.PLACEHOLDERS, f"a picture at {NeedsValues(what).short_line}")
            return torch.zeros((), dtype=layout.dtype, device=CPU).expand(layout.shape)
        if method == "__bool__" or (method == "item" and layout.dtype is torch.bool) or clues.is_inside_operator():
            return None
        read = self._placeholder_read = self._placeholder_read or Read(recording, what)
        self._placeholders += 1
        if read.is_followed_by_work() or self._placeholders > _MOST_PLACEHOLDERS:
            raise recording.stop(read.request)
        if method == "numpy" and layout.dtype.is_floating_point:
            recording.note_escape()
        recording.note(NoteKind.PLACEHOLDERS, read.request.summary)
        return placeholder(layout, self._settings.placeholder)

    def conclude(self, outcome: Outcome) -> None:
        """After the pass, refuse what has turned out to be outside the policy."""
        has_failed = isinstance(outcome.obstacle, Failed)
        if outcome.obstacle and not has_failed:
            return
        if self._token_read and self._first_token:
            rows, lookups = self._first_token
            # An index that was never looked up again may be a class, which then must have decided nothing.
            if self._vocabularies.lookups[rows] == lookups and self._token_read.may_have_decided(self._modules):
                outcome.obstacle = self._token_read.request
        if read := self._placeholder_read:
            if read.may_have_decided(self._modules) or (has_failed and not self._settings.placeholder):
                outcome.obstacle = read.request
            outcome.placeholder_request, outcome.operators_after_placeholder = read.request, read.operators_since()


def _origins(tensor: StandIn) -> int:
    value = tensor.standin_storage.value
    return value[0].origins if value else 0


def _numbers_in(value: Any) -> list[int]:
    """``value`` is a number, or a tensor's layout and value."""
    return [value] if type(value) is int else compute(*value)[0].flatten().tolist()


def _filled(layout: Layout, contents: Callable[[], Tensor], origins: int) -> Step:
    """The step for a new tensor, whose contents have its number of elements, or one."""

    def make() -> list[torch.UntypedStorage]:
        storage, made = torch.UntypedStorage(layout.nbytes, device=CPU), contents()
        layout.view(storage).copy_(made.reshape(layout.shape) if made.dim() else made)
        return [storage]

    return made_up(make, origins)
