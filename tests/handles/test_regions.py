from functools import partial

import torch
from torchvision import ops

from tests.handles.tables import backward_test, case, table_test

IMAGE = (2, 3, 4, 5)
BOXES = torch.tensor([[0.0, 0, 0, 3, 2], [1, 1, 1, 4, 3], [1, 0, 1, 2, 3]])

test_forward = table_test(
    {
        "align": case(
            partial(ops.roi_align, output_size=(2, 7), sampling_ratio=2), IMAGE, BOXES, flops=8 * 4 * (3 * 3 * 2 * 7)
        ),
        "align_adaptive": case(partial(ops.roi_align, output_size=(2, 7)), IMAGE, BOXES, flops=8 * (3 * 3 * 2 * 7)),
        "align_by_position": case(
            partial(ops.ps_roi_align, output_size=2, sampling_ratio=3), (2, 20, 4, 5), BOXES, flops=8 * 9 * (3 * 5 * 4)
        ),
        "pool": case(partial(ops.roi_pool, output_size=(2, 7)), IMAGE, BOXES, flops=3 * 3 * 2 * 7, category="pooling"),
        "nms": case(
            partial(ops.nms, iou_threshold=0.5), (7, 4), (7,), flops=3 * 7 + 12 * (7 * 6 // 2), category="other"
        ),
    },
    category="resample",
    tracers=("dispatch", "jit"),
)

test_backward = backward_test(
    {
        "align": case(
            partial(ops.roi_align, output_size=(2, 7), sampling_ratio=2),
            IMAGE,
            BOXES,
            flops=(8 * 4 + 1) * (3 * 3 * 2 * 7),
        ),
    }
)
