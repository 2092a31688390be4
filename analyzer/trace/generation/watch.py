"""Follow transformers' ``generate`` through the methods that its loops call. Their private names are all here."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from analyzer.errors import AnalysisError
from analyzer.graph import Generation, Graph, Span
from analyzer.notes import Note, NoteKind
from analyzer.progress import report_progress
from analyzer.trace.generation.growth import Growth
from analyzer.trace.generation.schedule import Schedule, Stops, lengths_named_in
from analyzer.trace.job import Job
from analyzer.trace.recording import Recording

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # each is its name in an output and in forward
MOST_OPERATORS = 10_000_000  # in one trace; so many take several minutes and gigabytes
_ASKS_TO_GO_ON = "_has_unfinished_sequences"
_MAKES_INPUTS = "prepare_inputs_for_generation"
_TOKENIZERS_SETTING = "TOKENIZERS_PARALLELISM"  # generate turns it off for the process when it would compile
_PLAIN_CRITERIA = {"MaxLengthCriteria", "EosTokenCriteria"}  # they keep no state from step to step
_PROCESSORS_WITH_STATE = re.compile("Unbatched|SynthID")  # of transformers' own; guidance has a second cache
_KEPT_FROM_EACH_STEP = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass
class Loop:
    """One run of the loop. Whisper has one for each window of audio."""

    model: Any
    config: Any
    max_length: int | None
    may_skip: bool
    rounds: int = 0  # that were traced; the first is the prefill's
    sequences: int = 0
    prompt: int = 0
    unseen: int = 0  # tokens of the prompt that came as embeddings, and so are not among the ids
    length: int = 0  # of the step under way
    cache: Any = None
    stops: Stops | None = None
    growth: Growth = field(default_factory=Growth)
    traced: dict[int, int] = field(default_factory=dict)  # a step's length -> its place among the spans
    gaps: list[range] = field(default_factory=list)

    @property
    def steps(self) -> range:
        """Those of decoding."""
        return range(self.prompt + 1, (self.max_length or 0) + self.unseen)


class GenerationWatch:
    """With a ``schedule``, steps are left out. ``measure_cache`` is given each loop's cache when it ends."""

    def __init__(
        self, job: Job, recording: Recording, schedule: Schedule | None, measure_cache: Callable[[Any], None]
    ) -> None:
        is_generate = job.method == "generate"  # all the work then belongs to a stage
        self.loops: list[Loop] = []
        self._job, self._measure_cache = job, measure_cache
        self._compiles = False
        self._processors: Sequence[Any] = ()  # of the loop that is about to begin
        self._recording, self._schedule = recording, schedule
        self._loop: Loop | None = None  # a loop inside another's step, such as a draft model's, is part of that step
        self._starts = [(0, 0, "prefill" if is_generate else "")]  # of each span: its first node and call, its stage
        self._stage_after = "decode" if is_generate else ""

    @contextmanager
    def watching(self, models: Sequence[nn.Module]) -> Iterator[None]:
        """``models`` are a sandbox's."""
        listeners: dict[str, Callable[..., Any]] = {
            "_prepare_generation_config": self._generate_begins,
            "_get_logits_processor": self._processors_are_made,
            "_get_stopping_criteria": self._loop_begins,
            _ASKS_TO_GO_ON: self._round_begins,
            "_valid_auto_compile_criteria": self._would_compile,
        }
        for model in models:
            for name, listener in listeners.items():
                _listen(model, name, listener)
        try:
            yield
        finally:
            for model in models:  # or they would keep the copy, and its tensors, alive
                for name in (*listeners, _MAKES_INPUTS):
                    vars(model).pop(name, None)

    def describe(self, graph: Graph) -> None:
        """Enter what was generated in the graph of the pass."""
        loops = self.loops
        if not (sequences := sum(loop.sequences for loop in loops)):  # there was none, or it was not the usual one
            return
        prompts = sum(loop.sequences * loop.prompt for loop in loops)
        answers = sum(loop.sequences * (loop.length + 1 - loop.prompt) for loop in loops)
        graph.generation = Generation(sequences, round(prompts / sequences), round(answers / sequences))
        graph.decoding_steps = sum(loop.length - loop.prompt for loop in loops)
        graph.spans, graph.compiles_decoding = self._spans(), self._compiles
        if any(loop.gaps for loop in loops):
            graph.add_note(Note(NoteKind.SKIPPED_STEPS, detail=str(sum(len(loop.traced) for loop in loops))))

    def _spans(self) -> tuple[Span, ...]:
        """Each gap's steps are shared between the two steps beside it, which is exact on a straight line."""
        times = [1] * len(self._starts)
        for loop in self.loops:
            for gap in loop.gaps:
                for length in loop.traced.keys() & {gap.start - 1, gap.stop}:
                    times[loop.traced[length]] += len(gap) // 2
        ends = pairwise([*self._starts, (None, None, "")])
        return tuple(
            Span(slice(start[0], stop[0]), slice(start[1], stop[1]), start[2], count)  # type: ignore[arg-type]
            for (start, stop), count in zip(ends, times)
        )

    def _begin_span(self, stage: str) -> None:
        self._starts.append((len(self._recording.nodes), len(self._recording.scopes.calls), stage))

    def _generate_begins(self, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._loop is None and self._starts[-1][2] != "prefill":
            self._begin_span("prefill")
        config, model_kwargs = method(*args, **kwargs)
        if self._job.static_cache and config.cache_implementation is None and _cache_among(model_kwargs) is None:
            config.cache_implementation = "static"
        return config, model_kwargs

    def _processors_are_made(self, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._processors = method(*args, **kwargs)
        return self._processors

    def _loop_begins(self, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        criteria, config = method(*args, **kwargs), args[0] if args else kwargs["generation_config"]
        processors, self._processors = self._processors, ()  # they hold tensors
        if self._schedule is not None:  # the time that a trace takes is not the model's
            criteria[:] = [criterion for criterion in criteria if type(criterion).__name__ != "MaxTimeCriteria"]
        if self._loop is None:
            may_skip = _has_plain_loop(model, config, criteria) and not any(map(_may_keep_state, processors))
            self._loop = Loop(model, config, criteria.max_length, may_skip)
            self.loops.append(self._loop)
            _listen(model, _MAKES_INPUTS, self._inputs_are_made)  # only now, since PEFT replaces it for each call
            if config.use_cache is False:
                self._recording.note(NoteKind.NO_CACHE)
        return criteria

    def _round_begins(self, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        goes_on, loop = method(*args, **kwargs), self._loop
        if loop is None or loop.model is not model:
            return goes_on
        if not goes_on:
            self._begin_span(self._stage_after)
            self._measure_cache(loop.cache)
            self._loop = loop.model = loop.cache = None
        elif loop.rounds:
            self._begin_span("decode")
        loop.rounds += 1
        return goes_on

    def _inputs_are_made(self, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loop, ids = self._loop, args[0] if args else kwargs.get("input_ids")
        if loop is None or loop.model is not model or not isinstance(ids, Tensor):
            return method(*args, **kwargs)
        if loop.rounds > 1:
            self._step_begins(loop, {**kwargs, "input_ids": ids})
        else:
            _read_prompt(loop, ids, kwargs)
        inputs = method(*args, **kwargs)
        loop.cache = _cache_among(inputs)
        return inputs

    def _would_compile(self, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
        """The steps are traced as eager ones, and an estimate fuses them itself."""
        before = os.environ.get(_TOKENIZERS_SETTING)
        self._compiles = method(*args, **kwargs) or self._compiles
        if before is None:
            os.environ.pop(_TOKENIZERS_SETTING, None)
        else:
            os.environ[_TOKENIZERS_SETTING] = before
        return False

    def _step_begins(self, loop: Loop, state: dict[str, Any]) -> None:
        loop.length = state["input_ids"].shape[1] + loop.unseen
        if not loop.traced and getattr(loop.config, "prefill_chunk_size", None):  # we have seen only the last chunk
            loop.prompt = loop.length - 1
        if self._schedule is not None and loop.may_skip and not self._job.every_step:
            self._skip_ahead(loop, state, self._schedule)
        if self._schedule is not None and len(loop.traced) > 1:
            self._check_size(loop)
        loop.traced[loop.length] = len(self._starts) - 1
        report_progress("generating", loop.length - loop.prompt, len(loop.steps) + 1)

    def _check_size(self, loop: Loop) -> None:
        """Where few steps can be left out, a long answer would take hours, and all of the memory."""
        (earlier, *_), (now, *_) = self._starts[-2:]
        to_come = range(loop.length, loop.steps.stop)
        steps = loop.stops.count_in(to_come) if loop.stops else len(to_come)
        if now + steps * (now - earlier) > MOST_OPERATORS:
            raise AnalysisError(
                f"these steps of decoding have to be traced one by one, and {len(loop.steps):,} of them are over the "
                f"limit of {MOST_OPERATORS:,} operators; ask for at most {MOST_OPERATORS // (now - earlier):,} tokens"
            )

    def _skip_ahead(self, loop: Loop, state: dict[str, Any], schedule: Schedule) -> None:
        loop.stops = loop.stops or schedule.stops(len(self.loops) - 1, loop.steps, _lengths_that_matter(loop))
        state = {**state, "counters": _counters_in(loop.model)}
        loop.growth.observe(state)
        gap, recording = loop.stops.gap_from(loop.length), self._recording
        if gap and loop.growth.is_steady(state):
            loop.gaps.append(gap)
            nodes, escapes = len(recording.nodes), len(recording.escapes)
            loop.growth.advance(state, len(gap))
            recording.rewind(nodes, escapes)  # that was not the model's work
            loop.length = gap.stop


def generating_models(modules: Sequence[nn.Module]) -> list[Any]:
    if "transformers" not in sys.modules:
        return []
    classes = {cls for cls in set(map(type, modules)) if hasattr(cls, _ASKS_TO_GO_ON)}
    return [module for module in modules if type(module) in classes] if classes else []


def _listen(model: Any, name: str, listener: Callable[..., Any]) -> None:
    method = getattr(model, name)
    if getattr(method, "func", None) != listener:
        vars(model)[name] = functools.update_wrapper(functools.partial(listener, model, method), method)


def _counters_in(model: nn.Module) -> int:
    """A digest of its integer attributes. A module that counts the steps would not know of those that are left out."""
    return hash(tuple(value for module in model.modules() for value in vars(module).values() if type(value) is int))


def _may_keep_state(processor: Any) -> bool:
    kind = type(processor)
    return not kind.__module__.startswith("transformers.") or bool(_PROCESSORS_WITH_STATE.match(kind.__name__))


def _cache_among(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def _has_plain_loop(model: Any, config: Any, criteria: Any) -> bool:
    """Whether all its state passes through ``prepare_inputs_for_generation``. Beam search keeps its own."""
    keeps_outputs = config.return_dict_in_generate and any(getattr(config, name) for name in _KEPT_FROM_EACH_STEP)
    return (
        config.get_generation_mode().value in ("greedy_search", "sample")
        and type(model)._sample.__module__.startswith("transformers.generation")
        and _PLAIN_CRITERIA.issuperset(type(criterion).__name__ for criterion in criteria)
        and criteria.max_length is not None
        and config.use_cache is not False
        and not keeps_outputs
    )


def _read_prompt(loop: Loop, ids: Tensor, kwargs: dict[str, Any]) -> None:
    embeddings, config = kwargs.get("inputs_embeds"), loop.config
    if isinstance(embeddings, Tensor) and not loop.model.config.is_encoder_decoder:
        loop.unseen = max(embeddings.shape[1] - ids.shape[1], 0)
    loop.length = loop.prompt = ids.shape[1] + loop.unseen
    beams = config.num_beams or 1
    loop.sequences = len(ids) if beams == 1 else len(ids) // beams * (config.num_return_sequences or 1)


def _lengths_that_matter(loop: Loop) -> set[int]:
    """Such as a sliding window's. One that is missed here costs a further pass, and not a wrong count."""
    least = {(loop.config.min_length or 0) + loop.unseen, (loop.config.min_new_tokens or 0) + loop.prompt}
    return {*lengths_named_in(loop.model.config.to_dict()), *(length for length in least if length > loop.prompt)}
