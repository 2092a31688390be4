"""Models and handles as people bring them from fvcore, where a TorchScript trace alone would go wrong."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from analyzer import AnalysisError, FlopAnalyzer
from handles import get_shape
from tests.compat.nets import ROWS
from tests.nets import Net


@pytest.mark.parametrize(
    ("rows_kept", "expected"),
    [
        (lambda x: int(x.size(0) * 0.29), 28),  # 28.999... as a double, but 29 in float32
        (lambda x: 9 if isinstance(x.shape[0], int) else 1, 9),
        (lambda x: {200: 9}.get(x.numel(), 1), 9),
        (lambda x: {200: 9}.get(torch.numel(x), 1), 9),
        (lambda x: {200: 9}.get(x.nelement(), 1), 9),
    ],
)
def test_sizes_are_ints(rows_kept, expected):
    model = Net(lambda m, x: m.fc(x[: rows_kept(x)]), fc=nn.Linear(2, 5))
    assert FlopAnalyzer(model, torch.ones(100, 2), tracer="jit").total() == expected * 2 * 5


def test_a_branch_for_the_tracer_may_take_sizes_for_tensors():
    def body(m, x):
        rows = x.size(0)
        rows -= 1
        return m.fc(x[: rows.clamp(min=1) if torch.jit.is_tracing() else rows])

    assert FlopAnalyzer(Net(body, fc=nn.Linear(7, 5)), ROWS, tracer="jit").total() == 2 * 7 * 5


def test_a_size_keeps_its_place_among_the_inputs_of_a_function():
    class Head(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, rows, weight):
            return x @ weight

    flops = FlopAnalyzer(Net(lambda m, x: Head.apply(x, x.size(0), torch.ones(7, 5))), ROWS)
    assert flops.set_op_handle("prim::PythonOp.Head", lambda inputs, outputs: get_shape(inputs[2])[1]).total() == 5


def test_weights_narrowed_through_data():
    def body(m, x):
        m.fc.weight.data = m.fc.weight.data[:2]
        return m.fc(x)

    model = Net(body, fc=nn.Linear(7, 5, bias=False))
    assert FlopAnalyzer(model, ROWS).total() == 3 * 7 * 2
    with pytest.raises(AnalysisError, match=r"assignment to \.data"):
        FlopAnalyzer(model, ROWS, tracer="jit").total()
    assert model.fc.weight.shape == (5, 7)


def test_hooks_left_by_a_failed_run_of_fvcore_move_no_count(fvcore):
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 2))
    with pytest.raises(RuntimeError):
        fvcore.FlopCountAnalysis(model, torch.ones(3, 8)).total()
    assert model[0]._forward_pre_hooks
    assert FlopAnalyzer(model, ROWS).by_module() == {"": 3 * 7 * 5 + 3 * 5 * 2, "0": 3 * 7 * 5, "1": 3 * 5 * 2}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("aten::swish", "'aten::hardswish'"),
        ("aten::linear.out", "'aten::linear'"),
        ("my lib::op", "names like"),
        ("aten::size", "bookkeeping"),
    ],
)
def test_a_stale_name_is_logged_and_does_no_harm(name, reason, caplog):
    flops = FlopAnalyzer(nn.Linear(7, 5), ROWS).set_op_handle(name, lambda i, o: 1, "aten::linear", lambda i, o: 4)
    assert flops.total() == 4
    assert reason in caplog.text


def test_a_named_tuple_is_unpacked_if_forward_takes_its_fields():
    class Whole(nn.Module):
        def forward(self, pair):
            return pair.left @ pair.right

    pair = namedtuple("Pair", "left right")(ROWS, torch.ones(7, 5))
    assert FlopAnalyzer(Net(lambda m, left, right: left @ right), pair).total() == 3 * 7 * 5
    assert FlopAnalyzer(Whole(), pair).total() == 3 * 7 * 5
    packed = pack_padded_sequence(torch.ones(4, 2, 7), [4, 1])
    assert FlopAnalyzer(Net(lambda m, x: m.rnn(x), rnn=nn.RNN(7, 3)), packed).total() == (4 + 1) * 3 * (7 + 3)
