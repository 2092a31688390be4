"""The analyzer classes of mmengine and fvcore."""

from __future__ import annotations

import copy
import inspect
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn.utils.rnn import PackedSequence

from analyzer.analysis.pricing import warn_unknown
from analyzer.compat.costing import Costed, JitHandle, cost_model, why_unused
from analyzer.compat.parameters import as_module
from analyzer.compat.tally import ROLL_UPS, Tally
from analyzer.errors import unknown_name
from analyzer.trace import TRACERS, as_arguments, list_modules
from handles.records import CONVENTIONS

Self = TypeVar("Self", bound="JitModelAnalysis")

_logger = logging.getLogger("analyzer")


class JitModelAnalysis:
    """Sums what the functions given to ``set_op_handle`` return, by module and by operator. It starts with none.

    >>> import torch
    >>> from analyzer import JitModelAnalysis
    >>> model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 2))
    >>> JitModelAnalysis(model, torch.ones(3, 7)).set_op_handle("aten::linear", lambda inputs, outputs: 1).total()
    2

    ``inputs`` is a tuple of positional arguments, or else the only one; keyword arguments go in ``kwargs``. The model
    is traced at the first query, and again after its handles change. ``tracer`` is ``"jit"``, ``"dispatch"``, ``"fx"``
    or ``"auto"``, which takes jit wherever that gives a whole graph. Modules go by their names in
    ``named_modules()``, so the model itself is ``""``.
    """

    _stats: Tally | None
    _aliases: dict[str, str] | None

    def __init__(
        self, model: nn.Module, inputs: Any, *, kwargs: Mapping[str, Any] | None = None, tracer: str = "auto"
    ) -> None:
        self._tracer = _choice("tracer", tracer, TRACERS)
        self._kwargs = kwargs
        self._metric: str | None = None
        self._overrides: dict[str, JitHandle | None] = {}
        self._ancestor_mode = "owner"
        self._warn_trace = "no_tracer_warning"
        self._enable_warn_unsupported_ops = True
        self._enable_warn_uncalled_mods = True
        self._aim(model, inputs)

    def total(self, module_name: str = "") -> int:
        """One module's count, its children included."""
        return self._tally().totals[self.canonical_module_name(module_name)]

    def by_operator(self, module_name: str = "") -> Counter[str]:
        """One module's count split by operator, zeros left out."""
        return self._tally().operators[self.canonical_module_name(module_name)].copy()

    def by_module(self) -> Counter[str]:
        """Every module's count, zeros included. A shared module appears under its first name."""
        return Counter(self._tally().totals)

    def by_module_and_operator(self) -> dict[str, Counter[str]]:
        """``by_operator`` of every module."""
        return {name: counts.copy() for name, counts in self._tally().operators.items()}

    def unsupported_ops(self, module_name: str = "") -> Counter[str]:
        """Calls of operators whose arithmetic this count leaves out, such as ``aten::add``, and of unknown ones."""
        return self._tally().unsupported[self.canonical_module_name(module_name)].copy()

    def unknown_ops(self) -> dict[str, int]:
        """Calls of each operator that has no handle. Empty means that the totals are whole."""
        return dict(Counter(node.op.name for node in self._tally().costed.unknown))

    def uncalled_modules(self) -> set[str]:
        """Modules that were never entered; in ``"owner"`` mode, only those that own no module that was."""
        return set(self._tally().uncalled)

    @property
    def tracer_used(self) -> str:
        """The tracer that the counts come from: ``"jit"``, ``"dispatch"`` or ``"fx"``."""
        return self._tally().costed.graph.tracer

    def canonical_module_name(self, name: str) -> str:
        """The name that results use for a module: its first, if it has several."""
        if not isinstance(name, str):
            raise TypeError(f"a module is asked for by its name, not by a {type(name).__name__}")
        if self._aliases is None:  # only its nodes tell which modules a graph was made from
            self._aliases = {first: first for first in self._tally().totals}
        if name not in self._aliases:
            raise unknown_name("module", name, self._aliases)
        return self._aliases[name]

    def set_op_handle(self: Self, *args: Any, **kwargs: JitHandle | None) -> Self:
        """Give operators their handles, as ``name, handle, name, handle, ...`` or by keyword.

        A name is the kind of a jit node, such as ``aten::_convolution`` or ``prim::PythonOp.MyFunction``. A handle
        takes the node's inputs and outputs, as lists of jit values, and returns a number, or a Counter to choose its
        own keys. None drops the operator from the counts and from ``unsupported_ops``.
        """
        if len(args) % 2:
            raise TypeError(f"set_op_handle takes names and handles in pairs, but got {len(args)} arguments")
        given = kwargs | dict(zip(args[::2], args[1::2]))
        for name, handle in given.items():
            if not isinstance(name, str) or not (handle is None or callable(handle)):
                raise TypeError(f"expected an operator's name and a function or None, got {name!r} and {handle!r}")
            if (handle is not None or "::" not in name) and (reason := why_unused(name)):
                _logger.warning("The handle for %r will never be used: %s", name, reason)
        self._overrides = self._overrides | given  # a new dict, since copies of this analysis share the old one
        self._stats = None
        return self

    def clear_op_handles(self: Self) -> Self:
        """Remove all handles, the built-in ones too."""
        self._overrides, self._metric, self._stats = {}, None, None
        return self

    def ancestor_mode(self: Self, mode: str) -> Self:
        """Work counts toward the module it ran in and those that hold it (``"owner"``) or called it (``"caller"``)."""
        self._ancestor_mode = _choice("ancestor mode", mode, ROLL_UPS)
        if self._stats is not None:
            self._adopt(self._stats.costed)
        return self

    def tracer_warnings(self: Self, mode: str) -> Self:
        """Which warnings of a trace get through: ``"all"``, ``"none"``, or all but jit's (``"no_tracer_warning"``)."""
        self._warn_trace = _choice("tracer warning mode", mode, ("all", "no_tracer_warning", "none"))
        return self

    def unsupported_ops_warnings(self: Self, enabled: bool) -> Self:
        """Turn the warning about unknown operators on or off."""
        self._enable_warn_unsupported_ops = enabled
        return self

    def uncalled_modules_warnings(self: Self, enabled: bool) -> Self:
        """Turn the log message about uncalled modules on or off."""
        self._enable_warn_uncalled_mods = enabled
        return self

    def copy(self: Self, new_model: nn.Module | None = None, new_inputs: Any = None) -> Self:
        """An analysis of the same class, with the same handles and settings, of another model or other inputs."""
        twin = copy.copy(self)
        twin._aim(self._model if new_model is None else new_model, self._inputs if new_inputs is None else new_inputs)
        return twin

    def _aim(self, model: nn.Module, inputs: Any) -> None:
        self._model, self._inputs = model, inputs
        self._stats = self._aliases = None
        if not isinstance(model, GraphModule | ExportedProgram):
            modules, _, aliases = list_modules(as_module(model))
            self._aliases = {alias: modules[index].name for alias, index in aliases.items()}

    def _adopt(self, costed: Costed) -> None:
        self._stats = Tally(costed, self._metric, self._ancestor_mode)

    def _tally(self, *, log_uncalled: bool = True) -> Tally:
        if self._stats is None:
            tally = Tally(self._trace(), self._metric, self._ancestor_mode)
            self._warn(tally.costed)
            if log_uncalled and self._enable_warn_uncalled_mods:
                _log_uncalled(self._model, tally.uncalled)
            self._stats = tally
        return self._stats

    def _trace(self) -> Costed:
        inputs = tuple(self._inputs) if _takes_fields(self._model, self._inputs) else self._inputs
        job = (self._model, *as_arguments(inputs, self._kwargs), self._tracer, self._overrides)
        if self._warn_trace != "none":
            return cost_model(*job)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return cost_model(*job)

    def _warn(self, costed: Costed) -> None:
        level = _levels_to_user()
        for category, text in costed.graph.tracer_warnings if self._warn_trace != "none" else ():
            if self._warn_trace == "all" or category.__name__ != "TracerWarning":
                warnings.warn(text, category, stacklevel=level)
        for note in costed.graph.worded_notes():
            _logger.warning("%s", note)
        if costed.unknown and self._enable_warn_unsupported_ops:
            warn_unknown(costed.unknown_places(), level)


class FlopAnalyzer(JitModelAnalysis):
    """A model's flops by module and by operator. By default a multiply-accumulate is one flop, as in fvcore.

    >>> import torch
    >>> from analyzer import FlopAnalyzer
    >>> flops = FlopAnalyzer(torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.ReLU()), torch.ones(3, 7))
    >>> flops.total(), flops.by_operator(), dict(flops.by_module())
    (105, Counter({'linear': 105}), {'': 105, '0': 105, '1': 0})

    ``convention`` is ``"fvcore"``, ``"macs"``, ``"flops"`` or ``"thop"``. JitModelAnalysis describes the other
    arguments and the methods.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
        tracer: str = "auto",
        convention: str = "fvcore",
    ) -> None:
        super().__init__(model, inputs, kwargs=kwargs, tracer=tracer)
        self._metric = _choice("convention", convention, CONVENTIONS)


class ActivationAnalyzer(JitModelAnalysis):
    """The output elements of a model's convolutions and matrix products, by module and by operator.

    >>> import torch
    >>> from analyzer import ActivationAnalyzer
    >>> ActivationAnalyzer(torch.nn.Linear(7, 5), torch.ones(3, 7)).total()
    15

    JitModelAnalysis describes the arguments and the methods.
    """

    def __init__(
        self, model: nn.Module, inputs: Any, *, kwargs: Mapping[str, Any] | None = None, tracer: str = "auto"
    ) -> None:
        super().__init__(model, inputs, kwargs=kwargs, tracer=tracer)
        self._metric = "activations"


def _choice(what: str, name: str, choices: Collection[str]) -> str:
    if name not in choices:
        raise unknown_name(what, name, choices)
    return name


def _takes_fields(model: Any, inputs: Any) -> bool:
    """Whether ``inputs`` is a named tuple whose fields ``forward`` can take one by one, as fvcore passes them."""
    if not isinstance(inputs, tuple) or not hasattr(inputs, "_fields") or isinstance(inputs, PackedSequence):
        return False
    try:
        inspect.signature(model.forward).bind_partial(*inputs)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _levels_to_user() -> int:
    """The ``stacklevel`` at which our caller's warning points at the first line outside ``analyzer``."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__package__") in ("analyzer", __package__):
        frame, level = frame.f_back, level + 1
    return level


def _log_uncalled(model: Any, uncalled: set[str]) -> None:
    if not uncalled or not isinstance(model, nn.Module):
        return
    idle = (nn.Module.forward, nn.Identity.forward)  # containers cannot be called, and an Identity hides no work
    names = [
        n for n, module in model.named_modules() if n in uncalled and getattr(type(module), "forward", 0) not in idle
    ]
    if names:
        _logger.warning(
            "These modules were never called, so they count 0: %s. If one is used through its weights or a method "
            "other than forward, that work counts toward the module that uses it.",
            ", ".join(map(repr, names)),
        )
