import inspect
import logging
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import analyzer
from analyzer import ActivationAnalyzer, AnalysisError, FlopAnalyzer, JitModelAnalysis
from analyzer.errors import AnalysisWarning
from handles import get_shape
from tests.compat.nets import CONV, IMAGE, LINEAR, NORM, ROWS, Project, small_cnn, with_unknown
from tests.nets import Net, torchscript

both_tracers = pytest.mark.parametrize("tracer", ["jit", "dispatch"])


@both_tracers
def test_four_views(tracer):
    flops = FlopAnalyzer(small_cnn(), IMAGE, tracer=tracer)
    stem = {"conv": CONV, "batch_norm": NORM}
    expected = {
        "": stem | {"linear": LINEAR},
        "stem": stem,
        "stem.0": {"conv": CONV},
        "stem.1": {"batch_norm": NORM},
        "stem.2": {},
        "head": {"linear": LINEAR},
    }
    assert {name: dict(counts) for name, counts in flops.by_module_and_operator().items()} == expected
    assert list(flops.by_module().items()) == [(name, sum(counts.values())) for name, counts in expected.items()]
    assert flops.by_operator("stem") == stem
    assert flops.total("stem") == CONV + NORM
    assert type(flops.total()) is int
    assert type(flops.by_module()) is type(flops.by_operator()) is Counter
    assert flops.tracer_used == tracer


def test_activations_and_conventions():
    assert ActivationAnalyzer(small_cnn(), IMAGE).by_operator() == {"conv": 2 * 4 * 5 * 7, "linear": 2 * 6}
    assert FlopAnalyzer(small_cnn(), IMAGE, convention="macs").total() == CONV + LINEAR
    assert FlopAnalyzer(nn.Linear(7, 5), ROWS, convention="flops").total() == 2 * 3 * 7 * 5 + 3 * 5


def test_keyword_arguments():
    model = Net(lambda m, x, *, times: [m.fc(x) for _ in range(times)], fc=nn.Linear(7, 5))
    assert FlopAnalyzer(model, ROWS, kwargs={"times": 4}).total() == 4 * 3 * 7 * 5


@both_tracers
def test_unsupported_ops_may_come_first_and_raise_no_warning(tracer):
    with warnings.catch_warnings():
        warnings.simplefilter("error", AnalysisWarning)
        flops = FlopAnalyzer(small_cnn(), IMAGE, tracer=tracer)
        assert flops.unsupported_ops() == {"aten::mul": 1, "aten::add": 1}
    assert flops.unsupported_ops("stem") == flops.unknown_ops() == {}
    assert ActivationAnalyzer(small_cnn(), IMAGE, tracer=tracer).unsupported_ops("stem") == {"aten::batch_norm": 1}
    assert FlopAnalyzer(small_cnn(), IMAGE, tracer=tracer, convention="flops").unsupported_ops() == {}


def test_unknown_operators_warn_once_at_the_callers_line():
    flops = FlopAnalyzer(with_unknown(), ROWS)
    with pytest.warns(AnalysisWarning, match="compat_tests::opaque x2 in 'odd'") as caught:
        assert flops.total() == 3 * 7 * 5
        assert flops.unknown_ops() == flops.unsupported_ops("odd") == {"compat_tests::opaque": 2}
    assert [warning.filename for warning in caught if warning.category is AnalysisWarning] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error", AnalysisWarning)
        assert flops.copy().unsupported_ops_warnings(False).unknown_ops() == {"compat_tests::opaque": 2}


def test_results_are_cached_and_cannot_be_spoilt():
    runs = []
    flops = FlopAnalyzer(nn.Linear(7, 5), ROWS).set_op_handle("aten::linear", lambda *_: runs.append(1) or 9)
    assert not runs
    flops.by_operator().clear()
    flops.by_module().clear()
    flops.by_module_and_operator()[""].clear()
    assert (flops.total(), flops.by_operator(), len(runs)) == (9, {"linear": 9}, 1)
    assert flops.set_op_handle("aten::linear", lambda *_: 4).total() == 4


class TestHierarchy:
    @both_tracers
    def test_shared_module(self, tracer):
        fc = nn.Linear(7, 5)
        model = Net(lambda m, x: m.a(x) + m.b(x), a=nn.Sequential(fc), b=nn.Sequential(fc))
        flops = FlopAnalyzer(model, ROWS, tracer=tracer)
        assert flops.canonical_module_name("b.0") == "a.0"
        assert dict(flops.by_module()) == {"": 210, "a": 210, "a.0": 210, "b": 0}
        assert flops.total("b.0") == 2 * 3 * 7 * 5
        assert dict(flops.ancestor_mode("caller").by_module()) == {"": 210, "a": 105, "a.0": 210, "b": 105}

    @both_tracers
    def test_module_used_without_being_called(self, tracer):
        inner = Net(lambda m, x: m.fc(x), fc=nn.Linear(7, 5))
        flops = FlopAnalyzer(Net(lambda m, x: m.inner.body(m.inner, x), inner=inner), ROWS, tracer=tracer)
        assert (flops.total("inner"), flops.uncalled_modules()) == (3 * 7 * 5, set())
        flops.ancestor_mode("caller")
        assert (flops.total("inner"), flops.total(), flops.uncalled_modules()) == (0, 3 * 7 * 5, {"inner"})

    def test_direct_forward_is_a_call(self):
        flops = FlopAnalyzer(Net(lambda m, x: m.fc.forward(x), fc=nn.Linear(7, 5)), ROWS)
        assert (flops.total("fc"), flops.uncalled_modules()) == (3 * 7 * 5, set())

    @pytest.mark.parametrize("mode", ["owner", "caller"])
    def test_recursion_counts_once(self, mode):
        inner = Net(lambda m, x, n: m(m.fc(x), n - 1) if n else x, fc=nn.Linear(7, 7))
        flops = FlopAnalyzer(Net(lambda m, x: m.inner(x, 4), inner=inner), ROWS).ancestor_mode(mode)
        assert flops.by_module() == dict.fromkeys(["", "inner", "inner.fc"], 4 * 3 * 7 * 7)

    def test_data_parallel(self):
        flops = FlopAnalyzer(nn.DataParallel(nn.Sequential(nn.Linear(7, 5))), ROWS)
        assert flops.by_module() == dict.fromkeys(["", "module", "module.0"], 3 * 7 * 5)
        assert flops.uncalled_modules() == set()

    def test_odd_names_and_empty_slots(self):
        model = Net(lambda m, x: m.get_submodule("a/b c")(x), **{"a/b c": nn.Linear(7, 5)})
        model.register_module("gone", None)
        assert dict(FlopAnalyzer(model, ROWS).by_module()) == {"": 105, "a/b c": 105}

    def test_uncalled_modules_are_logged(self, caplog):
        model = Net(lambda m, x: m.same(x), same=nn.Identity(), spare=nn.ModuleList([nn.Linear(7, 5)]))
        with caplog.at_level(logging.WARNING):
            assert FlopAnalyzer(model, ROWS).uncalled_modules_warnings(False).uncalled_modules() == {"spare", "spare.0"}
            assert not caplog.records
            FlopAnalyzer(model, ROWS).total()
        assert "never called, so they count 0: 'spare.0'." in caplog.text

    def test_wrong_name_gets_the_nearest(self):
        flops = FlopAnalyzer(Net(lambda m, x: x, layers=nn.Sequential(*[nn.ReLU() for _ in range(12)])), ROWS)
        with pytest.raises(KeyError, match="did you mean 'layers'"):
            flops.total("layer")
        with pytest.raises(TypeError, match="by its name"):
            flops.canonical_module_name(nn.ReLU())


class TestHandles:
    @both_tracers
    def test_bare_analysis_has_none(self, tracer):
        bare = JitModelAnalysis(small_cnn(), IMAGE, tracer=tracer)
        cleared = FlopAnalyzer(small_cnn(), IMAGE, tracer=tracer).set_op_handle("aten::batch_norm", None)
        assert cleared.total() == CONV + LINEAR
        for analysis in (bare, cleared.clear_op_handles()):
            assert analysis.total() == 0
            assert analysis.unsupported_ops("stem") == {"aten::_convolution": 1, "aten::batch_norm": 1}

    @pytest.mark.parametrize(
        ("result", "counts"),
        [
            (2**70, {"linear": 2**71}),
            (1.25, {"linear": 2.5}),
            (np.int64(2**62), {"linear": 2**63}),
            (np.float32(0.5), {"linear": 1.0}),
            (Counter(mine=3, yours=np.int32(4), none=0), {"mine": 6, "yours": 8}),
            (0, {}),
        ],
    )
    def test_results(self, result, counts):
        model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 2))
        assert dict(FlopAnalyzer(model, ROWS).set_op_handle("aten::linear", lambda *_: result).by_operator()) == counts

    def test_functions_get_real_jit_values(self):
        def handle(inputs, outputs):
            assert all(isinstance(value, torch.Value) for value in inputs + outputs)
            return np.prod(get_shape(outputs[0]))

        flops = FlopAnalyzer(small_cnn(), IMAGE).set_op_handle("aten::add", handle, **{"aten::relu": handle})
        assert flops.total() == CONV + NORM + LINEAR + 2 * 6 + 2 * 4 * 5 * 7
        assert flops.unsupported_ops() == {"aten::mul": 1}

    @both_tracers
    def test_none_drops_the_operator(self, tracer):
        flops = FlopAnalyzer(small_cnn(), IMAGE, tracer=tracer).set_op_handle("aten::linear", lambda *_: 1)
        flops.set_op_handle("aten::_convolution", None, "aten::linear", None, "aten::add", None)
        assert flops.by_operator() == {"batch_norm": NORM}
        assert flops.unsupported_ops() == {"aten::mul": 1}

    def test_python_op_handle_replaces_its_body(self):
        model = Net(lambda m, x: Project.apply(x, m.weight) @ m.weight.T, weight=nn.Parameter(torch.ones(7, 5)))
        flops = FlopAnalyzer(model, ROWS)
        assert flops.by_operator() == {"matmul": 2 * 3 * 7 * 5}
        flops.set_op_handle("prim::PythonOp.Project", lambda inputs, _: sum(get_shape(inputs[1])))
        assert flops.by_operator() == {"PythonOp.Project": 7 + 5, "matmul": 3 * 5 * 7}
        assert flops.set_op_handle("aten::matmul", lambda *_: 1).by_operator() == {"PythonOp.Project": 12, "matmul": 1}
        assert flops.set_op_handle("prim::PythonOp.Project", None).by_operator() == {"matmul": 1}

    @pytest.mark.parametrize(("handle", "cause"), [(lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: "9", TypeError)])
    def test_failure_names_operator_module_and_shapes(self, handle, cause):
        with pytest.raises(AnalysisError, match=r"aten::linear failed in module 'head' on shapes \[2, 140\]") as caught:
            FlopAnalyzer(small_cnn(), IMAGE).set_op_handle("aten::linear", handle).total()
        assert isinstance(caught.value.__cause__, cause)

    def test_name_that_no_operator_has_is_logged(self, caplog):
        assert FlopAnalyzer(nn.Linear(7, 5), ROWS).set_op_handle("my layer", None).total() == 3 * 7 * 5
        assert "'my layer' will never be used" in caplog.text

    @pytest.mark.parametrize("args", [("aten::add",), ("aten::linear", None, "aten::add", 3), (None, None)])
    def test_bad_arguments_change_nothing(self, args):
        flops = FlopAnalyzer(nn.Linear(7, 5), ROWS)
        with pytest.raises(TypeError):
            flops.set_op_handle(*args)
        assert flops.total() == 3 * 7 * 5


def test_copy_keeps_every_setting(caplog):
    class Mine(FlopAnalyzer):
        pass

    def build(width):
        layers = nn.ModuleList([nn.Linear(7, width), nn.ReLU()])
        return Net(lambda m, x, *, gain: m.layers[0](x) * gain, layers=layers)

    flops = Mine(build(5), ROWS, kwargs={"gain": 2}, tracer="dispatch", convention="flops")
    flops.set_op_handle("aten::mul", None).ancestor_mode("caller").uncalled_modules_warnings(False)
    assert flops.total() == 3 * 5 * (2 * 7 + 1)
    twin = flops.copy(build(4), torch.ones(2, 7))
    assert (type(twin), twin.tracer_used, twin.total("layers")) == (Mine, "dispatch", 0)
    assert twin.total() == 2 * 4 * (2 * 7 + 1)
    assert not caplog.records
    assert twin.set_op_handle("aten::linear", None).total() == 0
    assert flops.copy(new_inputs=torch.ones(1, 7)).total() == 5 * (2 * 7 + 1)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("all", ["RuntimeWarning", "TracerWarning"]), ("no_tracer_warning", ["RuntimeWarning"]), ("none", [])],
)
def test_tracer_warnings(mode, expected):
    def body(m, x):
        warnings.warn("from the model", RuntimeWarning, stacklevel=1)
        return x + 1 if x.sum() > 0 else x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FlopAnalyzer(Net(body), ROWS).tracer_warnings(mode).total()
    assert sorted(warning.category.__name__ for warning in caught) == expected


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: FlopAnalyzer(model, ROWS, tracer="wrong"),
        lambda model: FlopAnalyzer(model, ROWS, convention="wrong"),
        lambda model: FlopAnalyzer(model, ROWS).ancestor_mode("wrong"),
        lambda model: FlopAnalyzer(model, ROWS).tracer_warnings("wrong"),
    ],
)
def test_wrong_option_is_refused_at_once(misuse):
    with pytest.raises(ValueError, match="'wrong'; choose from"):
        misuse(nn.Linear(7, 5))


def test_failing_forward():
    with pytest.raises(AnalysisError, match=r"module '0'.*\[3, 7\]") as caught:
        FlopAnalyzer(nn.Sequential(nn.Linear(8, 5)), ROWS).total()
    assert isinstance(caught.value.__cause__, RuntimeError)


@pytest.mark.parametrize(
    "home",
    ["fvcore.nn", "mmengine.analysis", "mmengine.analysis.jit_analysis", "mmengine.analysis.print_helper"],
)
def test_signatures_are_those_of_the_reference(home):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    if home == "fvcore.nn":
        torchscript("script")  # which fvcore needs to be imported
    reference = pytest.importorskip(home)
    pairs = [(getattr(analyzer, n), getattr(reference, n)) for n in analyzer.compat.__all__ if hasattr(reference, n)]
    assert pairs
    for ours, theirs in pairs:
        assert positional(ours) == positional(theirs)
        for method in dir(theirs) if inspect.isclass(theirs) else ():
            if not method.startswith("_"):
                assert positional(getattr(ours, method)) == positional(getattr(theirs, method))
