"""Bytes, dtypes and memory follow what really runs, and the graph can say what that was."""

import pytest
import torch
from torch import nn, rand
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer import analyze
from analyzer.trace import Job, trace
from tests.nets import TRACERS, Net, dense

pytestmark = pytest.mark.filterwarnings("ignore")
N = 4 * 3 * 5 * 7  # bytes of the input
COPIES = {
    "contiguous": (lambda x: x.mT.contiguous(), 2 * N),
    "contiguous already": (lambda x: x.contiguous(), 0),
    "reshape": (lambda x: x.mT.reshape(-1), 2 * N),
    "reshape as a view": (lambda x: x.reshape(15, 7), 0),
    "a view, and then a copy": (lambda x: x.reshape(3, 35).T.reshape(105), 2 * N),
    "flatten": (lambda x: x.permute(2, 0, 1).flatten(), 2 * N),
    "memory format": (lambda x: x[None].to(memory_format=torch.channels_last), 2 * N),
    "to with copy": (lambda x: x.to(torch.float32, copy=True), 2 * N),
    "cast": (lambda x: x.mT.half(), N + N // 2),
    "inside a product": (lambda x: (y := x.view(3, 5, 7, 1).transpose(0, 1)) @ y.mT, 2 * 2 * N + 2 * N + 7 * N),
}


def for_real(body):
    def ask(m, *inputs):
        m.weight.tolist()
        return body(*inputs)

    return Net(ask, weight=nn.Parameter(rand(())))


@pytest.mark.parametrize("how", [*TRACERS, "real"])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_moves_bytes(name, how):
    body, moved = COPIES[name]
    model = for_real(body) if how == "real" else Net(lambda m, x: body(x))
    assert analyze(model, rand(3, 5, 7), tracer=how.replace("real", "dispatch")).total("bytes") == moved


def test_a_copy_in_the_backward_pass_moves_bytes():
    report = analyze(Net(lambda m, x: x.view(-1).view(7, 15).T * 2), rand(3, 5, 7, requires_grad=True), backward=True)
    assert report.by_operator("bytes", phase="backward")["mul"] == 2 * N


@pytest.mark.parametrize("how", [*TRACERS, "real"])
def test_a_returned_slice_holds_its_storage(how):
    def outputs(body):
        model = for_real(body) if how == "real" else Net(lambda m, x: body(x))
        return analyze(model, rand(3, 5, 7), tracer=how.replace("real", "dispatch")).memory.outputs

    assert outputs(lambda x: (x + 1)[-1:]) == outputs(lambda x: (x + 1).unbind()[:2]) == N
    assert outputs(lambda x: x[-1:]) == N // 3  # the rest is the caller's


COMPOSITES = {
    "einsum": lambda half, full: torch.einsum("bi,ki->bk", half, full),
    "einsum in full precision": lambda half, full: torch.einsum("bi,ki->bk", full, full),
    "einsum without a sum": lambda half, full: torch.einsum("bi,bi->bi", full, full),
    "tensordot": lambda half, full: torch.tensordot(full, full, ([1], [1])),
    "inner": lambda half, full: torch.inner(full, full),
    "multi_dot": lambda half, full: torch.linalg.multi_dot([full, full.T, full]),
    "cell": lambda half, full: torch.rnn_tanh_cell(half, full[:, :3], full, full[:, :3]),
    "loss in full precision": lambda half, full: F.triplet_margin_loss(half, half, half),
    "switched off": lambda half, full: torch.autocast("cpu", enabled=False)(torch.einsum)("bi,ki->bk", full, full),
}


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("name", COMPOSITES)
def test_autocast_reaches_inside_a_composite_operator(name, real):
    body, seen = COMPOSITES[name], []
    inputs = rand(3, 5).bfloat16(), rand(3, 5)
    model = for_real(lambda *x: seen.append(body(*x).dtype)) if real else Net(lambda m, *x: seen.append(body(*x).dtype))
    with torch.autocast("cpu", torch.bfloat16):
        analyze(model, inputs)
        assert seen == [body(*inputs).dtype]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_obey_autocast(layer, packed):
    def body(m, x):
        x = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([4, 2])) if packed else x
        seen.append((m.rnn(x)[0].data).dtype)

    seen, model = [], Net(body, rnn=layer(3, 5))
    plain = analyze(model, rand(4, 2, 3)).macs
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
        model(rand(4, 2, 3))
        assert analyze(model.to("meta"), rand(4, 2, 3)).macs == plain
    assert seen[2:] == [seen[1]]


def test_einsum_attention_under_autocast_takes_what_matmul_does():
    def peak(scores):
        with torch.autocast("cpu", torch.bfloat16):
            return analyze(Net(lambda m, x: scores(x)), rand(2, 256, 8)).memory

    einsum, matmul = peak(lambda x: torch.einsum("bqd,bkd->bqk", x, x)), peak(lambda x: x @ x.mT)
    assert einsum.outputs == 2 * 2 * 256 * 256
    assert einsum.peak == matmul.peak


def test_a_value_that_was_made_under_autocast_can_be_read():
    def body(m, x):
        ones = torch.ones(2, 3)
        return m.layer(x[: int(torch.einsum("ij,kj->ik", ones.bfloat16(), ones)[0, 0])])

    with torch.autocast("cpu", torch.bfloat16):
        assert analyze(Net(body, layer=dense(6, 5, device="meta")), rand(4, 6)).total(module="layer") == 3 * 6 * 5


def test_a_custom_operators_body_runs_under_autocast():
    @torch.library.custom_op("kernel_tests::gram", mutates_args=())
    def gram(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    with torch.autocast("cpu", torch.bfloat16):
        assert analyze(Net(lambda m, x: gram(x)), rand(3, 5)).memory.outputs == gram(rand(3, 5)).nbytes == 2 * 3 * 3


def detailed(model, *inputs, tracer="dispatch", **options):
    return trace(Job(model, inputs, {}, detail=True, **options), tracer)


@pytest.mark.parametrize("real", [False, True])
def test_kernels_have_strides_devices_and_dataflow(real):
    def body(half, full):
        return torch.einsum("bi,ki->bk", half, full).relu_().T.contiguous()

    with torch.autocast("cpu", torch.bfloat16):
        graph = detailed(for_real(body) if real else Net(lambda m, *x: body(*x)), rand(3, 5).bfloat16(), rand(7, 5))
    by_node = [(node.op.name, [kernel.op.name for kernel in node.kernels]) for node in graph.nodes if node.kernels]
    assert by_node == [
        ("aten::einsum", ["aten::_to_copy", "aten::bmm"]),
        ("aten::relu_", ["aten::relu_"]),
        ("aten::contiguous", ["aten::clone"]),
    ]
    cast, product, relu, copy = (kernel for node in graph.nodes for kernel in node.kernels)
    assert product.inputs[1].storage == cast.outputs[0].storage != cast.inputs[0].storage
    assert product.outputs[0].storage == relu.outputs[0].storage == copy.inputs[0].storage != copy.outputs[0].storage
    assert (copy.inputs[0].strides, copy.outputs[0].strides, copy.outputs[0].device) == ((1, 7), (3, 1), "cpu")
    begins = {event.storage: event for event in graph.lifetimes.events if event.nbytes > 0}
    made = begins[copy.outputs[0].storage]
    assert (made.nbytes, graph.lifetimes.nodes[made.node].op.name) == (2 * 3 * 7, "aten::contiguous")


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_kernels_of_common_layers(tracer):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(36, 2)).eval()
    kernels = [k.op.name for node in detailed(model, rand(2, 3, 5, 5), tracer=tracer).nodes for k in node.kernels]
    assert [name for name in kernels if "empty" not in name] == [
        "aten::convolution",
        "aten::native_batch_norm",
        "aten::addmm",
    ]


@pytest.mark.parametrize("backward", [False, True])
def test_detail_changes_no_figure(backward):
    model = Net(lambda m, x: m.gru(m.layer(x))[0], layer=nn.TransformerEncoderLayer(8, 2, 12), gru=nn.GRU(8, 5))
    plain, full = (trace(Job(model, (rand(4, 2, 8),), {}, backward=backward, detail=flag)) for flag in (False, True))
    assert [(node.op.name, *node[1:5]) for node in plain.nodes] == [(node.op.name, *node[1:5]) for node in full.nodes]
    assert plain.lifetimes.events == full.lifetimes.events


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_work_belongs_to_its_own_call(reentrant):
    """One layer is called six times, on ever fewer rows, two calls to a checkpoint."""

    def body(m, x):
        def pair(x):
            return m.layer(m.layer(x)[1:]).tanh()[1:]

        for _ in range(3):
            x = pair(x) if reentrant is None else checkpoint(pair, x, use_reentrant=reentrant)
        return x

    graph = detailed(Net(body, layer=dense(20, 20)), rand(9, 20, requires_grad=True), backward=True)
    calls = [call for call, (module, _) in enumerate(graph.calls) if module == 1]
    rows = {phase: {} for phase in ("forward", "backward", "recompute")}
    for node in graph.nodes:
        if node.op.name in ("aten::linear", "aten::mm"):
            rows[node.phase].setdefault(node.call, set()).add(min(size for s in node.op.inputs for size in s.shape))
    expected = {call: {count} for call, count in zip(calls, (9, 8, 7, 6, 5, 4), strict=True)}
    assert rows == {"forward": expected, "backward": expected, "recompute": {} if reentrant is None else expected}
    phases = [node.phase for node in graph.lifetimes.nodes]
    assert phases[0] == "forward" and "forward" not in phases[phases.index("backward") :]
