"""Kernels whose threads work out where to read or write: pooling, resampling, indexing and sorting."""

from __future__ import annotations

from itertools import zip_longest
from math import prod

from analyzer.graph import Kernel
from analyzer.predict.speed.chip import Chip
from analyzer.predict.speed.demand import Demand, Models
from analyzer.predict.speed.operands import is_channels_last, itemsize, total_bytes, traffic
from handles import Op
from handles.free import GATHERS
from handles.traffic import bytes_moved

MODELS = Models()

_INDEX_BYTES = 8
_THREADS_TO_FILL = 1024  # a multiprocessor


def _both_ways(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


@MODELS.add(_both_ways("avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d"))
@MODELS.add(_both_ways("avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices adaptive_max_pool3d"))
def pool(kernel: Kernel, chip: Chip) -> list[Demand]:
    """Its ``elements`` are the values in all windows, and its ``rows`` the results. A maximum also stores its index."""
    x, out = kernel.inputs[0], kernel.outputs[0].spec
    rank = 3 if "3d" in kernel.op.name else 2
    sizes = sorted((x.spec.numel, out.numel))
    window = kernel.op.args.get("kernel_size")
    read = sizes[0] * prod((window * rank)[:rank]) if window else sizes[1]
    family = "pooling, channels last" if is_channels_last(x) else "pooling"
    return [Demand(family, traffic(kernel), read, out.numel)]


@MODELS.add(_both_ways("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"))
def interpolate(kernel: Kernel, chip: Chip) -> list[Demand]:
    """With the channels first, a thread takes one position through the whole batch, so a small image idles the chip."""
    out = kernel.outputs[0]
    if kernel.op.name == "aten::upsample_bilinear2d_backward" or is_channels_last(out):
        return resample(kernel, chip)
    positions = max(prod(tensor.spec.shape[2:]) for tensor in (kernel.inputs[0], out))
    threads = max(positions, _THREADS_TO_FILL * chip.sms)
    return [Demand("interpolation", traffic(kernel), prod(out.spec.shape[:2]) * threads)]


@MODELS.add(_both_ways("upsample_nearest1d upsample_nearest2d upsample_nearest3d"))
@MODELS.add("""
    _upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d
    cudnn_grid_sampler im2col col2im unfold_backward reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle repeat
""")
def resample(kernel: Kernel, chip: Chip) -> list[Demand]:
    elements = max(tensor.spec.numel for tensor in (*kernel.inputs, *kernel.outputs))
    return [Demand("resampling", traffic(kernel), elements)]


@MODELS.add(GATHERS)
def gather(kernel: Kernel, chip: Chip) -> list[Demand]:
    return [Demand("indexing", bytes_moved(kernel.op), kernel.outputs[0].spec.numel)]


@MODELS.add("""
    index_put _index_put_impl index_copy index_add scatter scatter_add scatter_reduce masked_scatter
    embedding_dense_backward
""")
def scatter(kernel: Kernel, chip: Chip) -> list[Demand]:
    """Out of place, the result is filled or copied first. In place, only the entries that are hit are written."""
    op, elements = kernel.op, _entries_hit(kernel.op)
    if not op.name.endswith("_"):
        return [Demand("indexing", bytes_moved(op), elements, launches=2)]
    return [Demand("indexing", total_bytes(kernel.inputs[1:]) + elements * itemsize(op.inputs[0]), elements)]


def _entries_hit(op: Op) -> int:
    """The source can be one number for all of them. A mask may hit any entry, unless its source has a row for each."""
    args = op.args
    if op.name.startswith("aten::scatter"):
        return args["index"].numel
    if "values" not in args:
        return (args.get("source") or args["grad_output"]).numel
    indices = [index for index in args["indices"] if index is not None]
    if any(index.dtype in ("bool", "uint8") for index in indices):
        return args["values"].numel if args["values"].numel > 1 else args["self"].numel
    broadcast = map(max, zip_longest(*(index.shape[::-1] for index in indices), fillvalue=1))
    whole = (size for size, index in zip_longest(args["self"].shape, args["indices"]) if index is None)
    return prod(broadcast) * prod(whole)


@MODELS.add("nll_loss_forward nll_loss2d_forward")
def pick_targets(kernel: Kernel, chip: Chip) -> list[Demand]:
    """It reads one score for each target."""
    targets = kernel.op.args["target"]
    return [Demand("indexing", 2 * targets.nbytes, targets.numel)]


@MODELS.add("nll_loss_backward nll_loss2d_backward")
def mark_targets(kernel: Kernel, chip: Chip) -> list[Demand]:
    out = kernel.outputs[0].spec
    return [Demand("element-wise", out.nbytes, out.numel), *pick_targets(kernel, chip)]


@MODELS.add("sort topk kthvalue median unique_dim _unique2")
def sort(kernel: Kernel, chip: Chip) -> list[Demand]:
    """A radix pass for each byte of a value. A sort moves the values and their indices in each."""
    x = kernel.inputs[0].spec
    passes = x.nbytes // max(x.numel, 1)
    moved = 2 * (x.nbytes + _INDEX_BYTES * x.numel) if kernel.op.name != "aten::topk" else x.nbytes
    return [Demand("sorting", passes * moved, passes * x.numel)]
