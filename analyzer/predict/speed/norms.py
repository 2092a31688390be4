"""Norms, softmax and reductions: kernels that sum along rows, most of which then read their input again."""

from __future__ import annotations

from math import prod

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, Models, round_up
from analyzer.predict.speed.operands import innermost, is_channels_last, is_dense, stored_bytes, traffic
from handles import TensorSpec

MODELS = Models()

_WARP = 32
_LONGEST_ROW_OF_A_WARP = 1024  # softmax keeps such a row in registers
_ROWS_TO_FILL = 2  # for each multiprocessor, where one block of threads takes a whole row
_ROWS_IN_FLIGHT = 2  # likewise


def _by_rows(family: str, nbytes: float, x: TensorSpec, rows: int, chip: Chip, rereads: int = 0) -> Demand:
    """A block of threads for each row. It reads the row ``rereads`` more times, from L2 as far as that holds it."""
    in_flight = min(rows, _ROWS_IN_FLIGHT * chip.sms) * x.nbytes / max(rows, 1)
    missed = max(0, 1 - chip.l2_cache / max(in_flight, 1))
    busy = min(1, max(rows, 1) / (_ROWS_TO_FILL * chip.sms))
    return Demand(family, nbytes + rereads * missed * x.nbytes, x.numel, rows, busy=busy)


@MODELS.add("""
    native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional _batch_norm_with_update _batch_norm_no_update
""")
def batch_norm(kernel: Kernel, chip: Chip) -> list[Demand]:
    """In training, a pass for the statistics comes first."""
    trains = kernel.op.args.get("training", kernel.op.name.endswith("with_update"))
    return [_by_channel("batch norm in training" if trains else "batch norm", kernel, 3 if trains else 2)]


@MODELS.add("native_batch_norm_backward cudnn_batch_norm_backward batch_norm_backward")
def batch_norm_backward(kernel: Kernel, chip: Chip) -> list[Demand]:
    """It reads the input and the gradient for their sums, and again for the result."""
    return [_by_channel("batch norm in training", kernel, 5)]


def _by_channel(family: str, kernel: Kernel, passes: int) -> Demand:
    # (batch, channels, *size)
    x = kernel.inputs[0]
    nbytes, elements = passes * x.spec.nbytes, passes * x.spec.numel
    if is_channels_last(x) or prod(x.spec.shape[2:]) == 1:
        return Demand(f"{family}, channels last", nbytes, elements)
    return Demand(family, nbytes, elements, passes * prod(x.spec.shape[:2]))


@MODELS.add("native_layer_norm _fused_rms_norm native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm(kernel: Kernel, chip: Chip) -> list[Demand]:
    """An input that is not contiguous is copied first. The weight's gradient takes a second pass."""
    args = kernel.op.args
    x, is_backward = args["input"], kernel.op.name.endswith("backward")
    rows = x.numel // max(prod(args["normalized_shape"]), 1)
    demands = [*_made_contiguous(kernel, 1 + is_backward), _by_rows("layer norm", traffic(kernel), x, rows, chip, 1)]
    if is_backward and any(args["output_mask"][1:]):
        demands.append(Demand("reduction across rows", 2 * x.nbytes, x.numel))
    return demands


@MODELS.add("native_group_norm native_group_norm_backward")
def group_norm(kernel: Kernel, chip: Chip) -> list[Demand]:
    """One kernel for the sums of each group, and an element-wise one that applies them."""
    args = kernel.op.args
    x, operands = args["input"], 1 + kernel.op.name.endswith("backward")
    rows = args["N"] * (args["group"] if operands == 1 else args["C"])
    sums = _by_rows("group norm", operands * x.nbytes, x, rows, chip)._replace(launches=2)
    return [sums, Demand("strided element-wise", (operands + 1) * x.nbytes, x.numel)]


@MODELS.add("""
    _softmax _log_softmax _safe_softmax _masked_softmax _softmax_backward_data _log_softmax_backward_data
""")
def softmax(kernel: Kernel, chip: Chip) -> list[Demand]:
    """A warp takes a short row, padded to a power of two. A long one is read three times."""
    x, is_backward = kernel.inputs[0].spec, "backward" in kernel.op.name
    length = x.shape[kernel.op.args.get("dim") or 0] if x.numel > 1 else 1
    rows, copies = x.numel // length, _made_contiguous(kernel, 1 + is_backward)
    if length > _LONGEST_ROW_OF_A_WARP:
        return [*copies, _by_rows("long softmax", traffic(kernel), x, rows, chip, 1 if is_backward else 2)]
    return [*copies, Demand("softmax", traffic(kernel), rows * 2 ** (length - 1).bit_length(), rows)]


def _made_contiguous(kernel: Kernel, operands: int) -> list[Demand]:
    copies = []
    for x in kernel.inputs[:operands]:
        strides = [stride for size, stride in zip(x.spec.shape, x.strides or ()) if size > 1]
        if not is_dense(x) or strides != sorted(strides, reverse=True):
            family = "strided element-wise" if not strides or strides[-1] <= 1 else "transposing"
            copies.append(Demand(family, stored_bytes(x) + x.spec.nbytes, x.spec.numel))
    return copies


@MODELS.add("""
    sum mean amax amin max min prod var std var_mean std_mean linalg_vector_norm norm argmax argmin all any nansum
    aminmax count_nonzero
""")
def reduction(kernel: Kernel, chip: Chip) -> list[Demand]:
    """Along memory, a warp sums each row. Across it, each thread keeps sums of its own."""
    x, results = kernel.inputs[0], max(kernel.outputs[0].spec.numel, 1)
    dims, rank = kernel.op.args.get("dim"), max(len(x.spec.shape), 1)
    reduced = range(rank) if dims in (None, ()) else [dims] if isinstance(dims, int) else dims
    if innermost(x) in (dim % rank for dim in reduced):
        return [Demand("reduction", traffic(kernel), results * round_up(x.spec.numel // results, _WARP), results)]
    family = "reduction, channels last" if is_channels_last(x) else "reduction across rows"
    return [Demand(family, traffic(kernel), x.spec.numel)]
