"""Count a model as thop and ptflops do: in eval mode, with the user's own rules for some classes of module."""

from __future__ import annotations

import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from analyzer.analysis.pricing import describe_unknown, warn_unknown
from analyzer.errors import NeedsRealWeights
from analyzer.graph import Graph, Node, Parameter
from analyzer.notes import NoteKind
from analyzer.trace import Job, trace
from analyzer.trace.scopes.calls import Scopes
from analyzer.trace.scopes.tree import Tree
from analyzer.trace.torch_internals.objects import is_exported, parameters_of

_logger = logging.getLogger("analyzer")
_NOT_LAYERS = tuple(f"torch.nn.modules.{name}" for name in ("module", "container", "transformer"))
# Notes on the memory and on effective_macs, which neither library reports.
_ABOUT_OTHER_FIGURES = (
    NoteKind.FAST_PATH,
    NoteKind.NOT_AS_ON_CUDA,
    NoteKind.OFFLOADED_WEIGHTS,
    NoteKind.UNFUSED_ATTENTION,
    NoteKind.UNKNOWN_PAIRS,
)


@dataclass(frozen=True)
class Rule:
    """The user's ``function(module, inputs, output)``, which adds to the module's attribute named ``counter``."""

    function: Callable[[Any, tuple, Any], Any]
    counter: str
    attributes: Callable[[nn.Module], Mapping[str, Any]]  # whatever else the library sets on a module for its rules

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", None) or repr(self.function)


@dataclass
class RuledJob(Job):
    """Each pass puts its copy of the model in eval mode, and applies the rules there."""

    rules: dict[int, Rule] = field(default_factory=dict)  # by the module's number in ``tree``
    passes: list[tuple[Scopes, dict[int, float]]] = field(default_factory=list)  # and what the rules counted in each

    def attach(self, copies: Sequence[nn.Module], scopes: Scopes) -> None:
        counted: dict[int, float] = {}
        self.passes.append((scopes, counted))
        for index, rule in self.rules.items():
            _apply_after_forward(rule, copies[index], functools.partial(counted.__setitem__, index))
        super().attach(copies, scopes)
        if not is_exported(copies[0]) and any(getattr(module, "training", False) for module in copies):
            scopes.listen(_EvalFirst(copies[0], scopes))


class _EvalFirst:
    """Calls ``eval()`` inside the pass, because a model's own ``train`` may write to its weights, as LoRA's does.

    That work goes to call 0, which otherwise has none, so that it can be left out.
    """

    def __init__(self, root: nn.Module, scopes: Scopes) -> None:
        self._root, self._scopes = root, scopes

    def entered(self, call: int, args: tuple, kwargs: dict[str, Any]) -> None:
        if call == 1:
            position = self._scopes.position
            self._scopes.move_to((0, *position[1:]))
            self._root.eval()
            self._scopes.move_to(position)

    def left(self, call: int, output: Any) -> None:
        pass


def _apply_after_forward(rule: Rule, module: nn.Module, report: Callable[[float], None]) -> None:
    """The rule's own tensor arithmetic is traced as the module's, which the rule's count replaces."""
    forward = module.forward
    for name, value in {rule.counter: 0, **rule.attributes(module)}.items():
        if name in dict(module.named_buffers(recurse=False)):  # a run of the original thop leaves these behind
            delattr(module, name)
        vars(module)[name] = value

    @functools.wraps(forward)
    def forward_and_count(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        try:
            rule.function(module, _in_order(forward, args, kwargs), output)
            total = float(getattr(module, rule.counter))
        except Exception as error:
            raise RuntimeError(f"the counting rule {rule.name} raised {type(error).__name__}: {error}") from error
        vars(module)[rule.counter] = total  # so that a rule's float32 tensor does not round the sum of many calls
        report(total)
        return output

    vars(module)["forward"] = forward_and_count


def _in_order(forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple:
    """The arguments of a call in the order that ``forward`` declares them, with those given by keyword."""
    try:
        names = inspect.signature(forward).parameters if kwargs else ()
    except ValueError:  # a built-in has no signature
        names = ()
    return (*args, *(kwargs[name] for name in names if name in kwargs))


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tree: Tree
    by_rules: dict[int, float]  # module -> what its rule counted over all its calls

    def module_of(self, node: Node) -> int:
        return self.graph.calls[node.call].module

    def nodes_outside(
        self, *, whole: Collection[int] = (), own: Collection[int] = (), functional: Collection[int] = ()
    ) -> list[Node]:
        """The operators that remain when some modules' work is left out.

        A module in ``whole`` loses all that runs in it, and one in ``own`` what its own ``forward`` runs. Inside a
        module in ``functional``, only the work of torch's own layers remains.
        """
        is_layer = [is_torch_layer(type(module)) for module in self.tree.objects]
        in_whole, in_functional, is_kept = [False], [False], [False]
        for module, caller in self.graph.calls[1:]:
            in_whole.append(in_whole[caller] or module in whole)
            in_functional.append(in_functional[caller] or module in functional)
            is_kept.append(not (in_whole[-1] or module in own or (in_functional[-1] and not is_layer[module])))
        return [node for node in self.graph.nodes if is_kept[node.call]]

    def parameters(self, *, trainable_only: bool = False) -> list[int]:
        """For each module, the elements of the parameters in it. A tied one counts once in each module that has it."""
        found: dict[Hashable, Parameter] = {}
        held: dict[int, set[Hashable]] = {}
        for module, record in zip(self.tree.objects, self.graph.modules):
            keys: dict[str, Hashable] = {name: id(tensor) for name, tensor in parameters_of(module).items()}
            for parameter in record.parameters:  # these have the true sizes of lazy and packed weights
                key = keys.setdefault(parameter.name, (record.name, parameter.name))
                if parameter.trainable or not trainable_only:
                    found[key] = parameter
            held[id(module)] = set(keys.values())
        inside = (set().union(*(held[id(part)] for part in module.modules())) for module in self.tree.objects)
        return [sum(found[key].spec.numel for key in keys if key in found) for keys in inside]

    def report_unknown(self, nodes: Iterable[Node], stacklevel: int) -> str:
        """Warn of these operators, which have no handle. Gives the sentence that names them, or nothing."""
        places = [(node.op.name, self.tree.names[self.module_of(node)], 1) for node in nodes]
        if not places:
            return ""
        warn_unknown(places, stacklevel + 1)
        return describe_unknown(places)


def trace_with_rules(job: RuledJob) -> Traced:
    graph = trace(job, "dispatch", memory=False)
    place = next(place for place, (scopes, _) in enumerate(job.passes) if scopes.calls is graph.calls)
    counted = job.passes[place][1]
    # Passes after that one tried other placeholders for the values that meta tensors lack.
    for _, trial in job.passes[place + 1 :]:
        module = next((module for module in counted if trial.get(module) != counted[module]), None)
        if module is not None:
            raise NeedsRealWeights(
                f"the counting rule {job.rules[module].name} reads values in {graph.modules[module].place}, and a "
                "model or input on the meta device has none. Count it with real weights and inputs"
            )
    for note, text in zip(graph.notes, graph.worded_notes()):
        if note.kind not in _ABOUT_OTHER_FIGURES:
            _logger.warning("%s", text)
    return Traced(graph, job.tree, counted)


def is_torch_layer(cls: type) -> bool:
    """Whether this is one of torch's own layers or derives from one. Containers and transformer blocks are not."""
    homes = (base.__module__ for base in cls.__mro__)
    return any(home.startswith(("torch.nn.modules.", "torch.ao.nn.")) and home not in _NOT_LAYERS for home in homes)


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}; analyze() takes others")


def check_rules(argument: str, rules: Any) -> dict[Any, Any]:
    if rules is not None and not isinstance(rules, Mapping):
        raise TypeError(f"{argument} must be a dict of counting functions, not a {type(rules).__name__}")
    for key, function in (rules or {}).items():
        if function is not None and not callable(function):
            raise TypeError(f"{argument}[{key!r}] must be a function, not {function!r}")
    return dict(rules or {})


def warn_unused(argument: str, keys: Iterable[Any], wanted: str) -> None:
    """The library passes over such keys in silence, so a script that has one must still run."""
    for key in keys:
        warnings.warn(f"{key!r} in {argument} has no effect, because it is not {wanted}", stacklevel=3)
