"""Which model answers for a kernel: its family's by name, one by torch's tags, or a rough one from its handle."""

from __future__ import annotations

from collections.abc import Callable

from analyzer.graph import Kernel
from analyzer.predict.fusion import FUSED
from analyzer.predict.speed import attention, convolutions, elementwise, lookups, norms, products, recurrent
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.operands import innermost, traffic
from analyzer.predict.speed.quantized import quantized_product
from handles import Cost, Op
from handles.free import BOOKKEEPING, VIEWS
from handles.names import out_of_place
from handles.table import qualify
from handles.traffic import bytes_moved

ROUGH_PRODUCT, ROUGH, UNKNOWN, TRANSFER = "other product", "other", "unknown", "transfer"
_MODELS = {
    name: model
    for family in (elementwise, lookups, norms, products, convolutions, attention, recurrent)
    for name, model in family.MODELS.items()
}
_NO_KERNEL = frozenset(qualify(f"{BOOKKEEPING} {VIEWS}"))
_FSDP_COPIES = frozenset(qualify("split_with_sizes_copy _chunk_cat"))  # each is one kernel over contiguous parts
_TRANSFER_RATE = 12e9  # bytes/s over PCIe, from or to the host's pageable memory


def demands_of(kernel: Kernel, chip: Chip, cost_of: Callable[[Op], Cost | None]) -> list[Demand]:
    """What the kernel launches, which is nothing if it only allocates or runs on the host."""
    op, tensors = kernel.op, (*kernel.inputs, *kernel.outputs)
    name, on_gpu = out_of_place(op.name), [tensor.device != "cpu" for tensor in tensors]
    if name in _NO_KERNEL or (tensors and not any(tensor.spec.numel for tensor in tensors if tensor.device != "cpu")):
        return []
    if name in ("aten::_to_copy", "aten::copy") and not all(on_gpu):
        nbytes = kernel.outputs[0].spec.nbytes
        return [Demand(TRANSFER, nbytes, busy=min(1, _TRANSFER_RATE / chip.bandwidth))]
    if name == FUSED:
        return [_fused(kernel)]
    if name in _FSDP_COPIES:
        return [Demand("element-wise", bytes_moved(op))]
    is_strided = all(tensor.strides is not None for tensor in tensors)
    if quantized := quantized_product(kernel):
        return quantized.demands(chip)
    if is_strided and name in _MODELS:
        return _MODELS[name](kernel, chip)
    if is_strided and name.startswith("aten::") and "pointwise" in op.tags:
        return elementwise.pointwise(kernel, chip)
    return [rough(op, cost_of(op), chip)]


def rough(op: Op, cost: Cost | None, chip: Chip) -> Demand:
    """For a kernel that has no model, from its count. One that is unknown is charged for its operands' bytes."""
    nbytes = bytes_moved(op)
    if cost is None:
        return Demand(UNKNOWN, nbytes)
    if not cost.macs:
        return Demand(ROUGH, nbytes, flops=0, padded_flops=cost.flops)
    floats = (spec.dtype for spec in (*op.inputs, *op.outputs) if spec.dtype.startswith(("float", "bfloat", "complex")))
    unit = chip.unit(next(floats, "int8"), "conv" if cost.category == "conv" else "matmul")
    return Demand(ROUGH_PRODUCT, nbytes, flops=2 * cost.macs, padded_flops=2 * cost.macs, dtype=unit)


def _fused(kernel: Kernel) -> Demand:
    """A kernel that Inductor writes. Its ``rows`` are its operations, over all elements."""
    args = kernel.op.args
    large = [x for x in (*kernel.inputs, *kernel.outputs) if 4 * x.spec.numel >= args["elements"]]
    family = "fused reduction" if args["reduces"] else "fused element-wise"
    if not args["reduces"] and len({innermost(x) for x in large if len(x.spec.shape) == len(large[0].spec.shape)}) > 1:
        family = "fused transposing"
    return Demand(family, traffic(kernel), args["elements"], args["elements"] * len(args["operators"]))
