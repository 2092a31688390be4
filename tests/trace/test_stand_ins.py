"""Stand-ins come out of a layer with the shape, dtype and memory order of the real result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from analyzer import AnalysisError, analyze
from analyzer.trace.standins import planner
from tests.nets import Net

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
sizes = st.integers(1, 5)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool])


@st.composite
def tensors(draw, shape=None, dtype=None):
    shape = draw(st.lists(sizes, min_size=1, max_size=4)) if shape is None else shape
    order = draw(st.permutations(range(len(shape))))
    tensor = torch.ones([shape[dim] for dim in order], dtype=dtype or draw(dtypes))
    return tensor.permute([order.index(dim) for dim in range(len(shape))])


def layouts(result):
    found = torch.utils._pytree.tree_leaves(result)
    return [(tuple(t.shape), t.dtype, [s for s, size in zip(t.stride(), t.shape) if size > 1]) for t in found]


def check(function, *inputs):
    seen = []
    parts = {"inner": function} if isinstance(function, nn.Module) else {}
    model = Net(lambda m, *args: seen.append(layouts(getattr(m, "inner", function)(*args))), **parts)
    try:
        with torch.no_grad():
            expected = layouts(function(*inputs))
    except (RuntimeError, IndexError, ValueError):
        with pytest.raises(AnalysisError):
            analyze(model, inputs)
        return
    analyze(model, inputs)
    assert seen == [expected]  # once, so no real run stood in


@quick
@given(st.data(), st.sampled_from([torch.add, torch.mul, torch.div, torch.maximum, torch.eq, torch.pow]))
def test_broadcasting_and_promotion(data, function):
    first = data.draw(tensors())
    shape = [data.draw(st.sampled_from([size, size, 1, 3])) for size in first.shape][data.draw(st.integers(0, 4)) :]
    second = data.draw(tensors(shape, data.draw(st.sampled_from([torch.float32, torch.float64, torch.int64]))))
    check(function, first, second)


@quick
@given(tensors(), st.sampled_from([2, 2.0, True]))
def test_scalars_promote_by_their_type(x, scalar):
    check(lambda x: x * scalar, x)


@quick
@given(tensors(dtype=torch.float32), st.integers(-4, 4), st.booleans())
def test_operators_along_a_dimension(x, dim, keep):
    check(lambda x: (x.mean(dim, keep), x.sum([dim], keep), torch.cat([x, x], dim), x.softmax(dim), F.gelu(x)), x)


@quick
@given(tensors(dtype=torch.float32), sizes)
def test_linear_and_norms(x, width):
    check(nn.Linear(width, 3), x)
    check(nn.LayerNorm(width), x)
    check(nn.GroupNorm(1, width), x.contiguous().expand(2, *x.shape).contiguous())
    check(nn.BatchNorm1d(width).eval(), x.contiguous())


@quick
@given(
    st.integers(1, 3), sizes, st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.booleans(), st.integers(3, 9)
)
def test_convolutions_and_pooling(rank, kernel, stride, padding, dilation, transposed, size):
    x = torch.ones(2, 4, *range(size + 8, size + 8 + rank))
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    check(layer(4, 6, kernel, stride, padding, dilation=dilation, groups=2), x)
    check(getattr(nn, f"MaxPool{rank}d")(kernel, stride, min(padding, kernel // 2), ceil_mode=transposed), x)
    check(getattr(nn, f"AdaptiveAvgPool{rank}d")(kernel), x)


@quick
@given(st.sampled_from([nn.RNN, nn.GRU, nn.LSTM]), st.integers(1, 2), st.booleans(), st.booleans(), sizes)
def test_recurrent_layers(layer, depth, both_ways, batch_first, steps):
    check(layer(3, 4, depth, bidirectional=both_ways, batch_first=batch_first), torch.ones(steps, 2, 3))


@quick
@given(sizes, sizes, st.booleans(), st.sampled_from([8, 6]))
def test_attention(queries, keys, heads_last, width):
    query = torch.ones(2, queries, 3, 8).transpose(1, 2) if heads_last else torch.ones(2, 3, queries, 8)
    check(F.scaled_dot_product_attention, query, torch.ones(2, 3, keys, 8), torch.ones(2, 3, keys, width))


def test_remembered_calls_follow_autocast_and_the_default_dtype():
    def function(x, counts):
        with torch.autocast("cpu"):
            cast = x @ x.T
        return x @ x.T, cast, x @ x.T, counts / 2, torch.zeros(3)

    inputs = torch.ones(3, 4), torch.ones(3, dtype=torch.long)
    check(function, *inputs)
    torch.set_default_dtype(torch.float64)
    try:
        check(function, *inputs)
    finally:
        torch.set_default_dtype(torch.float32)


@quick
@given(tensors([2, 3, 6, 5], torch.float32), st.sampled_from([torch.contiguous_format, torch.channels_last]), sizes)
def test_memory_order_through_a_convolution(x, order, kernel):
    check(nn.Conv2d(3, 4, kernel).to(memory_format=order), x.contiguous())
    check(nn.Conv2d(3, 4, kernel), x.contiguous(memory_format=order))
    check(nn.Conv2d(3, 4, kernel), x)


def test_a_repeat_gives_the_same_report_and_follows_what_the_first_did_not_show():
    def body(m, x, y):
        grid = torch.zeros(4, 6)
        grid[1:3, ::2] = 1
        rows = int(grid[None, 1:].sum())
        return m.attention(x, y, y, need_weights=False)[0][:rows].flatten(1).chunk(2, 1)[0] @ torch.ones(8, 3)

    model, x = Net(body, attention=nn.MultiheadAttention(8, 2)), torch.ones(9, 2, 8)
    planner.plans.clear()
    for inputs, projections in (((x, x), 1), ((x, x.clone()), 2)):
        first = analyze(model, inputs)
        assert analyze(model, inputs) == first
        assert first.macs == 18 * 4 * 8 * 8 + 2 * 9 * 9 * 2 * 8 + 6 * 8 * 3
        assert sum(entry.calls for entry in first.entries if entry.operator == "linear") == projections + 1
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "no fused kernel" in analyze(model, (x, x)).notes[0]
