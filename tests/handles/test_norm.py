import pytest
import torch
from torch import nn

from tests.handles.tables import backward_test, case, counts, table_test

SHAPE, N = (2, 6, 5, 7), 2 * 6 * 5 * 7

CASES = {
    "batch_eval": case(nn.BatchNorm2d(6).eval(), SHAPE, flops=2 * N, fvcore=2 * N, thop=2 * N),
    "batch_eval_plain": case(nn.BatchNorm2d(6, affine=False).eval(), SHAPE, flops=2 * N, fvcore=N, thop=2 * N),
    "batch_train": case(nn.BatchNorm2d(6), SHAPE, flops=7 * N + 2 * 6, fvcore=5 * N),
    "batch_untracked": case(
        nn.BatchNorm1d(6, affine=False, track_running_stats=False).eval(), (9, 6), flops=5 * 54 + 2 * 6, fvcore=4 * 54
    ),
    "layer": case(nn.LayerNorm(7), SHAPE, flops=7 * N + 2 * (2 * 6 * 5), fvcore=5 * N),
    "layer_two_dims": case(nn.LayerNorm((5, 7), bias=False), SHAPE, flops=6 * N + 2 * (2 * 6), fvcore=5 * N),
    "layer_plain": case(nn.LayerNorm(7, elementwise_affine=False), SHAPE, flops=5 * N + 2 * (2 * 6 * 5), fvcore=4 * N),
    "group": case(nn.GroupNorm(3, 6), SHAPE, flops=7 * N + 2 * (2 * 3), fvcore=5 * N),
    "instance": case(nn.InstanceNorm2d(6), SHAPE, flops=5 * N + 2 * (2 * 6), fvcore=4 * N),
    "instance_tracked": case(
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True).eval(), SHAPE, flops=2 * N, fvcore=5 * N
    ),
    "rms": case(nn.RMSNorm(7), SHAPE, flops=4 * N + 2 * (2 * 6 * 5)),
}

test_forward = table_test(CASES, category="norm")

test_backward = backward_test(
    {
        "layer": case(nn.LayerNorm(7), SHAPE, flops=(2 + 8 + 2 + 1) * N, fvcore=0),
        "layer_frozen": case(nn.LayerNorm(7).requires_grad_(False), SHAPE, flops=(2 + 8) * N),
        "group_plain": case(nn.GroupNorm(3, 6, affine=False), SHAPE, flops=(2 + 7) * N),
        "batch_train": case(nn.BatchNorm2d(6), SHAPE, flops=(2 + 8 + 2 + 1) * N),
        "batch_frozen": case(nn.BatchNorm2d(6).eval().requires_grad_(False), SHAPE, flops=N),
    }
)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="fvcore needs torch.jit.script")
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"rms"}))
def test_the_fvcore_terms_are_fvcores(name):
    module, inputs, expected = CASES[name]
    analysis = pytest.importorskip("fvcore.nn").FlopCountAnalysis(module, inputs)
    assert analysis.unsupported_ops_warnings(False).total() == expected["fvcore"]


def test_equal_to_the_norms_written_out():
    def rms(x, weight):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight

    def layer(x, weight, bias):
        return rms(x - x.mean(-1, keepdim=True), weight) + bias

    assert counts(nn.RMSNorm(7), SHAPE)["flops"] == counts(rms, SHAPE, (7,))["flops"]
    assert counts(nn.LayerNorm(7), SHAPE)["flops"] == counts(layer, SHAPE, (7,), (7,))["flops"]
