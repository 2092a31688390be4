import math
from functools import partial

import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.handles.tables import backward_test, case, counts, table_test

IMAGE = (2, 3, 8, 12)

test_forward = table_test(
    {
        "max": case(nn.MaxPool2d((2, 3)), IMAGE, flops=2 * 3 * 4 * 4 * (2 * 3 - 1)),
        "max_one_size": case(partial(F.max_pool2d, kernel_size=[2]), IMAGE, flops=2 * 3 * 4 * 6 * (2 * 2 - 1)),
        "max_indices": case(nn.MaxPool1d(3, return_indices=True), (2, 5, 12), flops=2 * 5 * 4 * (3 - 1)),
        "max_3d_unbatched": case(nn.MaxPool3d(2), (3, 4, 6, 10), flops=3 * 2 * 3 * 5 * (8 - 1)),
        "average": case(nn.AvgPool2d(3, 2, 1), IMAGE, flops=2 * 3 * 4 * 6 * 9, thop=2 * 3 * 4 * 6),
        "average_1d": case(nn.AvgPool1d(4), (2, 5, 12), flops=2 * 5 * 3 * 4, thop=2 * 5 * 3),
        "global": case(nn.AdaptiveAvgPool2d(1), IMAGE, flops=2 * 3 * 96, fvcore=2 * 3 * 96, thop=2 * 3 * (96 + 1)),
        # Five into three: windows of 2, 3 and 2.
        "uneven": case(nn.AdaptiveAvgPool1d(3), (2, 4, 5), flops=2 * 4 * (2 + 3 + 2), thop=2 * 4 * (2 + 3 + 2 + 3)),
        "adaptive_3d": case(
            nn.AdaptiveAvgPool3d((1, None, 2)), (2, 3, 5, 4), flops=2 * 5 * 2 * 6, thop=2 * 5 * 2 * (6 + 1)
        ),
        "adaptive_max": case(nn.AdaptiveMaxPool2d((2, 4)), IMAGE, flops=2 * 3 * 2 * 4 * (4 * 3 - 1)),
        "empty_batch": case(nn.AdaptiveAvgPool2d(1), (0, 3, 8, 12)),
    },
    category="pooling",
)

test_backward = backward_test(
    {
        "max": case(nn.MaxPool2d((2, 3)), IMAGE, flops=2 * 3 * 4 * 4),
        "average": case(nn.AvgPool2d((2, 3)), IMAGE, flops=2 * 3 * 4 * 4 * (2 * 3 + 1)),
        "adaptive": case(nn.AdaptiveAvgPool2d((2, 4)), IMAGE, flops=2 * 3 * 2 * 4 * (4 * 3 + 1)),
    }
)

PROPERTY = settings(max_examples=15, derandomize=True, deadline=None, database=None)
SIZE = st.integers(1, 9)


@PROPERTY
@given(size=SIZE, target=SIZE)
def test_adaptive_pooling_equals_its_windows_taken_one_by_one(size, target):
    def windows(reduce, x):
        return [reduce(x[..., j * size // target : math.ceil((j + 1) * size / target)]) for j in range(target)]

    for layer, reduce in ((nn.AdaptiveAvgPool1d, lambda x: x.mean(-1)), (nn.AdaptiveMaxPool1d, lambda x: x.amax(-1))):
        assert counts(layer(target), (2, 3, size))["flops"] == counts(partial(windows, reduce), (2, 3, size))["flops"]


@PROPERTY
@given(height=st.integers(1, 4), width=st.integers(1, 4), stride=st.integers(1, 3))
def test_pooling_equals_a_reduction_of_unfolded_windows(height, width, stride):
    def unfolded(x):
        return x.unfold(2, height, stride).unfold(3, width, stride)

    kernel = (height, width)
    assert counts(nn.MaxPool2d(kernel, stride), IMAGE) == counts(lambda x: unfolded(x).amax((-2, -1)), IMAGE)
    assert (
        counts(nn.AvgPool2d(kernel, stride), IMAGE)["flops"]
        == counts(lambda x: unfolded(x).mean((-2, -1)), IMAGE)["flops"]
    )
