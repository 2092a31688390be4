"""Operators that take functions: ``cond``, ``while_loop``, ``scan`` and the like, and flex attention."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from analyzer.errors import AnalysisError
from analyzer.trace.dispatch.recorder import Recorder
from analyzer.trace.tensors import specs_of
from analyzer.trace.torch_internals.dispatcher import OpOverload, eager_form
from analyzer.trace.torch_internals.modes import no_dispatch_modes
from handles import Op


def run_higher_order(recorder: Recorder, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if func.name() == "flex_attention":
        return _FlexAttention.apply(recorder, lambda: func(*args, **kwargs), lambda: args, *args[:3])
    if func.name() == "custom_function_call":  # an autograd.Function under vmap or grad, which torch takes apart itself
        return func(*args, **kwargs)
    dense = eager_form(func)
    if dense is None:
        raise AnalysisError(f"the higher-order operator {func.name()} has no plain form whose work could be counted")

    def recorded(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with recorder.modes():
                return body(*args, **kwargs)

        return run

    # The plain forms refuse to run under a dispatch mode, so it is entered again inside each function that they call.
    bodies = [recorded(arg) if callable(arg) and not isinstance(arg, OpOverload) else arg for arg in args]
    takes_function = any(body is not arg for body, arg in zip(bodies, args))
    with no_dispatch_modes() if takes_function else nullcontext():
        return dense(*bodies, **kwargs)


class _FlexAttention(torch.autograd.Function):
    """Flex attention as the one fused operator that it is when compiled."""

    @staticmethod
    def forward(
        ctx: Any,
        recorder: Recorder,
        real: Callable[[], Any],
        arguments: Callable[[], tuple],
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Any:
        start = len(recorder.recording.nodes)
        if not recorder.executor.is_real:
            rows = query.shape[:-1]
            statistics = (query.new_empty(rows, dtype=torch.float32) for _ in range(_flex_statistics()))
            outputs = (query.new_empty((*rows, value.shape[-1])), *statistics)
            for output in outputs:
                output.standin_storage.value = None
        else:
            with no_dispatch_modes():
                outputs = tuple(real())
        _record(recorder, start, "flex_attention", (query, key, value), outputs)
        ctx.recorder, ctx.masked = recorder, recorder.masks.see_flex(arguments())
        ctx.save_for_backward(query, key, value, *outputs[:2])
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        inputs = ctx.saved_tensors[:3]
        start = len(ctx.recorder.recording.nodes)
        gradients = tuple(torch.zeros_like(tensor) for tensor in inputs)
        _record(ctx.recorder, start, "flex_attention_backward", inputs, gradients)
        ctx.recorder.masks.mark_last(ctx.masked)
        return None, None, None, *gradients


def _flex_statistics() -> int:
    """The log-sum-exp, and in releases that can return it, the largest score."""
    from torch.nn.attention import flex_attention

    return 2 if hasattr(flex_attention, "AuxRequest") else 1


def _record(recorder: Recorder, start: int, name: str, inputs: tuple, outputs: tuple) -> None:
    specs = specs_of(inputs)
    op = Op(f"higher_order::{name}", specs, specs_of(outputs), dict(zip(("query", "key", "value"), specs)))
    recorder.record_whole(start, op, inputs, outputs)
