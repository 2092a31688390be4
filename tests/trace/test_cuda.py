"""Models that are on a GPU."""

import pytest
import torch
from torch import nn

from analyzer import analyze
from analyzer.trace import Job, trace
from tests.nets import Net, dense
from tests.trace.test_detours import MACS, RUNS
from tests.trace.test_kernels import COMPOSITES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore"),
]


@pytest.mark.parametrize("name", COMPOSITES)
def test_autocast_reaches_inside_a_composite_operator(name):
    body, seen = COMPOSITES[name], []
    inputs = torch.ones(3, 5, device="cuda").bfloat16(), torch.ones(3, 5, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        analyze(Net(lambda m, *x: seen.append(body(*x).dtype)), inputs)
        assert set(seen) == {body(*inputs).dtype}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cast_first", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("layer", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_recurrent_layers_obey_autocast(layer, gates, packed, cast_first, dtype):
    def body(m, x):
        x = x.to(dtype) if cast_first else x
        x = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([4, 4])) if packed else x
        seen.append(m.rnn(x)[0].data.dtype)

    seen, model, x = [], Net(body, rnn=layer(3, 5)).cuda(), torch.ones(4, 2, 3, device="cuda")
    with torch.autocast("cuda", dtype), torch.no_grad():
        model(x)
        report = analyze(model, x)
    assert (seen[1:], report.macs, report.notes) == (seen[:1], 8 * gates * 5 * (3 + 5), ())


@pytest.mark.parametrize("how", RUNS)
def test_the_generator_and_the_weights_are_as_before(how):
    def body(m, x):
        if how != "fx":  # torch.export refuses it
            m.layer.weight.data.mul_(2)
        return m.layer(nn.functional.dropout(x))

    model, x = Net(body, layer=dense(6, 5)).cuda(), torch.ones(4, 6, device="cuda")
    before = torch.cuda.get_rng_state().tolist(), model.layer.weight.tolist()
    assert RUNS[how](model, x) == MACS
    assert (torch.cuda.get_rng_state().tolist(), model.layer.weight.tolist()) == before


def test_a_move_to_the_gpu_is_a_kernel_that_moves_bytes():
    model, x = Net(lambda m, x: m.layer(x.cuda()), layer=dense(6, 5)).cuda(), torch.ones(4, 6)
    move, product = (kernel for node in trace(Job(model, (x,), {}, detail=True)).nodes for kernel in node.kernels)
    assert [tensor.device for tensor in (*move.inputs, *move.outputs, *product.outputs)] == ["cpu", "cuda:0", "cuda:0"]
    assert analyze(model, x).by_operator("bytes")["to"] == 2 * 4 * 4 * 6
