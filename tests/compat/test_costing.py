"""Which tracer ``auto`` takes, and what becomes of ``set_op_handle`` functions when it is not jit."""

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, FlopAnalyzer
from handles import get_shape
from tests.compat.nets import CONV, IMAGE, LINEAR, NORM, ROWS, Project, gram, small_cnn, with_unknown
from tests.nets import Net, torchscript

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def scripted_child():
    return nn.Sequential(torchscript("script")(nn.Linear(7, 5)))


def test_jit_comes_first():
    assert FlopAnalyzer(small_cnn(), IMAGE).tracer_used == "jit"


@pytest.mark.parametrize(
    ("build", "inputs", "total"),
    [
        (lambda: small_cnn().to("meta"), IMAGE, CONV + NORM + LINEAR),
        (lambda: Net(lambda m, x: torch.sparse.mm(torch.eye(3).to_sparse(), x)), ROWS, 3 * 7),
        (scripted_child, ROWS, 3 * 7 * 5),
    ],
    ids=["meta weights", "sparse", "scripted child"],
)
def test_fallback(build, inputs, total):
    flops = FlopAnalyzer(build(), inputs)
    assert (flops.total(), flops.tracer_used) == (total, "dispatch")
    with pytest.raises(AnalysisError):
        FlopAnalyzer(build(), inputs, tracer="jit").total()


def test_torch_without_jit(monkeypatch):
    monkeypatch.delattr(torch._C, "_create_graph_by_tracing")
    flops = FlopAnalyzer(small_cnn(), IMAGE).set_op_handle("aten::linear", lambda _, outputs: get_shape(outputs[0])[1])
    assert (flops.total(), flops.tracer_used) == (CONV + NORM + 6, "dispatch")


def test_dispatch_is_taken_where_only_its_graph_is_whole():
    flops = FlopAnalyzer(Net(lambda m, x: gram(x)), ROWS)
    assert (flops.total(), flops.tracer_used, flops.unknown_ops()) == (3 * 7 * 3, "dispatch", {})
    assert FlopAnalyzer(with_unknown(), ROWS).unsupported_ops_warnings(False).tracer_used == "jit"


def test_whole_graph_is_not_worth_a_dropped_handle():
    flops = FlopAnalyzer(Net(lambda m, x: gram(Project.apply(x, x.T))), ROWS).unsupported_ops_warnings(False)
    flops.set_op_handle("prim::PythonOp.Project", lambda *_: 11)
    assert (flops.total(), flops.tracer_used, flops.unknown_ops()) == (11, "jit", {"compat_tests::gram": 1})


@pytest.mark.parametrize("tracer", ["auto", "jit", "dispatch"])
def test_handle_for_a_custom_operator_replaces_its_body(tracer):
    flops = FlopAnalyzer(Net(lambda m, x: gram(x)), ROWS, tracer=tracer)
    assert flops.set_op_handle("compat_tests::gram", lambda i, _: get_shape(i[0])[1]).by_operator() == {"gram": 7}


@pytest.mark.parametrize(
    ("kind", "handle", "message"),
    [
        ("prim::PythonOp.Project", lambda *_: 1, "needs a jit trace"),
        ("prim::PythonOp.Project", None, "needs a jit trace"),
        ("aten::size", lambda *_: 1, "needs a jit trace"),
        ("aten::linear", lambda inputs, _: len(inputs[0].node().kind()), "look-alikes"),
    ],
)
def test_handle_that_a_fallback_cannot_honour(kind, handle, message):
    with pytest.raises(AnalysisError, match=f"{kind}.*{message}"):
        FlopAnalyzer(nn.Linear(7, 5, device="meta"), ROWS).set_op_handle(kind, handle).total()


def test_graphs_go_to_fx_unless_a_function_wants_jit():
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 2))
    expected = {"": 3 * 7 * 5 + 3 * 5 * 2, "0": 3 * 7 * 5, "1": 3 * 5 * 2}
    for graph, with_function in [(torch.export.export(model, (ROWS,)), "fx"), (torch.fx.symbolic_trace(model), "jit")]:
        flops = FlopAnalyzer(graph, ROWS)
        assert (flops.by_module(), flops.total("1"), flops.tracer_used) == (expected, 3 * 5 * 2, "fx")
        flops.set_op_handle("aten::linear", lambda *_: 1)
        assert (flops.total(), flops.tracer_used) == (2, with_function)


def test_notes_are_logged(caplog):
    model = Net(lambda m, x: m.fc(x) if m.fc(x).abs().sum() >= 0 else x, fc=nn.Linear(7, 5))
    assert FlopAnalyzer(model, ROWS, tracer="dispatch").total() == 2 * 3 * 7 * 5
    assert "depends on the data" in caplog.text
