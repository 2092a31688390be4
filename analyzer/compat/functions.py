"""The one-call functions of mmengine and fvcore."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from analyzer.compat.analysis import ActivationAnalyzer, FlopAnalyzer, JitModelAnalysis
from analyzer.compat.costing import Overrides
from analyzer.compat.parameters import as_module, count_parameters
from analyzer.compat.tables import complexity_stats_str, complexity_stats_table
from analyzer.lookalikes import PTFLOPS, mistaken_for
from analyzer.render.complexity import short_count


def flop_count(
    model: nn.Module,
    inputs: Any,
    supported_ops: Overrides | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tracer: str = "auto",
    convention: str = "fvcore",
) -> tuple[defaultdict[str, float], Counter[str]]:
    """Billions of flops by operator, and the unsupported operators. ``supported_ops`` goes to ``set_op_handle``.

    >>> import torch
    >>> from analyzer import flop_count
    >>> gflops, unsupported = flop_count(torch.nn.Linear(1000, 500), (torch.ones(4, 1000),))
    >>> dict(gflops), unsupported
    ({'linear': 0.002}, Counter())
    """
    return _scaled(FlopAnalyzer(model, inputs, kwargs=kwargs, tracer=tracer, convention=convention), supported_ops, 1e9)


def activation_count(
    model: nn.Module,
    inputs: Any,
    supported_ops: Overrides | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tracer: str = "auto",
) -> tuple[defaultdict[str, float], Counter[str]]:
    """Millions of activations by operator, and the unsupported operators. ``supported_ops`` goes to ``set_op_handle``.

    >>> import torch
    >>> from analyzer import activation_count
    >>> dict(activation_count(torch.nn.Linear(1000, 500), (torch.ones(4, 1000),))[0])
    {'linear': 0.002}
    """
    return _scaled(ActivationAnalyzer(model, inputs, kwargs=kwargs, tracer=tracer), supported_ops, 1e6)


@mistaken_for(PTFLOPS)
def get_model_complexity_info(
    model: nn.Module,
    input_shape: tuple[int, ...] | tuple[tuple[int, ...], ...] | None = None,
    inputs: Any = None,
    show_table: bool = True,
    show_arch: bool = True,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tracer: str = "auto",
    convention: str = "fvcore",
) -> dict[str, Any]:
    """Flops, activations and parameters from one trace: as numbers, as text, and in ``out_table`` and ``out_arch``.

    >>> import torch
    >>> from analyzer import get_model_complexity_info
    >>> info = get_model_complexity_info(torch.nn.Conv2d(3, 8, 3), (3, 10, 12))
    >>> info["flops"], info["flops_str"], info["activations"], info["params"]
    (17280, '17.28K', 640, 224)

    Give either ``inputs`` or ``input_shape``: one shape, or a tuple of shapes for several arguments, each without its
    batch. The inputs made from it have a batch of one, and the model's device and dtype.

    This is mmengine's function. ptflops' function of this name is in ``analyzer.ptflops``.
    """
    if (input_shape is None) == (inputs is None):
        raise ValueError("give exactly one of input_shape and inputs")
    if inputs is None:
        inputs = make_inputs(model, input_shape)
    flops = FlopAnalyzer(model, inputs, kwargs=kwargs, tracer=tracer, convention=convention)
    activations = ActivationAnalyzer(model, inputs)
    costed = flops._tally().costed
    activations._adopt(costed)
    totals = {
        "flops": flops.total(),
        "activations": activations.total(),
        "params": count_parameters(costed.graph.modules)[""],
    }
    info: dict[str, Any] = {}
    for name, total in totals.items():
        info |= {name: total, f"{name}_str": short_count(total)}
    info["out_table"] = "\n" + complexity_stats_table(flops, activations=activations) if show_table else ""
    info["out_arch"] = "\n" + complexity_stats_str(flops, activations) if show_arch else ""
    return info


def _scaled(
    analysis: JitModelAnalysis, handles: Overrides | None, unit: float
) -> tuple[defaultdict[str, float], Counter[str]]:
    counts = analysis.set_op_handle(**(handles or {})).by_operator()
    return defaultdict(float, {key: count / unit for key, count in counts.items()}), analysis.unsupported_ops()


def make_inputs(model: nn.Module, input_shape: Any) -> tuple[torch.Tensor, ...]:
    shapes = (input_shape,) if _is_shape(input_shape) else input_shape
    if not isinstance(shapes, tuple) or not all(map(_is_shape, shapes)):
        raise ValueError(f"input_shape must be a tuple of sizes, or a tuple of such tuples, not {input_shape!r}")
    # Integer and 8-bit weights say nothing of the dtype that the model takes.
    module = as_module(model)
    tensors = itertools.chain(module.parameters(), module.buffers())
    like = min(tensors, key=lambda tensor: not _is_arithmetic(tensor.dtype), default=torch.empty(0))
    dtype = like.dtype if _is_arithmetic(like.dtype) else torch.get_default_dtype()
    if like.is_meta:
        return tuple(torch.empty(1, *shape, dtype=dtype, device="meta") for shape in shapes)
    generator = torch.Generator().manual_seed(0)  # our own, so that the global one is left alone
    return tuple(torch.randn(1, *shape, generator=generator, device="cpu").to(like.device, dtype) for shape in shapes)


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(size, int) and size >= 0 for size in value)


def _is_arithmetic(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1
