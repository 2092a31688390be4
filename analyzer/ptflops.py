"""ptflops' ``get_model_complexity_info``, over this project's tracer and handles. docs/migrating.md compares them."""

from __future__ import annotations

import enum
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, TextIO

from torch import nn

from analyzer.compat import layer_rules
from analyzer.compat.functions import make_inputs
from analyzer.compat.layer_rules import RuledJob, is_module_class
from analyzer.compat.ptflops_backends import ByLayer, ByOperator
from analyzer.compat.ptflops_text import flops_to_string, params_to_string
from analyzer.errors import ModelError, unknown_name
from analyzer.trace.torch_internals.dispatcher import OpOverloadPacket

__all__ = ["FLOPS_BACKEND", "flops_to_string", "get_model_complexity_info", "params_to_string"]


class FLOPS_BACKEND(enum.Enum):
    """What is counted beside the MACs: with ``PYTORCH`` the other work of common layers, with ``ATEN`` only biases.

    >>> from analyzer.ptflops import FLOPS_BACKEND
    >>> FLOPS_BACKEND("aten")
    <FLOPS_BACKEND.ATEN: 'aten'>
    """

    PYTORCH = "pytorch"
    ATEN = "aten"


def get_model_complexity_info(
    model: nn.Module,
    input_res: Sequence[Any],
    print_per_layer_stat: bool = True,
    as_strings: bool = True,
    input_constructor: Callable[[Any], Any] | None = None,
    ost: TextIO | None = None,
    verbose: bool = False,
    ignore_modules: Iterable[Any] | None = None,
    custom_modules_hooks: Mapping[Any, Callable[..., Any]] | None = None,
    backend: str | FLOPS_BACKEND = FLOPS_BACKEND.PYTORCH,
    flops_units: str | None = None,
    param_units: str | None = None,
    output_precision: int = 2,
    backend_specific_config: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """The count of one call in eval mode, with ptflops' terms beside the MACs, and the trainable parameters.

    >>> import torch
    >>> from analyzer.ptflops import get_model_complexity_info
    >>> get_model_complexity_info(torch.nn.Linear(700, 5), (700,), print_per_layer_stat=False)
    ('3.5 KMac', '3.5 k')

    As in ptflops, a model whose forward pass fails gives ``(None, None)``, and the cause goes to standard error.

    Args:
        model: an ``nn.Module`` with real or meta weights. It is left as it was.
        input_res: the input's shape without its batch, or the argument for ``input_constructor``.
        print_per_layer_stat: print each module's figures to ``ost``.
        as_strings: give text with units, and not ints.
        input_constructor: makes the input. A dict is keyword arguments, and anything else is one argument. The
            ``pytorch`` backend divides the count by the length of a tensor, which it takes for the batch.
        ost: where to print. The default is standard output.
        verbose: print the operators that have no handle. They are warned of in any case.
        ignore_modules: module classes whose own work is left out; for ``aten``, operators.
        custom_modules_hooks: for a module class, a ``hook(module, inputs, output)`` that adds to ``module.__flops__``
            and replaces all the work inside the module; for ``aten``, an operator's ``hook(arguments, outputs)``.
        backend: ``"pytorch"`` or ``"aten"``.
        flops_units: ``"GMac"``, ``"MMac"`` or ``"KMac"``.
        param_units: ``"B"``, ``"M"`` or ``"K"``.
        output_precision: digits after the point.
        backend_specific_config: ``{"count_functional": False}`` has the ``pytorch`` backend count torch's layers only.
    """
    layer_rules.check_model(model)
    is_aten = _backend(backend) is FLOPS_BACKEND.ATEN
    hooks, ignored = layer_rules.check_rules("custom_modules_hooks", custom_modules_hooks), list(ignore_modules or ())
    config = dict(backend_specific_config or {})
    is_key = _is_operator if is_aten else is_module_class
    wanted = "an operator like torch.ops.aten.mm" if is_aten else "a module class"
    for argument, keys in (("custom_modules_hooks", hooks), ("ignore_modules", ignored)):
        layer_rules.warn_unused(argument, (key for key in keys if not is_key(key)), f"{wanted}, as this backend needs")
    unused = (key for key in config if is_aten or key != "count_functional")
    layer_rules.warn_unused("backend_specific_config", unused, "an option of this backend")
    job = RuledJob(model, *_arguments(model, input_res, input_constructor), every_step=True)
    counter: ByLayer | ByOperator
    if is_aten:
        counter = ByOperator(job, {key: hook for key, hook in hooks.items() if is_key(key)}, filter(is_key, ignored))
    else:
        counter = ByLayer(job, hooks, ignored, config.get("count_functional", True), _batch_of(job.args))
    try:
        traced = layer_rules.trace_with_rules(job)
    except ModelError as error:
        print(f"The model could not be counted, so the result is (None, None): {error}", file=sys.stderr)
        return None, None
    count, unknown = counter.count(traced)
    missing = traced.report_unknown(unknown, stacklevel=2)
    if verbose and missing:
        print(f"Warning: {missing}", file=ost)
    params = traced.parameters(trainable_only=True)
    macs_text = partial(flops_to_string, units=flops_units, precision=output_precision)
    params_text = partial(params_to_string, units=param_units, precision=output_precision)
    if print_per_layer_stat and isinstance(counter, ByOperator):
        print(counter.text(macs_text), file=ost)
    elif print_per_layer_stat and isinstance(counter, ByLayer):
        print(counter.text(macs_text, params_text, params), file=ost)
    return (macs_text(count), params_text(params[0])) if as_strings else (count, params[0])


def _backend(backend: Any) -> FLOPS_BACKEND:
    name, names = getattr(backend, "value", backend), [member.value for member in FLOPS_BACKEND]  # or ptflops' own enum
    if name not in names:
        raise unknown_name("backend", backend, names)
    return FLOPS_BACKEND(name)


def _is_operator(value: Any) -> bool:
    return isinstance(value, OpOverloadPacket)


def _arguments(model: nn.Module, input_res: Any, constructor: Callable[[Any], Any] | None) -> tuple[tuple, dict]:
    if constructor is not None:
        made = constructor(input_res)
        return ((), dict(made)) if isinstance(made, dict) else ((made,), {})
    sizes = input_res if isinstance(input_res, (tuple, list)) else ()
    if not sizes or not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
        raise ValueError(
            f"input_res must be the input's shape without its batch, such as (3, 224, 224), not {input_res!r}; "
            "input_constructor can make any other input"
        )
    return make_inputs(model, tuple(map(int, sizes))), {}


def _batch_of(args: tuple) -> int:
    """ptflops divides by the length of whatever it is given, although a pair of inputs is no batch of two."""
    given = args[0] if args else None
    shape = getattr(given, "shape", None)
    if isinstance(shape, tuple):  # a tensor or an array
        return max(shape[0], 1) if shape else 1
    if isinstance(given, Sized) and len(given) > 1:
        warnings.warn(
            f"The count is for the whole call. ptflops would take the {type(given).__name__} that input_constructor "
            f"returned for a batch, and divide by {len(given)}",
            stacklevel=3,
        )
    return 1
