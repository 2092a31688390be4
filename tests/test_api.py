import pytest
import torch
from torch import nn, rand
from torch.utils.flop_counter import register_flop_formula

from analyzer import AnalysisError, analyze
from analyzer.errors import AnalysisWarning
from handles import Cost
from tests.nets import TRACERS, Net, dense

X = rand(4, 6)


def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() @ x.detach().numpy().T).relu()


hidden = torch.library.custom_op("api_tests::hidden", through_numpy, mutates_args=())
declared = torch.library.custom_op("api_tests::declared", through_numpy, mutates_args=())
shapeless = torch.library.custom_op("api_tests::shapeless", through_numpy, mutates_args=())
for operator in (hidden, declared):
    operator.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[0]))


@register_flop_formula(torch.ops.api_tests.declared)
def _(shape, out_shape):
    return 2 * shape[0] * shape[1] * out_shape[1]


class Outside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return through_numpy(x)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = dense(6, 6)

    def forward(self, x, repeats=3):
        return Outside.apply(self.before(x))


def test_queries():
    model = nn.Sequential(nn.Sequential(nn.Conv1d(4, 3, 2)), nn.Linear(5, 7))
    report = analyze(model, X)
    conv, linear = 3 * 5 * 4 * 2, 3 * 5 * 7
    assert report.by_module() == {"": conv + linear, "0": conv, "0.0": conv, "1": linear}
    assert report.by_operator() == {"conv": conv, "linear": linear}
    assert report.by_category(module="0") == {"conv": conv}
    assert report.by_phase() == {"forward": conv + linear}
    assert report.by_module("params") == {"": 27 + 42, "0": 27, "0.0": 27, "1": 42}
    assert (report.flops, report.activations) == (2 * (conv + linear) + 15 + 21, 15 + 21)
    assert report.total("bytes", module="1") == 4 * (15 + 42 + 21)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda report: report.total(module="layers.O"), "did you mean 'layers"),
        (lambda report: report.total("gflops"), "choose from 'macs'"),
        (lambda report: report.by_module(phase="train"), "choose from 'forward'"),
        (lambda report: report.by_operator("params"), "by_module"),
    ],
)
def test_wrong_names(query, message):
    report = analyze(Net(lambda m, x: m.layers(x), layers=nn.Sequential(*(nn.ReLU() for _ in range(12)))), X)
    with pytest.raises(AnalysisError, match=message):
        query(report)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.Linear, X), {}, "not the class Linear"),
        (({"weight": X}, X), {}, "not a dict"),
        ((nn.ReLU(), X, [1]), {}, "kwargs must map"),
        ((nn.ReLU(), X), {"tracer": "onnx"}, "'dispatch'"),
        ((nn.ReLU(), X), {"method": "forwrd"}, "did you mean 'forward'"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(AnalysisError, match=message):
        analyze(*arguments, **options)


@pytest.mark.parametrize(
    ("tracer", "device"), [("dispatch", "cpu"), ("dispatch", "meta"), ("jit", "cpu"), ("fx", "cpu")]
)
def test_failing_forward_names_the_module_and_shapes(tracer, device):
    model = nn.Sequential(dense(6, 5), nn.Sequential(dense(9, 2))).to(device)
    with pytest.raises(AnalysisError, match=r"module '1\.0' \(Linear\) on inputs float32\[4, 5\]") as caught:
        analyze(model, X, tracer=tracer)
    assert isinstance(caught.value.__cause__, RuntimeError)


@pytest.mark.parametrize("tracer", TRACERS)
def test_unknown_operator_is_named_until_it_has_a_handle(tracer):
    model = nn.Sequential(dense(6, 6), Net(lambda m, x: hidden(x) + hidden(x)))
    with pytest.warns(AnalysisWarning, match="api_tests::hidden x2 in '1'") as caught:
        report = analyze(model, X, tracer=tracer)
    assert [warning.filename for warning in caught if warning.category is AnalysisWarning] == [__file__]
    assert (report.unknown_ops, report.macs) == ({"api_tests::hidden": 2}, 4 * 6 * 6)
    report = analyze(model, X, tracer=tracer, handles={"api_tests::hidden": lambda op: op.args["x"].numel * 4})
    assert (report.unknown_ops, report.total(module="1")) == ({}, 2 * 4 * 6 * 4)


def test_operator_without_a_shape_rule_is_run_for_real():
    with pytest.warns(AnalysisWarning):
        report = analyze(Net(lambda m, x: m.b(shapeless(m.a(x))), a=dense(6, 6), b=dense(4, 3)), X)
    assert (report.unknown_ops, report.macs) == ({"api_tests::shapeless": 1}, 4 * 6 * 6 + 4 * 4 * 3)


@pytest.mark.parametrize("tracer", TRACERS)
def test_formula_registered_with_torch(tracer):
    report = analyze(Net(lambda m, x: declared(x)), X, tracer=tracer)
    assert (report.unknown_ops, report.macs) == ({}, 4 * 6 * 4)


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_handle_by_module_class_replaces_all_inside(tracer):
    model = nn.Sequential(Kernel(), dense(4, 3))
    with pytest.warns(AnalysisWarning):
        assert analyze(model, X, tracer=tracer).unknown_ops == {"prim::PythonOp.Outside": 1}

    def handle(op):
        return Cost(macs=op.args["repeats"] * op.inputs[0].numel * op.outputs[0].numel, category="attention")

    report = analyze(model, X, tracer=tracer, handles={Kernel: handle})
    assert report.by_module() == {"": 3 * 24 * 16 + 48, "0": 3 * 24 * 16, "0.before": 0, "1": 4 * 4 * 3}
    assert (report.unknown_ops, report.by_category(module="0")) == ({}, {"attention": 3 * 24 * 16})


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_work_in_numpy_is_noted(tracer):
    report = analyze(Net(lambda m, x: through_numpy(m.layer(x)), layer=dense(6, 6)), X, tracer=tracer)
    assert any("outside torch" in note for note in report.notes)


def test_failing_handle():
    with pytest.raises(AnalysisError, match=r"handle for aten::linear failed in module '0' on shapes \[4, 6\]"):
        analyze(nn.Sequential(dense(6, 5)), X, handles={"aten::linear": lambda op: op.args["missing"]})


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("key", ["conv", "aten::conv2d"])
def test_handle_for_a_convolution_applies_on_every_tracer(key, tracer):
    report = analyze(
        nn.Conv2d(3, 5, 2), rand(1, 3, 4, 4), tracer=tracer, handles={key: lambda op: op.args["weight"].numel}
    )
    assert report.macs == 5 * 3 * 2 * 2


def test_handle_for_a_misspelt_operator():
    with pytest.raises(AnalysisError, match="did you mean 'aten::linear'"):
        analyze(dense(6, 5), X, handles={"aten::linaer": lambda op: 0})


@pytest.mark.filterwarnings("ignore")
def test_quantized_bias_counts():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 5)))
    assert analyze(model, X).flops == 2 * 4 * 6 * 5 + 4 * 5
