"""The fused kernels that CUDA has for composite operators, as autograd sees them: what each saves, and its backward.

Each function takes an operator and its arguments by name. It gives None where CUDA takes the CPU's way. A forward
kernel is the whole operator, called below autograd: a shape rule plans that, and the CPU can compute its values.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from analyzer.trace.devices import cuda_kernels
from analyzer.trace.devices.carriers import carrier_of
from analyzer.trace.devices.cuda_attention import FLASH, HEAD_ALIGNMENT, attention_kernel
from analyzer.trace.tensors import tensors_in
from analyzer.trace.torch_internals import cuda_backward
from analyzer.trace.torch_internals.modes import below_autograd

Arguments = dict[str, Any]
aten = torch.ops.aten


class _Kernel(torch.autograd.Function):
    """``forward(*tensors)`` gives the results and what to save. ``backward(gradients, needed, *saved)`` is its twin."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, is_recorded: bool, *tensors: Any) -> Any:
        # Whether gradients are on is how a checkpoint's second run is told from the backward pass.
        with below_autograd(), torch.set_grad_enabled(is_recorded):
            results, saved = forward(*tensors)
        ctx.backward_kernel = backward
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *ctx.backward_kernel(gradients, ctx.needs_input_grad[3:], *ctx.saved_tensors)


def _run(forward: Callable[..., Any], backward: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """Neither function may hold a tensor in its closure, or that would outlive a checkpoint."""
    return _Kernel.apply(forward, backward, torch.is_grad_enabled(), *tensors)


def _dropout(func: Any, a: Arguments) -> Any:
    return torch.native_dropout(a["input"], a["p"], True)[0] if cuda_kernels.fuses_dropout(a) else None


def _softmax(func: Any, a: Arguments) -> Any:
    if not cuda_kernels.widens_in_softmax(a):
        return None
    dim = a["dim"]
    kernel = cuda_backward.softmax if func is aten.softmax.int else cuda_backward.log_softmax

    def forward(x: Tensor) -> Any:
        return (output := func(x, dim, torch.float32)), (output,)

    return _run(forward, lambda grads, _, output: [kernel(grads[0], output, dim, torch.float16)], a["self"])


def _rms_norm(func: Any, a: Arguments) -> Any:
    if not cuda_kernels.fuses_rms_norm(a):
        return None
    shape, eps = a["normalized_shape"], a.get("eps")

    def forward(x: Tensor, weight: Tensor | None) -> Any:
        output = func(x, shape, weight, eps)
        rows = *x.shape[: -len(shape)], *[1] * len(shape)
        deviation = x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))
        return output, (x, weight, deviation)

    def backward(grads: Any, needed: Any, x: Tensor, weight: Tensor | None, deviation: Tensor) -> Any:
        return cuda_backward.rms_norm(grads[0], x, shape, deviation, weight, needed)

    return _run(forward, backward, a["input"], a.get("weight"))


def _attention(func: Any, a: Arguments) -> Any:
    # (batch, heads, length, width)
    if (kernel := attention_kernel(a)) is None:
        return cuda_backward.unfused_attention(a)  # which the CPU might have fused
    if a["query"].dim() == 3:
        return _attention(func, {**a, **{name: a[name][None] for name in ("query", "key", "value")}}).squeeze(0)
    options = {name: a[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa") if name in a}
    operands, mask, width = [a["query"], a["key"], a["value"]], a.get("attn_mask"), a["value"].shape[3]
    if kernel == FLASH and (padding := -width % HEAD_ALIGNMENT):
        options["scale"] = options.get("scale") or width**-0.5
        operands = [F.pad(x, (0, padding)) for x in operands]
    if mask is not None:
        mask = as_bias(mask, *operands[:2])

    def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Any:
        output = func(query, key, value, bias, **options)
        return output, (query, key, value, bias, output, query.new_empty(query.shape[:3], dtype=torch.float32))

    def backward(grads: Any, needed: Any, *saved: Any) -> Any:
        run = cuda_backward.flash_attention if kernel == FLASH else cuda_backward.efficient_attention
        return run(grads[0], *saved, needed, options.get("dropout_p", 0.0), options.get("is_causal", False))

    output = _run(forward, backward, *operands, mask)
    return output if output.shape[3] == width else output[..., :width]


def as_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Efficient attention takes a mask that can be added, with aligned rows, for every head."""
    if mask.dtype is torch.bool:
        number = partial(torch.scalar_tensor, dtype=query.dtype, device=carrier_of(query.device))
        mask = torch.where(mask, number(0.0), number(-torch.inf))
    if not cuda_kernels.is_aligned(mask):
        keys = mask.shape[-1]
        mask = F.pad(mask, (0, HEAD_ALIGNMENT - keys % HEAD_ALIGNMENT))[..., :keys]
    return mask.expand(*query.shape[:3], key.shape[2])


def _recurrent(func: Any, a: Arguments) -> Any:
    if not torch.backends.cudnn.enabled:
        return None
    name = "data" if "data" in a else "input"
    x, states, weights = a[name], tensors_in(a["hx"]), a["params"]
    options, count = {key: value for key, value in a.items() if key not in (name, "hx", "params")}, len(states)
    if torch.is_autocast_enabled("cuda") and x.dtype is not torch.float64:
        x, states, weights = x.half(), [state.half() for state in states], [weight.half() for weight in weights]
    kind, reserve = func.overloadpacket.__name__, cuda_kernels.recurrent_reserve(func.overloadpacket.__name__, a)

    def forward(x: Tensor, *others: Tensor) -> Any:
        results = func(**{name: x}, hx=list(others[:2]) if count == 2 else others[0], params=others[count:], **options)
        return results, (x, results[0], x.new_empty(reserve), *others)

    def backward(grads: Any, needed: Any, x: Tensor, output: Tensor, reserve: Tensor, *others: Tensor) -> Any:
        return cuda_backward.recurrent(kind, grads, needed, x, output, reserve, others[:count], others[count:], options)

    return _run(forward, backward, x, *states, *weights)


def fused_cell(func: Any, a: Arguments) -> Any:
    x, states = a["input"], tensors_in(a["hx"])
    gates = torch.matmul(x, a["w_ih"].t()), torch.matmul(states[0], a["w_hh"].t())
    if func is aten.lstm_cell.default:
        return cuda_backward.fused_lstm_cell(*gates, states[1], a.get("b_ih"), a.get("b_hh"))[:2]
    return cuda_backward.fused_gru_cell(*gates, states[0], a.get("b_ih"), a.get("b_hh"))[0]


CELLS = ("lstm_cell", "gru_cell")
FUSED: dict[str, Callable[[Any, Arguments], Any]] = {
    "dropout": _dropout,
    "softmax.int": _softmax,
    "log_softmax.int": _softmax,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    **{f"{name}.{form}": _recurrent for name in cuda_kernels.GATES for form in ("input", "data")},
    **dict.fromkeys(CELLS, fused_cell),
}
