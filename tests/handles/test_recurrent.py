import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from handles import Op, TensorSpec
from handles.registry import HandleSet
from tests.handles.tables import backward_test, case, counts, numbers, table_test

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")


def steps(layer, shape, count, *, macs, other, outputs):
    return case(layer, shape, macs=count * macs, flops=count * (2 * macs + other), activations=count * outputs)


LSTM = {"macs": 4 * 6 * (7 + 6), "other": 6 * (2 * 4 + 13), "outputs": 2 * 4 * 6}
GRU = {"macs": 3 * 6 * (7 + 6), "other": 6 * (2 * 3 + 10), "outputs": 2 * 3 * 6}
RNN = {"macs": 6 * (7 + 6), "other": 6 * (2 + 2), "outputs": 2 * 6}

test_forward = table_test(
    {
        "lstm": steps(nn.LSTM(7, 6), (5, 2, 7), 5 * 2, **LSTM),
        "lstm_unbatched": steps(nn.LSTM(7, 6), (5, 7), 5, **LSTM),
        "lstm_cell": steps(nn.LSTMCell(7, 6), (3, 7), 3, **LSTM),
        "gru": steps(nn.GRU(7, 6, batch_first=True), (2, 5, 7), 2 * 5, **GRU),
        "gru_cell": steps(nn.GRUCell(7, 6), (3, 7), 3, **GRU),
        "tanh": steps(nn.RNN(7, 6), (5, 2, 7), 5 * 2, **RNN),
        "relu": steps(nn.RNN(7, 6, nonlinearity="relu"), (5, 2, 7), 5 * 2, **RNN),
        "rnn_cell": steps(nn.RNNCell(7, 6), (3, 7), 3, **RNN),
        "stacked_both_ways": steps(
            nn.GRU(7, 6, 2, bias=False, bidirectional=True, dropout=0.5),
            (5, 3, 7),
            5 * 3,
            macs=2 * 3 * 6 * ((7 + 6) + (2 * 6 + 6)),
            other=2 * 2 * 6 * 10 + 2 * 6,
            outputs=2 * 2 * 2 * 3 * 6,
        ),
        "projected": steps(
            nn.LSTM(7, 6, proj_size=3),
            (5, 2, 7),
            5 * 2,
            macs=4 * 6 * (7 + 3) + 6 * 3,
            other=6 * (8 + 13),
            outputs=2 * 4 * 6 + 3,
        ),
    },
    category="recurrent",
)


class FromState(nn.LSTM):
    def forward(self, x, h, c):
        return super().forward(x, (h, c))


test_backward = backward_test(
    {
        "gru": case(nn.GRU(7, 6), (5, 2, 7), (1, 2, 6), macs=2 * (5 * 2 * GRU["macs"])),
        "rnn_cell": case(nn.RNNCell(7, 6), (3, 7), (3, 6), macs=2 * (3 * RNN["macs"])),
        "lstm": case(FromState(7, 6), (5, 2, 7), (1, 2, 6), (1, 2, 6), macs=2 * (5 * 2 * LSTM["macs"])),
    }
)


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_a_packed_batch_costs_its_real_steps(tracer):
    class Packed(nn.LSTM):
        def forward(self, x):
            return super().forward(pack_padded_sequence(x, torch.tensor([5, 2, 1])))[1]

    assert counts(Packed(7, 6), (5, 3, 7), tracer=tracer) == counts(nn.LSTM(7, 6), (5 + 2 + 1, 1, 7))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}, (5, 2, 7)),
        (nn.GRU, {}, (5, 2, 7)),
        (nn.LSTMCell, {}, (3, 7)),
        (nn.GRUCell, {}, (3, 7)),
        (nn.RNNCell, {}, (3, 7)),
    ],
)
def test_quantized_layers_cost_what_float_ones_do(kind, options, shape):
    model = nn.Sequential(kind(7, 6, **options)).eval()
    assert counts(torch.ao.quantization.quantize_dynamic(model), shape) == counts(model, shape)


def lstm_step(from_input, from_state, h, c):
    i, f, g, o = (from_input + from_state).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_step(from_input, from_state, h, c):
    (ri, zi, ni), (rh, zh, nh) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    new = (ni + (ri + rh).sigmoid() * nh).tanh()
    return new + (zi + zh).sigmoid() * (h - new), c


def rnn_step(from_input, from_state, h, c):
    return (from_input + from_state).tanh(), c


STEPS = {nn.LSTM: lstm_step, nn.GRU: gru_step, nn.RNN: rnn_step}


class Unrolled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        ways = 1 + self.layer.bidirectional
        runs = self.layer.all_weights
        for first in range(0, len(runs), ways):
            x = torch.cat([self.run(x, *weights) for weights in runs[first : first + ways]], -1)
        return x

    def run(self, x, w_ih, w_hh, b_ih=None, b_hh=None):
        h = c = x.new_zeros(x.shape[1], self.layer.hidden_size)
        states = []
        for row in x:
            h, c = STEPS[type(self.layer)](F.linear(row, w_ih, b_ih), F.linear(h, w_hh, b_hh), h, c)
            states.append(h)
        return torch.stack(states)


SIZE = st.integers(1, 5)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(list(STEPS)),
    features=SIZE,
    hidden=SIZE,
    depth=st.integers(1, 3),
    bias=st.booleans(),
    both=st.booleans(),
)
def test_equals_the_unrolled_cells(kind, features, hidden, depth, bias, both):
    layer = kind(features, hidden, depth, bias=bias, bidirectional=both)
    assert counts(layer, (3, 2, features)) == counts(Unrolled(layer), (3, 2, features))


def cost(name, *inputs, outputs=(), **args):
    return HandleSet().cost(Op(name, tuple(map(TensorSpec, inputs)), tuple(map(TensorSpec, outputs)), args))


@pytest.mark.parametrize(("kind", "mode"), [(nn.RNN, 1), (nn.LSTM, 2), (nn.GRU, 3)])
def test_cudnn_costs_what_the_layer_does(kind, mode):
    layer = kind(7, 6, 2, bidirectional=True)
    expected = counts(layer, (5, 3, 7))
    weight = tuple(TensorSpec(tuple(p.shape)) for p in layer.parameters())
    args = {"weight": weight, "mode": mode, "num_layers": 2, "bidirectional": True, "train": True, "dropout": 0.0}
    assert numbers(cost("aten::_cudnn_rnn", (5, 3, 7), **args)) == expected
    for to_weights in (False, True):
        backward = cost("aten::_cudnn_rnn_backward", (5, 3, 7), **args, output_mask=(True, True, True, to_weights))
        assert backward.macs == (1 + to_weights) * expected["macs"]


@pytest.mark.parametrize(("name", "gates", "step"), [("lstm", 4, LSTM), ("gru", 3, GRU)])
def test_a_fused_cell_does_all_but_the_products(name, gates, step):
    found = cost(
        f"aten::_thnn_fused_{name}_cell", (3, gates * 6), outputs=[(3, 6)], input_bias=TensorSpec((gates * 6,))
    )
    assert (found.macs, found.flops) == (0, 3 * step["other"])
