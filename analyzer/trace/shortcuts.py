"""Output layouts of the commonest operators, whose meta kernels are written in Python and cost up to a millisecond.

Each takes the operator's arguments by name, with meta tensors, and gives its meta result. On anything unusual or wrong
it gives None, and the meta kernel decides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from analyzer.trace.describe import Operator
from analyzer.trace.standin import CPU, META
from analyzer.trace.values import flat_tensors, swap

Arguments = dict[str, Any]
_MINIATURE_RANK = 8
_ACTIVATIONS = frozenset(f"aten::{name}" for name in ("relu", "silu", "gelu", "sigmoid", "tanh", "hardswish"))
_LIKE_POINTWISE = frozenset(
    f"aten::{name}"
    for name in "gelu relu6 hardswish hardsigmoid hardtanh leaky_relu elu selu celu mish softplus log_sigmoid".split()
    + "rsub where masked_fill __and__ __or__ __xor__ floor_divide true_divide square".split()
)


def _new(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=META)


def _ordered(shape: Sequence[int], model: Tensor) -> Tensor:
    """A dense tensor of ``shape`` whose dimensions lie in memory in the order of ``model``'s."""
    if model.is_contiguous():
        return _new(shape, model)
    strides = model.stride()
    order = sorted(range(len(shape)), key=lambda dim: (-strides[dim], -model.shape[dim]))
    return torch.empty_permuted(shape, order, dtype=model.dtype, device=META)


def _miniature(tensor: Tensor) -> Tensor:
    """Real ones, at most two a side, laid out like ``tensor``."""
    shape = [min(size, 2) for size in tensor.shape]
    if tensor.is_contiguous():
        return torch.ones(shape, dtype=tensor.dtype, device=CPU)
    strides = tensor.stride()
    dense = _ordered(shape, tensor).stride()
    kept = [new if old else 0 for old, new in zip(strides, dense)]
    return torch.ones(1 << len(shape), dtype=tensor.dtype, device=CPU).as_strided(shape, kept)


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
    """The real kernel, run on miniatures, gives the dtype and the memory order, or the error."""
    tensors = flat_tensors([args, list(kwargs.values())])
    shape = _broadcast([tensor.shape for tensor in tensors]) if tensors else None
    if shape is None or len(shape) > _MINIATURE_RANK or operator.written not in ([], ["self"]):
        return None
    try:
        result = operator.func(*swap(args, Tensor, _miniature), **swap(kwargs, Tensor, _miniature))
    except (RuntimeError, TypeError, ValueError):
        return None
    if not isinstance(result, Tensor) or list(result.shape) != [min(size, 2) for size in shape]:
        return None
    return args[0] if operator.written else _ordered(shape, result)


def _alike(first: Tensor, *others: Tensor | None) -> bool:
    return first.is_floating_point() and all(other is None or other.dtype == first.dtype for other in others)


def _fit(shape: Sequence[int], *tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.shape == tuple(shape) for tensor in tensors)


def _linear(a: Arguments) -> Any:
    # [..., in] x [out, in] -> [..., out]
    x, weight, bias = a["input"], a["weight"], a.get("bias")
    plain = x.dim() and weight.dim() == 2 and (x.dim() == 2 or x.is_contiguous())  # else the input is copied first
    if plain and x.shape[-1] == weight.shape[1] and _alike(x, weight, bias) and _fit(weight.shape[:1], bias):
        return _new((*x.shape[:-1], weight.shape[0]), x)
    return None


def _mm(a: Arguments) -> Any:
    # [rows, inner] x [inner, columns], plus a row for addmm
    bias, left, right = (a["self"], a["mat1"], a["mat2"]) if "mat1" in a else (None, a["self"], a["mat2"])
    plain = left.dim() == right.dim() == 2 and not a.keys() & {"out", "out_dtype"}
    if plain and left.shape[1] == right.shape[0] and _alike(left, right, bias) and _fit(right.shape[1:], bias):
        return _new((left.shape[0], right.shape[1]), left)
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
    order = torch.channels_last if last else torch.contiguous_format
    return torch.empty((batch, width, *positions), dtype=x.dtype, device=META, memory_format=order)


def _batch_norm(a: Arguments) -> Any:
    x = a["input"]
    others = (a["weight"], a["bias"], a["running_mean"], a["running_var"])
    plain = x.dim() > 1 and x.is_contiguous() and (a["training"] or a["running_mean"] is not None)
    return _new(x.shape, x) if plain and _alike(x, *others) and _fit(x.shape[1:2], *others) else None


def _group_norm(a: Arguments) -> Any:
    x, others = a["input"], (a.get("weight"), a.get("bias"))
    plain = x.dim() > 1 and x.is_contiguous() and a["num_groups"] > 0 and x.shape[1] % a["num_groups"] == 0
    return _new(x.shape, x) if plain and _alike(x, *others) and _fit(x.shape[1:2], *others) else None


def _layer_norm(a: Arguments) -> Any:
    x, shape, others = a["input"], tuple(a["normalized_shape"]), (a.get("weight"), a.get("bias"))
    plain = shape and x.shape[-len(shape) :] == shape
    return _new(x.shape, x) if plain and _alike(x, *others) and _fit(shape, *others) else None


def _dims(x: Tensor, dims: Any) -> set[int] | None:
    dims = [dims] if isinstance(dims, int) else list(dims or ())
    if not dims or not all(-x.dim() <= dim < x.dim() for dim in dims):
        return None
    chosen = {dim % x.dim() for dim in dims}
    return chosen if len(chosen) == len(dims) else None


def _reduce(a: Arguments) -> Any:
    x = a["self"]
    dims = _dims(x, a.get("dim"))
    if dims is None or not x.is_floating_point() or a.get("dtype") is not None or "out" in a:
        return None
    keep = a.get("keepdim", False)
    return _new([1 if dim in dims else size for dim, size in enumerate(x.shape) if keep or dim not in dims], x)


def _select(a: Arguments) -> Any:
    x, dim, index = a["self"], a["dim"], a["index"]
    if _dims(x, dim) is None or not -x.shape[dim] <= index < x.shape[dim]:
        return None
    return x.narrow(dim, index, 1).squeeze(dim)


def _roll(a: Arguments) -> Any:
    x, dims = a["self"], _dims(a["self"], a.get("dims"))
    return _new(x.shape, x) if dims and len(dims) == len(a["shifts"]) and x.is_contiguous() and "out" not in a else None


def _cat(a: Arguments) -> Any:
    first, dim = a["tensors"][0], a.get("dim", 0)
    if first.dim() in (4, 5) and first.stride(1) == 1:  # may be channels-last
        return None
    if "out" in a or _dims(first, dim) is None:
        return None
    dim %= first.dim()
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    for tensor in a["tensors"]:
        if (tensor.dtype, tensor.dim(), tensor.shape[:dim], tensor.shape[dim + 1 :]) != (
            first.dtype,
            first.dim(),
            before,
            after,
        ):
            return None
    return _new((*before, sum(tensor.shape[dim] for tensor in a["tensors"]), *after), first)


def _adaptive_avg_pool2d(a: Arguments) -> Any:
    x, size = a["self"], a["output_size"]
    plain = x.dim() == 4 and x.is_contiguous() and x.numel() and len(size) == 2 and min(size) > 0 and "out" not in a
    return _new((*x.shape[:2], *size), x) if plain and x.is_floating_point() else None


def _embedding(a: Arguments) -> Any:
    weight, indices = a["weight"], a["indices"]
    plain = weight.dim() == 2 and indices.dtype in (torch.int64, torch.int32) and "out" not in a
    return _new((*indices.shape, weight.shape[1]), weight) if plain else None


def _recurrent(a: Arguments) -> Any:
    """The meta path would unroll every time step, and read a packed batch's lengths."""
    x = a["data"] if "data" in a else a["input"]
    states = flat_tensors(a["hx"])
    if x.shape[-1] != a["params"][0].shape[1] or not _alike(x, *states, *a["params"]):
        return None
    width = states[0].shape[-1] * (2 if a["bidirectional"] else 1)
    if a.get("batch_first"):  # computed time-major
        output = _new((x.shape[1], x.shape[0], width), x).transpose(0, 1)
    else:
        output = _new((*x.shape[:-1], width), x)
    return (output, *(_new(state.shape, state) for state in states))


def _onednn_lstm(a: Arguments) -> Any:
    """The meta kernel leaves out the workspace, which is most of what an LSTM saves for its backward pass."""
    x, state, hidden = a["input"], a["hx_"], a["hidden_size"]
    (steps, batch, width), output = x.shape, _new((*x.shape[:2], hidden), x)
    # Two rows each of states and their gradients, for every step and one more; then each step's gates.
    elements = 2 * (steps + 1) * batch * (3 * max(width, hidden) + 2 * hidden) + steps * batch * 5 * hidden
    workspace = torch.empty(elements * x.itemsize, dtype=torch.uint8, device=META)
    return output, _new(state.shape, state), _new(state.shape, state), workspace


def _grouped_mm(a: Arguments) -> Any:
    """The meta kernel takes bfloat16 alone, though the CPU's takes any float."""
    left, right, offsets = a["self"], a["mat2"], a.get("offs")
    if left.shape[-1] != right.shape[-2] or not _alike(left, right) or a.get("out_dtype") not in (None, left.dtype):
        return None
    if (offsets is None) != (left.dim() == right.dim() == 3):
        return None
    groups = () if left.dim() != right.dim() else left.shape[:1] if offsets is None else offsets.shape
    return _new((*groups, left.shape[-2], right.shape[-1]), left)


def fused_attention(a: Arguments) -> Any:
    """The result of a fused kernel, which lies in memory like the query. On meta, torch would take the unfused one."""
    query, key, value, mask = a["query"], a["key"], a["value"], a.get("attn_mask")
    scores = [*query.shape[:-1], key.shape[-2]]
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2] or not _alike(query, key, value):
        return None
    if mask is not None and _broadcast([mask.shape, scores]) != scores:
        return None
    return _ordered((*query.shape[:-1], value.shape[-1]), query)


_RULES: dict[str, Callable[[Arguments], Any]] = {
    "aten::linear": _linear,
    "aten::conv2d": _conv2d,
    "aten::mm": _mm,
    "aten::addmm": _mm,
    "aten::batch_norm": _batch_norm,
    "aten::group_norm": _group_norm,
    "aten::layer_norm": _layer_norm,
    "aten::mean": _reduce,
    "aten::sum": _reduce,
    "aten::select": _select,
    "aten::roll": _roll,
    "aten::cat": _cat,
    "aten::adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "aten::embedding": _embedding,
    "aten::lstm": _recurrent,
    "aten::gru": _recurrent,
    "aten::rnn_tanh": _recurrent,
    "aten::rnn_relu": _recurrent,
    "aten::mkldnn_rnn_layer": _onednn_lstm,
    "aten::_grouped_mm": _grouped_mm,
    # TransformerEncoder asks this on the way to its fast path, which is off whatever the answer.
    "aten::_nested_tensor_from_mask_left_aligned": lambda _: False,
}


def shortcut(operator: Operator, args: tuple, kwargs: Arguments) -> Any:
    rule = _RULES.get(operator.name)
    if rule is not None:
        return rule(operator.bind(args, kwargs))
    bare = operator.name[:-1] if operator.written and operator.name.endswith("_") else operator.name
    plain = bare in _ACTIVATIONS and len(args) == 1 and not kwargs and args[0].is_floating_point()
    if plain and args[0].is_contiguous():
        return args[0] if operator.written else _new(args[0].shape, args[0])
    if bare in _LIKE_POINTWISE or ("pointwise" in operator.tags and operator.name.startswith("aten::")):
        if "nondeterministic_seeded" in operator.tags or "view" in operator.tags:
            return None
        return _pointwise(operator, args, kwargs)
    return None
