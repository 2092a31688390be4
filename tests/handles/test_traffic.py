from functools import cache

import pytest
import torch
from torch import nn

from analyzer import analyze
from tests.handles.tables import TRACERS, Apply, Cases, case

SHAPE, N = (3, 5), 3 * 5
ROWS = torch.tensor([0, 2])

CASES = {
    "product": case(torch.mm, SHAPE, (5, 7), bytes=4 * (N + 5 * 7 + 3 * 7)),
    "conv": case(nn.Conv1d(3, 2, 4), SHAPE, bytes=4 * (N + 2 * 3 * 4 + 2 + 2 * 2)),
    "python_number": case(lambda x: x * 2, SHAPE, bytes=4 * (N + N)),
    "in_place": case(lambda x, y: x.new_empty(SHAPE).add_(y), SHAPE, (5,), bytes=4 * (N + 5 + N)),
    "copy": case(lambda x: x.new_empty(SHAPE).copy_(x), SHAPE, bytes=4 * (N + N)),
    "views": case(lambda x: x.view(5, 3).t()[1:].unsqueeze(0).detach(), SHAPE, bytes=0),
    "same_dtype": case(lambda x: x.to(torch.float32).type_as(x), SHAPE, bytes=0),
    "cast": case(lambda x: x.half(), SHAPE, bytes=(4 + 2) * N),
    "comparison": case(lambda x: x > 0, SHAPE, bytes=(4 + 1) * N),
    "dropout_eval": case(nn.Dropout().eval(), SHAPE, bytes=0),
    "dropout": case(nn.Dropout(), SHAPE, bytes=4 * (N + N)),
    "embedding": case(nn.Embedding(100, 7), ROWS, bytes=8 * 2 + 4 * (2 * 7 + 2 * 7)),
    "index": case(lambda x, rows: x[rows], SHAPE, ROWS, bytes=8 * 2 + 4 * (2 * 5 + 2 * 5)),
    "cache_update": case(
        lambda x, rows: x.new_empty(99, 5).index_copy_(0, rows, x), (2, 5), ROWS, bytes=8 * 2 + 4 * (10 + 10)
    ),
    "like": case(torch.zeros_like, SHAPE, bytes=4 * N),
    "empty": case(torch.empty_like, SHAPE, bytes=0),
}


@cache
def moved(tracer):
    inputs = tuple(tensor for item in CASES.values() for tensor in item.inputs)
    return analyze(Cases(CASES), inputs, tracer=tracer).by_module("bytes")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_bytes_read_and_written(tracer, name):
    assert moved(tracer)[f"cases.case_{name}"] == CASES[name].expected["bytes"]


@pytest.mark.parametrize(("rows", "experts_read"), [(2, 2), (8, 8), (32, 8)])
def test_routed_experts_are_read_only_if_a_row_can_reach_them(rows, experts_read):
    grouped_mm = getattr(torch, "_grouped_mm", None) or pytest.skip("this torch has no grouped product")
    with torch.device("meta"):
        x, weights = torch.empty(rows, 16).bfloat16(), torch.empty(8, 16, 32).bfloat16()
        inputs = x, weights, torch.empty(8, dtype=torch.int32)
    moved = analyze(Apply(grouped_mm), inputs).total("bytes")
    assert moved == 2 * (rows * 16 + experts_read * 16 * 32 + rows * 32) + 4 * 8
