"""Find the KV cache or recurrent state among what a call is given and returns."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor, nn

from analyzer.graph import Lifetimes, Node
from analyzer.trace.dispatch.weight_uses import storage_of
from analyzer.trace.isolation.sandbox import Sandbox
from analyzer.trace.recording import Recording
from analyzer.trace.tensors import ATOMS, footprint, spec_of, tensors_in
from handles import TensorSpec

_CLASS = re.compile(r"Cache|InferenceParams")
_SURE_NAME = re.compile(r"past_key_values?|past_kvs?|cache_params|kv_caches?")
_NAME = re.compile(
    r"(\w+_)?(caches?|kvs?|presents?|mems)(_\w+)?|past|past_(key|bucket)\w+|((ssm|conv|rnn|recurrent|final|new)_)?states?"
)
_OTHER_NAME = re.compile(r"position|rope|freq|cos|sin|mask|attentions|hidden_states")
_RECURRENT = frozenset(f"aten::{name}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"))
_PRODUCTS = frozenset(f"aten::{name}" for name in ("matmul", "bmm", "einsum"))


class CacheMeter:
    """Fills in the cache's fields of ``lifetimes``. It holds no tensor that the model could free."""

    def __init__(self, recording: Recording, lifetimes: Lifetimes) -> None:
        self._recording, self._lifetimes = recording, lifetimes
        self._sandbox: Sandbox | None = None
        self._given_sure = self._given_named = self._inner = 0
        self._given_pairs: list[tuple[TensorSpec, int]] = []
        self._given_others: list[TensorSpec] = []

    def before(self, sandbox: Sandbox) -> None:
        self._sandbox, given = sandbox, _Candidates.among_inputs(sandbox)
        self._given_sure, self._given_named = footprint(given.sure), footprint(given.named)
        self._given_pairs = [(spec_of(tensor), footprint([tensor])) for tensor in given.paired]
        self._given_others = list(map(spec_of, given.others))

    def see_inner(self, cache: Any) -> None:
        self._inner = max(self._inner, footprint(_contents(cache)))

    def after(self, output: Any, all_returned: list[Tensor]) -> None:
        sandbox, self._sandbox = self._sandbox, None
        assert sandbox is not None
        evidence, overwritten = _Evidence(self._recording.nodes), self._recording.overwritten

        def is_static(tensor: Tensor) -> bool:
            spec = spec_of(tensor)
            return id(storage_of(tensor)) in overwritten and len(spec.shape) > 3 and evidence.has_width_of_keys(spec)

        given, made = _Candidates.among_inputs(sandbox), _Candidates().add(output)
        # A model that returns only its final state returns it as its result.
        states = [tensor for tensor in made.others[1:] if evidence.is_state(spec_of(tensor))]
        pairs = [tensor for tensor in made.paired if evidence.is_attended(spec_of(tensor))]
        returned = [*made.sure, *made.named, *pairs, *states]
        buffers = list(filter(is_static, sandbox.held)) if overwritten else []
        written = list(filter(is_static, (*given.named, *given.paired, *given.others))) if overwritten else []
        in_inputs = self._given_sure + footprint(written)
        if returned and not written:  # then the inputs that look like it are its earlier form
            in_inputs += self._given_named + sum(n for spec, n in self._given_pairs if evidence.has_width_of_keys(spec))
            in_inputs += sum(spec.nbytes for spec in self._given_others[1:] if states and evidence.is_state(spec))
        cache = {id(tensor): tensor for tensor in (*(returned or given.sure), *written, *buffers)}
        lifetimes, storages = self._lifetimes, set(map(storage_of, cache.values()))
        lifetimes.cache = max(footprint(cache.values()), self._inner)
        if storages:
            rest = [tensor for tensor in all_returned if storage_of(tensor) not in storages]
            in_outputs = lifetimes.outputs - footprint(rest, whole=self._recording.storages)
            lifetimes.cache_overlap = footprint(buffers), min(in_inputs, lifetimes.inputs), in_outputs


@dataclasses.dataclass
class _Candidates:
    """The tensors of a value, by how far its structure says that they are a cache."""

    sure: list[Tensor] = dataclasses.field(default_factory=list)  # in a cache object, or under a name that is one's
    named: list[Tensor] = dataclasses.field(default_factory=list)  # under a name that one may have
    paired: list[Tensor] = dataclasses.field(default_factory=list)  # side by side, as keys and values are
    others: list[Tensor] = dataclasses.field(default_factory=list)

    @classmethod
    def among_inputs(cls, sandbox: Sandbox) -> _Candidates:
        found = cls()
        for name, value in (*(("", arg) for arg in sandbox.args), *sandbox.kwargs.items()):
            found.add(value, name)
        return found

    def add(self, value: Any, name: str = "", seen: set[int] | None = None) -> _Candidates:
        seen = set() if seen is None else seen
        if type(value) in ATOMS or id(value) in seen or _OTHER_NAME.search(name):
            return self
        if _is_cache_class(type(value)) or _SURE_NAME.fullmatch(name):  # type: ignore[arg-type]
            self.sure += _contents(value)
        elif _NAME.fullmatch(name) and not (isinstance(value, Tensor) and name.startswith("state")):
            self.named += _contents(value)
        elif isinstance(value, Tensor):
            (self.paired if _is_stacked_pair(spec_of(value)) else self.others).append(value)
        else:
            seen.add(id(value))
            items = list(_items(value))
            while len(items) > 1 and not items[-1][0] and _is_pair(items[-2][1], items[-1][1]):
                self.paired += (items.pop()[1], items.pop()[1])
            for key, item in items:
                self.add(item, key, seen)
        return self


def _contents(cache: Any) -> list[Tensor]:
    """Counters of its length are left out."""
    held = (tensor for tensor in tensors_in(cache, objects=True) if not isinstance(tensor, nn.Parameter))
    return [tensor for tensor in held if len(spec_of(tensor).shape) > 1]


@lru_cache(maxsize=256)
def _is_cache_class(cls: type) -> bool:
    is_output = issubclass(cls, (Mapping, tuple)) and "Output" in cls.__name__
    return not is_output and any(_CLASS.search(base.__name__) for base in cls.__mro__)


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return ((str(key), item) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return zip(getattr(value, "_fields", [""] * len(value)), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return iter(())


def _is_pair(keys: Any, values: Any) -> bool:
    if not (isinstance(keys, Tensor) and isinstance(values, Tensor)):
        return False
    a, b = spec_of(keys), spec_of(values)
    return len(a.shape) == 4 and a.shape[:-1] == b.shape[:-1] and "float" in a.dtype


def _is_stacked_pair(spec: TensorSpec) -> bool:
    return len(spec.shape) == 5 and spec.shape[0] == 2


class _Evidence:
    """What a pass's operators say about tensors that have no telling name."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def is_attended(self, spec: TensorSpec) -> bool:
        """Whether it has the length and the width of some attention's keys or values."""
        return any(spec.shape[-1] == width and length in spec.shape[-3:-1] for length, width in self._attended)

    def has_width_of_keys(self, spec: TensorSpec) -> bool:
        return any(spec.shape[-1] == width for _, width in self._attended)

    def is_state(self, spec: TensorSpec) -> bool:
        """Whether it has the shape of a recurrent layer's final state."""
        return len(spec.shape) in (2, 3) and spec in self._states

    @cached_property
    def _attended(self) -> set[tuple[int, ...]]:
        found: set[tuple[int, ...]] = set()
        follows_softmax = False
        for op, *_ in self._nodes:
            if "attention" in op.name:
                found.update(spec.shape[-2:] for name in ("key", "value") if (spec := op.args.get(name)))
            elif "softmax" in op.name:
                follows_softmax = True
            elif follows_softmax and op.name in _PRODUCTS:
                found.add(op.inputs[-1].shape[-2:])
                follows_softmax = False
        return {sizes for sizes in found if len(sizes) == 2}

    @cached_property
    def _states(self) -> set[TensorSpec]:
        return {spec for node in self._nodes if node[0].name in _RECURRENT for spec in node[0].outputs[1:]}
