"""The one policy on the values that are assumed when a model on the meta device asks for some that it lacks.

An integer input   is all ones, as a mask without padding is. That answers a yes or no, and gives no size.
A token            is an ordinary one, and none of the ids that the code tests it for, so no text ends early. It is an
                   index that is chosen out of the scores for a vocabulary. See ``tokens.py``.
An expert          is the next in turn, and its gate is above zero. It is an index that is chosen out of as many scores
                   as the running layer has experts. See ``routing.py``.
A picture          that diffusers makes is all zeros, and its safety checker finds nothing.
Any other result   gets a placeholder if no work follows, and none would with a much lower or higher one. See
                   ``placeholders.py``, and ``retry.py`` for the passes that try those.

Each gives a note once it is read, and anything else raises NeedsValues. With real weights the model is run instead,
but for the picture of a function or a pipeline, which could take hours. Apart from all this are the
``_HARMLESS_ANSWERS``, which change no count and need no note.

Assumed values are lazy values like any others, whose ``origins`` say what they rest on.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.notes import NoteKind
from analyzer.trace.outcomes import Failed, NeedsValues, Outcome, Settings
from analyzer.trace.recording import Recording
from analyzer.trace.standins.choices import CHOICES, choice_of
from analyzer.trace.standins.layout import Layout
from analyzer.trace.standins.placeholders import Read, placeholder
from analyzer.trace.standins.plans import Plan
from analyzer.trace.standins.routing import WEIGHINGS, Routing, origins_after_gates
from analyzer.trace.standins.tensor import StandIn
from analyzer.trace.standins.tokens import COMPARISONS, LOOKUPS, Tokens, ids_compared, numbers_in
from analyzer.trace.standins.values import EXPERT, GATE, ONES, TOKEN, Step, defer, made_up, origins_in
from analyzer.trace.tensors import CPU, tensors_in
from analyzer.trace.torch_internals import clues

_MOST_PLACEHOLDERS = 1 << 17  # a loop that only a value can end would never end
_MAKES_PICTURES = re.compile(r"diffusers\.")
_CHECKS_PICTURES = re.compile(r"diffusers\..*safety_checker")
_ADJUSTS_LOGITS = "transformers.generation.logits_process"  # what it decides can only change which token is chosen
_ENDS_TEXT = "transformers.generation.stopping_criteria"  # its every any() asks for a match, as with a stop string

# Where torch itself reads a value that changes no shape and no count, by its module and the tensor's method.
_HARMLESS_ANSWERS = {
    ("torch.distributions.distribution", "__bool__"): True,  # are the arguments valid?
    ("torch.nn.modules.transformer", "__bool__"): False,  # is the mask causal? Attention counts as dense either way.
    ("torch.nn.modules.batchnorm", "__float__"): 1.0,  # how many batches were seen?
}


def harmless_answer(method: str) -> Any:
    return _HARMLESS_ANSWERS.get((clues.calling_module(), method))


class Assumptions:
    """Those of one pass."""

    def __init__(self, recording: Recording, settings: Settings, modules: Sequence[nn.Module]) -> None:
        self._recording, self._settings, self._modules = recording, settings, modules
        self._tokens, self._routing = Tokens(recording, modules), Routing(recording, modules)
        self.watched = {*CHOICES, *LOOKUPS, "aten::gather", "aten::any"}  # the operators that ``watch`` must see
        self._searched: dict[Step, list[Any]] = {}  # for each integer input, the ids that were looked for in it
        self._placeholder_read: Read | None = None
        self._placeholders = 0

    def ones(self, dtype: torch.dtype, nbytes: int) -> tuple[Step, int]:
        """The value of an integer input. If 1 is the padding's id that it is searched for, it holds the next number."""
        searched: list[Any] = []

        def make() -> list[torch.UntypedStorage]:
            avoided = {number for ids in searched for number in numbers_in(ids)}
            fill = next(number for number in itertools.count(1) if number not in avoided)
            return [torch.full((nbytes // dtype.itemsize,), fill, dtype=dtype, device=CPU).untyped_storage()]

        step = made_up(make, ONES)
        self._searched[step] = searched
        return step, 0

    def watch(self, plan: Plan, args: tuple, kwargs: dict, inputs: list[StandIn], result: Any) -> Step | None:
        """Give values to the results of an operator on unknown ones. Returns the step for an input that it writes."""
        name = plan.operator.name
        if name in WEIGHINGS:
            if self._routing.is_weighing(plan, inputs, result):
                step = self._routing.weighed(defer(plan, args, kwargs, inputs))
                result.standin_storage.value = step, 0
                return step
        elif name == "aten::any":
            if clues.models_module() == _ENDS_TEXT:
                result.standin_storage.value = _no_match(plan), 0
        elif name in LOOKUPS:
            self._tokens.note_lookup(name, inputs[0])
        elif name == "aten::gather" and plan.fresh:
            self._tokens.note_gather(inputs[1], result)
        elif choice := choice_of(plan):
            results = tensors_in(result)
            if self._routing.choose(choice, results[-1]):
                self.watched |= WEIGHINGS
            else:
                self._tokens.choose(name, choice, results)
        return None

    def follow(self, step: Step, inputs: list[StandIn]) -> Step | None:
        """The step to use for an operator on assumed values. None if its result is not to be assumed."""
        if step.plan.operator.name == "aten::any" and clues.models_module() == _ENDS_TEXT:
            return _no_match(step.plan)
        if step.origins & GATE:
            if (origins := origins_after_gates(step)) is None:
                return None
            step.origins = origins
        if step.origins & ~GATE == EXPERT:
            return self._routing.shared(step)
        if step.plan.operator.name in COMPARISONS:
            op, tokens = step.plan.work.op, sum(bool(origins_in(tensor) & TOKEN) for tensor in inputs)
            if tokens > 1:  # whether two tokens agree, as a draft's and its verifier's may, is not assumed
                return None
            if tokens:
                self._tokens.avoid(ids_compared(op, inputs))
            elif op.name == "aten::isin":
                self._searched.get(inputs[0].standin_storage.value[0], []).extend(ids_compared(op, inputs))
        return step

    def permits(self, origins: int, what: str, *, yes_or_no: bool) -> bool:
        """Whether a value with these origins may be read. A prompt may be, to choose what follows it."""
        if origins & GATE:
            return what in ("aten::nonzero", "aten::nonzero_numpy", "aten::where")
        if origins & TOKEN and "unique" in what:  # that too is a test of whether tokens agree
            return False
        return yes_or_no or not origins & ONES or bool(origins & TOKEN) or clues.models_module() == _ADJUSTS_LOGITS

    def before_read(self, origins: int, what: str) -> None:
        """A value that rests on assumptions is about to be computed, and to decide something."""
        recording = self._recording
        if origins & TOKEN:
            self._tokens.before_read(what)
            recording.note(NoteKind.ASSUMED_TOKENS)
        elif origins & ONES and NoteKind.ASSUMED_ONES not in recording.notes:
            recording.note(NoteKind.ASSUMED_ONES, NeedsValues(what).summary)
        if origins & EXPERT and self._routing.note:
            recording.notes.setdefault(NoteKind.BALANCED_ROUTING, self._routing.note)

    def picture_for(self, layout: Layout, method: str) -> Tensor | None:
        """For a read of unknown values, if diffusers makes a picture of them or checks one. Work may follow."""
        reader = clues.calling_module()
        is_picture = method == "numpy" and len(layout.shape) > 2 and _MAKES_PICTURES.match(reader)
        if not (is_picture or _CHECKS_PICTURES.match(reader)):
            return None
        self._recording.note(NoteKind.BLANK_PICTURE)
        return _zeros(layout)

    def placeholder_for(self, layout: Layout, method: str, what: str) -> Tensor | None:
        """For any other read of unknown values. None if there is none: a yes or no is asked to decide something."""
        recording, reader = self._recording, clues.calling_module()
        if method == "__bool__" and reader == _ADJUSTS_LOGITS:
            recording.note(NoteKind.ASSUMED_TOKENS)
            return _zeros(layout)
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
        outcome.obstacle = outcome.obstacle or self._tokens.unmet_request()
        if read := self._placeholder_read:
            if read.may_have_decided(self._modules) or (has_failed and not self._settings.placeholder):
                outcome.obstacle = read.request
            outcome.placeholder_request, outcome.operators_after_placeholder = read.request, read.operators_since()


def _no_match(plan: Plan) -> Step:
    nbytes = plan.fresh[0][1].nbytes
    return made_up(lambda: [torch.zeros(nbytes, dtype=torch.bool, device=CPU).untyped_storage()], TOKEN)


def _zeros(layout: Layout) -> Tensor:
    return torch.zeros((), dtype=layout.dtype, device=CPU).expand(layout.shape)
