"""torchvision's operators on regions and boxes."""

from __future__ import annotations

from handles.records import Cost, TensorSpec
from handles.resample import blend, spread
from handles.table import Table

HANDLES = Table()

_OVERLAP = 12  # 4 for the corners, 2 differences, 2 clamps, the area, 2 for the union, the ratio


def _samples(sampling_ratio: int) -> int:
    return max(sampling_ratio, 1) ** 2  # an adaptive ratio follows the boxes' values, and is at least 1


@HANDLES.add("torchvision::roi_align torchvision::ps_roi_align torchvision::qroi_align")
def roi_align(out: TensorSpec, sampling_ratio: int) -> Cost:
    """8 flops per sample, to interpolate it and average it in; one sample per output if the ratio is adaptive."""
    return Cost(flops=(blend(4) + 1) * _samples(sampling_ratio) * out.numel, category="resample")


@HANDLES.add("torchvision::_roi_align_backward torchvision::_ps_roi_align_backward")
def roi_align_backward(grad: TensorSpec, sampling_ratio: int) -> Cost:
    """8 flops per sample, and 1 per element of the incoming gradient."""
    return Cost(flops=(spread(4) * _samples(sampling_ratio) + 1) * grad.numel, category="resample")


@HANDLES.add("torchvision::roi_pool torchvision::ps_roi_pool")
def roi_pool(out: TensorSpec) -> Cost:
    """1 flop per output, since the size of a bin follows the boxes' values."""
    return Cost(flops=out.numel, category="pooling")


@HANDLES.add("torchvision::_roi_pool_backward torchvision::_ps_roi_pool_backward")
def roi_pool_backward(grad: TensorSpec) -> Cost:
    """1 flop per element of the incoming gradient."""
    return roi_pool(grad)


@HANDLES.add("torchvision::nms torchvision::qnms")
def suppression(dets: TensorSpec) -> Cost:
    """3 flops per box for its area, and 12 for the overlap of every pair."""
    boxes = dets.shape[0]
    return Cost(flops=3 * boxes + _OVERLAP * (boxes * (boxes - 1) // 2))
