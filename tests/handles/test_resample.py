from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.handles.tables import backward_test, case, counts, table_test

IMAGE, N = (2, 3, 4, 5), 2 * 3 * 8 * 10


def double(mode, **options):
    return partial(F.interpolate, scale_factor=2, mode=mode, **options)


def sample(mode):
    return partial(F.grid_sample, mode=mode, align_corners=False)


test_forward = table_test(
    {
        "nearest": case(double("nearest"), IMAGE, fvcore=N),
        "nearest_exact": case(double("nearest-exact"), IMAGE),
        "nearest_1d": case(double("nearest"), (2, 3, 7)),
        "linear": case(double("linear"), (2, 3, 7), flops=3 * (2 * 3 * 14), thop=5 * (2 * 3 * 14)),
        "bilinear": case(double("bilinear"), IMAGE, flops=7 * N, fvcore=4 * N, thop=11 * N),
        "by_size": case(
            partial(F.interpolate, size=(8, 10), mode="bilinear"), IMAGE, flops=7 * N, fvcore=4 * N, thop=11 * N
        ),
        "bicubic": case(double("bicubic"), IMAGE, flops=31 * N, thop=259 * N),
        "trilinear": case(
            double("trilinear"), (1, 2, 3, 4, 5), flops=15 * (2 * 6 * 8 * 10), thop=31 * (2 * 6 * 8 * 10)
        ),
        "antialiased": case(
            partial(F.interpolate, size=(2, 5), mode="bilinear", antialias=True),
            (1, 3, 6, 10),
            flops=(2 * (2 * 3) * (2 * 2) - 1) * (3 * 2 * 5),
            thop=11 * (3 * 2 * 5),
        ),
        "grid": case(sample("bilinear"), IMAGE, (2, 8, 10, 2), flops=7 * N, fvcore=4 * N),
        "grid_nearest": case(sample("nearest"), IMAGE, (2, 8, 10, 2), fvcore=4 * N),
        "grid_bicubic": case(sample("bicubic"), IMAGE, (2, 8, 10, 2), flops=31 * N, fvcore=4 * N),
        "grid_3d": case(sample("bilinear"), (2, 3, 4, 5, 6), (2, 1, 8, 10, 3), flops=15 * N, fvcore=4 * N),
        "affine_grid": case(
            partial(F.affine_grid, size=IMAGE, align_corners=False), (2, 2, 3), flops=4 * (2 * 4 * 5 * 2)
        ),
    },
    category="resample",
)


test_backward = backward_test(
    {
        "nearest": case(double("nearest"), IMAGE, flops=N, fvcore=0),
        "bilinear": case(double("bilinear"), IMAGE, flops=2 * 4 * N, thop=0),
        "grid": case(sample("bilinear"), IMAGE, (2, 8, 10, 2), flops=(1 + 2) * 2 * 4 * N),
    }
)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_inter_area2d"), reason="this torch has no inter-area mode")
@pytest.mark.parametrize("size", [(2, 5), (3, 2), (6, 7)])
def test_resizing_by_area_blends_the_inputs_that_an_output_depends_on(size):
    resize = partial(F.interpolate, size=size, mode="inter-area")
    weights = resize(torch.eye(4 * 5).view(-1, 1, 4, 5))  # of each input in each output
    neighbours = (weights > 1e-4).sum(0)
    assert counts(resize, IMAGE)["flops"] == 2 * 3 * (2 * neighbours - 1).sum()
