"""The memory that CUDA's kernels take for themselves while they run, from torch's allocator.

A rule takes the call's record and its arguments by name, and gives bytes. cuDNN's workspace has none: it depends on the
algorithm that cuDNN picks on the GPU itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from analyzer.trace.devices.assumed import assumed_gpu
from handles import Op

Arguments = dict[str, Any]
Rule = Callable[[Op, Arguments], int]
_FLOAT32 = 4  # bytes
_REDUCTIONS = "sum mean linalg_vector_norm"
DEPEND_ON_SIZE_OF_GPU = frozenset(f"aten::{name}" for name in _REDUCTIONS.split())


def workspace_of(op: Op, arguments: Arguments) -> int:
    rule = _RULES.get(op.name.removeprefix("aten::"))
    return rule(op, arguments) if rule else 0


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _bytes(x: Tensor) -> int:
    return x.numel() * x.itemsize


def _flash_width(width: int) -> int:
    return _round_up(width, 32) if width <= 192 else 256


def flash_forward(a: Arguments) -> int:
    """Each row's log-sum-exp. With too few rows to fill the GPU the keys are split, and each part has its own sums."""
    (batch, heads, queries, width), (key_heads, keys) = (1, *a["query"].shape)[-4:], a["key"].shape[-3:-1]
    rows = batch * heads * queries
    if queries == 1 and not a.get("dropout_p"):  # in decoding, the heads of a group take the place of queries
        heads, queries = key_heads, heads // key_heads
    key_blocks = -(-keys // (256 if width <= 64 else 128 if width <= 128 else 64))
    splits = 1 if a.get("dropout_p") else _flash_splits(batch * heads * -(-queries // 64), key_blocks)
    return _FLOAT32 * rows * (1 + (splits * (1 + _flash_width(width)) if splits > 1 else 0))


def _flash_splits(query_blocks: int, key_blocks: int) -> int:
    """The fewest parts that fill the last wave of blocks nearly as well as any number does."""
    slots = 2 * assumed_gpu().sms
    if query_blocks >= 0.8 * slots:
        return 1
    counts = range(1, min(128, slots, key_blocks) + 1)
    useful = [n for n in counts if n == 1 or -(-key_blocks // n) != -(-key_blocks // (n - 1))]
    filled = {n: query_blocks * n / _round_up(query_blocks * n, slots) for n in useful}
    return next(n for n in useful if filled[n] >= 0.85 * max(filled.values()))


def _heads_moved_inside(*tensors: Tensor) -> int:
    """The attention kernels copy these, unless they lie as (batch, length, heads, width)."""
    return sum(_bytes(x) for x in tensors if not _is_dense_in_order(x, (0, 2, 1, 3)))


def _is_dense_in_order(x: Tensor, order: Any) -> bool:
    expected = 1
    for dim in reversed(order):
        if x.shape[dim] > 1 and x.stride(dim) != expected:
            return False
        expected *= x.shape[dim]
    return True


def _ungrouped(a: Arguments) -> int:
    """With grouped heads, the gradients of keys and values are first made for each query head."""
    groups = a["query"].shape[1] // a["key"].shape[1]
    return groups * (_bytes(a["key"]) + _bytes(a["value"])) if groups > 1 else 0


def _flash_backward(op: Op, a: Arguments) -> int:
    """It sums the queries' gradient in float32."""
    batch, heads, queries, width = a["query"].shape
    sums = _FLOAT32 * batch * heads * _round_up(queries, 128) * (1 + _flash_width(width))
    return sums + _ungrouped(a) + _heads_moved_inside(a["grad_out"], a["out"])


def _efficient_backward(op: Op, a: Arguments) -> int:
    """It sums the queries' gradient in float32, and for wide heads in half precision those of keys and values too."""
    (batch, heads, queries, width), keys = a["query"].shape, a["key"].shape[2]
    sums = _FLOAT32 * batch * heads * _round_up(queries, 64) * (1 + _round_up(width, 64))
    if a["query"].itemsize == 2 and width > 128:
        sums += _FLOAT32 * batch * heads * 2 * 64 * _round_up(width, 128) * -(-keys // 64)
    return sums + _ungrouped(a) + _heads_moved_inside(a["grad_out_"])


def _contiguous(*names: str) -> Rule:
    """For a kernel that copies these arguments unless they are contiguous."""
    return lambda op, a: sum(_bytes(a[name]) for name in names if a[name] is not None and not a[name].is_contiguous())


def _in_one_format(*names: str) -> Rule:
    """For a kernel that takes these arguments all contiguous, or all channels-last if an input or weight is."""

    def rule(op: Op, a: Arguments) -> int:
        tensors = [a[name] for name in names]
        is_last = any(x.dim() in (4, 5) and x.stride(1) < x.stride(-1) for x in tensors[:2] if x.shape[1] > 1)
        last = (0, *range(2, tensors[0].dim()), 1)
        return sum(_bytes(x) for x in tensors if not _is_dense_in_order(x, last if is_last else range(x.dim())))

    return lambda op, a: rule(op, a) if len({a[name].dim() for name in names}) == 1 < a[names[0]].dim() else 0


def _matrices(*names: str) -> Rule:
    """cuBLAS reads rows or columns that lie in one piece. Any other matrix is copied, as a sum's gradient is."""

    def is_readable(x: Tensor) -> bool:
        (rows, columns), (row_step, column_step) = x.shape[-2:], x.stride()[-2:]
        by_rows = (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1)
        return by_rows or ((row_step == 1 or rows == 1) and (column_step >= rows or columns == 1))

    return lambda op, a: sum(_bytes(a[name]) for name in names if not is_readable(a[name]))


def _roll(op: Op, a: Arguments) -> int:
    """It rolls one dimension at a time."""
    x = a["self"]
    return _bytes(x) if len(op.args["dims"] or ()) > 1 or not x.is_contiguous() else 0


def _embedding_backward(op: Op, a: Arguments) -> int:
    """Beyond 3,072 indices it sorts them, and sums each run of at most ten in float32."""
    indices, width = a["indices"].numel(), a["grad_output"].shape[-1]
    runs = indices // 10 + min(indices, a["num_weights"]) if indices > 3072 else 0
    return _FLOAT32 * runs * width + _contiguous("grad_output")(op, a)


def _reduction(op: Op, a: Arguments) -> int:
    """A long sum over outer dimensions, as for a bias's gradient, is shared among blocks that each keep their part."""
    x, dims, outputs = a["self"], op.args.get("dim"), op.outputs[0].numel
    if op.outputs[0].dtype != op.inputs[0].dtype and not (x.is_floating_point() and x.itemsize == 2):
        return x.numel() * (op.outputs[0].nbytes // max(outputs, 1))  # the input is cast first, as booleans are
    if not dims or outputs < 2 or not x.numel():
        return 0
    innermost = min((dim for dim in range(x.dim()) if x.shape[dim] > 1), key=x.stride)
    if innermost in [dim % x.dim() for dim in dims]:
        return 0
    vector = next(n for n in (4, 2, 1) if x.shape[innermost] % n == 0) if x.stride(innermost) == 1 else 1
    threads, terms = 512 // vector, x.numel() // outputs
    columns, rows = (min(1 << size.bit_length() - 1, threads) for size in (outputs // vector, terms))
    height = min(rows, threads // min(columns, 32))
    width = min(columns, threads // height)
    each, blocks = -(-terms // height), -(-outputs // (vector * width))
    wanted = assumed_gpu().sms * (2048 // (width * height))  # the blocks that fill the GPU
    if each < 256 or blocks > wanted:
        return 0
    parts = max(min(-(-wanted // blocks), -(-each // 16)), -(-each // 256))
    return max(x.itemsize, _FLOAT32) * outputs * parts * width * vector if parts > 1 else 0


def _unreduced(count: int) -> Rule:
    """For a loss that makes this many tensors of its input's size, and then reduces them."""
    return lambda op, a: count * _bytes(a["self"]) if op.args["reduction"] else 0


def _sort(op: Op, a: Arguments) -> int:
    """Rows of over 4,096 elements go through a radix sort, with second buffers for the values and the indices."""
    x = a["self"]
    if not x.dim() or (length := x.shape[op.args["dim"]]) <= 4096:
        return 0
    is_one_sort = 1 < x.numel() // length < 128  # a few rows are sorted together, and then by their row
    return x.numel() * (2 * x.itemsize + 24 if is_one_sort else x.itemsize + 16)


def _4bit_product(op: Op, a: Arguments) -> int:
    """For all but a few rows, bitsandbytes dequantizes the whole weight."""
    x, (width_out, width_in) = a["A"], op.args["shapeB"]
    return width_out * width_in * x.itemsize if x.numel() > width_in else 0


def _int32_product(op: Op, a: Arguments) -> int:
    return 4 * op.outputs[0].numel


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    **_named("mm bmm", _matrices("self", "mat2")),
    "addmm": _matrices("mat1", "mat2"),
    "baddbmm": _matrices("batch1", "batch2"),
    **_named("conv1d conv2d conv3d convolution", _in_one_format("input", "weight")),
    "convolution_backward": _in_one_format("input", "weight", "grad_output"),
    "native_batch_norm_backward": lambda op, a: (
        0 if a["grad_out"].stride() == a["input"].stride() else op.inputs[0].nbytes
    ),
    **_named("layer_norm native_layer_norm native_group_norm rms_norm", _contiguous("input")),
    **_named("native_layer_norm_backward native_group_norm_backward", _contiguous("grad_out", "input")),
    "_fused_rms_norm_backward": _contiguous("grad_out", "input"),
    **_named("softmax _softmax _log_softmax", _contiguous("self")),
    "_softmax_backward_data": lambda op, a: _bytes(a["output"]),  # the gradient times the output
    "_safe_softmax": lambda op, a: a["self"].numel(),  # which scores are masked
    "_log_softmax_backward_data": _contiguous("grad_output"),
    "roll": _roll,
    **_named("sort argsort", _sort),
    **_named("mse_loss smooth_l1_loss huber_loss", _unreduced(1)),
    "binary_cross_entropy_with_logits": _unreduced(2),
    **_named("bitsandbytes::int8_scaled_mm bitsandbytes::int8_mixed_scaled_mm", _int32_product),
    "bitsandbytes::gemm_4bit": _4bit_product,
    "embedding_dense_backward": _embedding_backward,
    **_named(_REDUCTIONS, _reduction),
}
