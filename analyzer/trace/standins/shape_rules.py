"""Result layouts of the commonest operators, and of those whose meta kernels are wrong for a real device.

A rule takes the operator's arguments by name, and gives a Layout for each new tensor. On anything unusual or wrong it
gives None, and torch decides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from analyzer.trace.devices import device_named
from analyzer.trace.operators import Operator
from analyzer.trace.standins.layout import Layout, dense_layout, layout_of, miniature
from analyzer.trace.tensors import CPU, swap, tensors_in
from analyzer.trace.torch_internals.objects import suggest_memory_format

Arguments = dict[str, Any]
ATTENTION = "aten::scaled_dot_product_attention"
RECURRENT = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")
_MINIATURE_RANK = 8
_KEEP_FLOATS = frozenset(f"aten::{name}" for name in "relu silu gelu sigmoid tanh hardswish add mul".split())
_LIKE_POINTWISE = frozenset(
    f"aten::{name}"
    for name in """
        relu6 hardswish hardtanh selu celu log_sigmoid rsub where masked_fill floor_divide hardswish_backward
        hardtanh_backward
    """.split()
)


def by_rule(operator: Operator, args: tuple, kwargs: Arguments, *, autocast: bool) -> tuple[Any, int] | None:
    """The result, and the bytes of temporaries on top of it."""
    name = operator.name
    if name == ATTENTION:
        fused = device_named(args[0].standin_layout.device_type).fuses_attention(args, kwargs)
        return fused_attention(operator.bind(args, kwargs)) if fused else None
    if name in RECURRENT:
        return _recurrent(operator.bind(args, kwargs), autocast)
    if "out" in kwargs:
        return None
    rule = _RULES.get(name)
    result = rule(operator.bind(args, kwargs)) if rule else _pointwise(operator, args, kwargs)
    return None if result is None else (result, 0)


def new_like(shape: Sequence[int], like: Any, order: Sequence[int] = ()) -> Layout:
    return dense_layout(shape, like.standin_layout.dtype, like.standin_layout.device, order)


def _alike(first: Tensor, *others: Tensor | None) -> bool:
    return first.is_floating_point() and all(other is None or other.dtype == first.dtype for other in others)


def _fit(shape: Sequence[int], *tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.shape == tuple(shape) for tensor in tensors)


def _broadcast(shapes: Sequence[Sequence[int]]) -> list[int] | None:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[dim] not in (1, size):
                    return None
                result[dim] = size
    return result


def _pointwise(operator: Operator, args: tuple, kwargs: Arguments) -> Any:
    bare = operator.name.removesuffix("_") if operator.written else operator.name
    if not (bare in _LIKE_POINTWISE or bare in _KEEP_FLOATS or (operator.is_builtin and "pointwise" in operator.tags)):
        return None
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    shape = _broadcast([tensor.shape for tensor in tensors]) if tensors else None
    if shape is None or operator.written not in ([], ["self"]) or (operator.written and not _fit(shape, args[0])):
        return None
    plain = bare in _KEEP_FLOATS and len(tensors) == len(args) and not kwargs and _alike(*tensors)
    if plain and all(tensor.is_contiguous() and tensor.device == args[0].device for tensor in tensors):
        return args[0] if operator.written else new_like(shape, args[0])
    if operator.is_structured or operator.is_random or operator.is_view or len(shape) > _MINIATURE_RANK:
        return None
    try:  # the real kernel, run on miniatures, gives the dtype and the memory order
        small_args, small_kwargs = swap((args, kwargs), Tensor, lambda tensor: miniature(tensor.standin_layout, CPU))
        result = operator.func(*small_args, **small_kwargs)
    except (RuntimeError, TypeError, ValueError):
        return None
    if not isinstance(result, Tensor) or list(result.shape) != [min(size, 2) for size in shape]:
        return None
    device = next((tensor.device for tensor in tensors if tensor.device != CPU), CPU)
    return args[0] if operator.written else dense_layout(shape, result.dtype, device, layout_of(result).memory_order)


def _linear(a: Arguments) -> Any:
    # [..., in] x [out, in] -> [..., out]
    x, weight, bias = a["input"], a["weight"], a.get("bias")
    plain = x.dim() and weight.dim() == 2 and (x.dim() == 2 or x.is_contiguous())  # else the input may be copied
    if plain and x.shape[-1] == weight.shape[1] and _alike(x, weight, bias) and _fit(weight.shape[:1], bias):
        return new_like((*x.shape[:-1], weight.shape[0]), x)
    return None


def _conv2d(a: Arguments) -> Any:
    # [batch, in, *size] * [out, in / groups, *kernel] -> [batch, out, *positions]
    x, weight, bias = a["input"], a["weight"], a.get("bias")
    stride, padding, dilation = a.get("stride", (1, 1)), a.get("padding", (0, 0)), a.get("dilation", (1, 1))
    groups = a.get("groups", 1)
    if isinstance(padding, str) or not (
        x.dim() == weight.dim() == 4 and len(stride) == len(padding) == len(dilation) == 2
    ):
        return None
    (batch, channels, *sizes), (width, per_group, *kernel) = x.shape, weight.shape
    if min(*stride, *dilation, *kernel, *sizes, groups) < 1 or min(padding) < 0 or channels != per_group * groups:
        return None
    positions = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(sizes, kernel, stride, padding, dilation)
    ]
    if min(positions) < 1 or width % groups or not _alike(x, weight, bias) or not _fit((width,), bias):
        return None
    # Either operand can make the result channels-last.
    last = any(t.stride(1) < t.stride(3) and suggest_memory_format(t) == torch.channels_last for t in (x, weight))
    return new_like((batch, width, *positions), x, (0, 2, 3, 1) if last else ())


def _batch_norm(a: Arguments) -> Any:
    x = a["input"]
    others = (a["weight"], a["bias"], a["running_mean"], a["running_var"])
    plain = x.dim() > 1 and x.is_contiguous() and (a["training"] or a["running_mean"] is not None)
    return new_like(x.shape, x) if plain and _alike(x, *others) and _fit(x.shape[1:2], *others) else None


def _group_norm(a: Arguments) -> Any:
    x, others = a["input"], (a.get("weight"), a.get("bias"))
    plain = (
        x.dim() > 1 and x.is_contiguous() and x.numel() and a["num_groups"] > 0 and x.shape[1] % a["num_groups"] == 0
    )
    return new_like(x.shape, x) if plain and _alike(x, *others) and _fit(x.shape[1:2], *others) else None


def _layer_norm(a: Arguments) -> Any:
    x, shape, others = a["input"], tuple(a["normalized_shape"]), (a.get("weight"), a.get("bias"))
    plain = shape and x.shape[-len(shape) :] == shape
    return new_like(x.shape, x) if plain and _alike(x, *others) and _fit(shape, *others) else None


def _dropout(a: Arguments) -> Any:
    return a["input"] if 0 <= a["p"] <= 1 and not (a["train"] and a["p"]) else None


def _softmax(a: Arguments) -> Any:
    x = a["self"]
    plain = x.is_floating_point() and a.get("dtype") is None and -x.dim() <= a["dim"] < x.dim()
    return new_like(x.shape, x) if plain else None


def _roll(a: Arguments) -> Any:
    x, dims = a["self"], a.get("dims", ())
    plain = 0 < len(dims) == len(a["shifts"]) and all(-x.dim() <= dim < x.dim() for dim in dims)
    return new_like(x.shape, x) if plain and x.is_contiguous() else None


def _adaptive_avg_pool2d(a: Arguments) -> Any:
    x, size = a["self"], a["output_size"]
    plain = x.dim() == 4 and x.is_contiguous() and x.numel() and len(size) == 2 and min(size) > 0
    return new_like((*x.shape[:2], *size), x) if plain and x.is_floating_point() else None


def _embedding(a: Arguments) -> Any:
    weight, indices = a["weight"], a["indices"]
    plain = weight.dim() == 2 and indices.dtype in (torch.int64, torch.int32)
    return new_like((*indices.shape, weight.shape[1]), weight) if plain else None


def _inverse_stft(a: Arguments) -> Any:
    """Torch would read the window, to check that the frames' windows leave no gap."""
    # [..., bins, frames] -> [..., samples]
    x, n_fft, window = a["self"], a["n_fft"], a.get("window")
    hop, width = a.get("hop_length") or n_fft // 4, a.get("win_length") or n_fft
    if not x.is_complex() or x.dim() not in (2, 3) or not x.numel() or not 0 < hop <= width <= n_fft:
        return None
    one_sided = x.shape[-2] != n_fft if a.get("onesided") is None else a["onesided"]
    if x.shape[-2] != (n_fft // 2 + 1 if one_sided else n_fft) or not _fit((width,), window):
        return None
    if one_sided and a.get("return_complex"):
        return None
    samples = a.get("length") or n_fft + hop * (x.shape[-1] - 1) - 2 * (n_fft // 2) * a.get("center", True)
    return dense_layout((*x.shape[:-2], samples), x.dtype if a.get("return_complex") else x.dtype.to_real(), x.device)


def _int4_product(a: Arguments) -> Any:
    """Older meta kernels insist on the layout that CUDA packs weights in."""
    # [rows, in] x [out, in / 2] -> [rows, out]
    x, packed = a["self"], a["mat2"]
    plain = x.dim() == packed.dim() == 2 and x.shape[1] == 2 * packed.shape[1] and packed.dtype is torch.uint8
    return new_like((x.shape[0], packed.shape[0]), x) if plain and x.is_floating_point() else None


def _int8_rows(a: Arguments) -> Any:
    """bitsandbytes lists the columns that hold outliers, whose number depends on values. They are taken to be none."""
    x = a["A"]
    outliers = dense_layout((0,), torch.int64, x.device) if a.get("threshold") else None
    rows = dense_layout((x.shape[:-1].numel(),), torch.float32, x.device)
    return dense_layout(x.shape, torch.int8, x.device), rows, outliers


def _int8_product(a: Arguments) -> Any:
    # [rows, in] x [out, in] -> [rows, out], and the outliers' columns of the input
    x = a["A"]
    return new_like((*x.shape[:-1], a["CB"].shape[0]), x), new_like((0,), x)


def _recurrent(a: Arguments, autocast: bool) -> Any:
    """Torch would unroll every time step, and read a packed batch's lengths."""
    x, states, weights = a["data"] if "data" in a else a["input"], tensors_in(a["hx"]), a["params"]
    device = device_named(x.standin_layout.device_type)
    dtype = device.recurrent_dtype_under_autocast(x.dtype) if autocast else x.dtype
    if dtype is None or x.shape[-1] != weights[0].shape[1] or not (autocast or _alike(x, *states, *weights)):
        return None
    shape = (*x.shape[:-1], states[0].shape[-1] * (2 if a["bidirectional"] else 1))
    output = dense_layout(shape, dtype, x.device, (1, 0, 2) if a.get("batch_first") else ())  # computed time-major
    # A layer projects all its inputs at once, and keeps each step's output, and the last layer's, until it is done.
    gates = x.shape[:-1].numel() * weights[0].shape[0] * dtype.itemsize
    last_states = (dense_layout(state.shape, dtype, x.device) for state in states)
    return (output, *last_states), gates + output.nbytes * min(a["num_layers"], 2)


def _onednn_lstm(a: Arguments) -> Any:
    """The meta kernel leaves out the workspace, which is most of what an LSTM saves for its backward pass."""
    x, state, hidden = a["input"], a["hx_"], a["hidden_size"]
    steps, batch, width = x.shape
    # Two rows each of states and their gradients, for every step and one more; then each step's gates.
    elements = 2 * (steps + 1) * batch * (3 * max(width, hidden) + 2 * hidden) + steps * batch * 5 * hidden
    workspace = dense_layout((elements * x.itemsize,), torch.uint8, CPU)
    return new_like((steps, batch, hidden), x), new_like(state.shape, state), new_like(state.shape, state), workspace


def _grouped_mm(a: Arguments) -> Any:
    """The meta kernel takes bfloat16 alone, though the CPU's takes any float."""
    left, right, offsets = a["self"], a["mat2"], a.get("offs")
    if left.shape[-1] != right.shape[-2] or not _alike(left, right) or a.get("out_dtype") not in (None, left.dtype):
        return None
    if (offsets is None) != (left.dim() == right.dim() == 3):
        return None
    groups = () if left.dim() != right.dim() else left.shape[:1] if offsets is None else offsets.shape
    return new_like((*groups, left.shape[-2], right.shape[-1]), left)


def fused_attention(a: Arguments) -> Any:
    """The result lies in memory like the query. A boolean mask is first made into one that can be added."""
    query, key, value, mask = a["query"], a["key"], a["value"], a.get("attn_mask")
    scores = [*query.shape[:-1], key.shape[-2]]
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2] or not _alike(query, key, value):
        return None
    if mask is not None and _broadcast([mask.shape, scores]) != scores:
        return None
    added = mask.numel() * query.itemsize if mask is not None and mask.dtype == torch.bool else 0
    return new_like((*query.shape[:-1], value.shape[-1]), query, query.standin_layout.memory_order), added


_RULES: dict[str, Callable[[Arguments], Any]] = {
    "aten::linear": _linear,
    "aten::conv2d": _conv2d,
    "aten::batch_norm": _batch_norm,
    "aten::group_norm": _group_norm,
    "aten::layer_norm": _layer_norm,
    "aten::dropout": _dropout,
    "aten::softmax": _softmax,
    "aten::roll": _roll,
    "aten::adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "aten::embedding": _embedding,
    "aten::istft": _inverse_stft,
    "aten::_weight_int4pack_mm_for_cpu": _int4_product,
    "bitsandbytes::int8_vectorwise_quant": _int8_rows,
    "bitsandbytes::int8_mixed_scaled_mm": _int8_product,
    "aten::mkldnn_rnn_layer": _onednn_lstm,
    "aten::_grouped_mm": _grouped_mm,
    # TransformerEncoder asks this on the way to its fast path, which is off whatever the answer.
    "aten::_nested_tensor_from_mask_left_aligned": lambda _: False,
}
