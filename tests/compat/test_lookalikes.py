"""Calls that were written for thop or ptflops, given to our functions of the same names."""

import functools
import inspect
import pickle

import pytest
from torch import nn

import analyzer
from analyzer import ptflops, thop
from analyzer.errors import AnalysisWarning
from tests.compat.nets import ROWS, with_unknown
from tests.nets import Net

NAMES = {"model": nn.Linear(7, 5), "x": ROWS, "nn": nn, "analyzer": analyzer}


@pytest.mark.parametrize(
    ("line", "library"),
    [
        ("macs, params = analyzer.profile(model, inputs=(x,))", "thop"),
        ("macs, params = analyzer.profile(*(model, (x,)))", "thop"),
        ("macs, params = analyzer.profile(model.eval(), inputs=(x.new_ones(1, *x.shape[1:]),))", "thop"),
        ("analyzer.profile(model, (x,), {nn.Linear: None})", "thop"),
        ("analyzer.profile(model, (x,), None, False)", "thop"),
        ("macs, params = analyzer.get_model_complexity_info(model, (7,))", "ptflops"),
        ("analyzer.get_model_complexity_info(model, (7,), False)", "ptflops"),
    ],
)
def test_the_error_has_the_import_that_makes_the_line_run(line, library, capsys):
    with pytest.raises(TypeError, match=rf"from analyzer\.{library} import \w+$"):
        exec(line, dict(NAMES))
    exec(line.replace("analyzer.", f"analyzer.{library}."), dict(NAMES))


@pytest.mark.parametrize("theirs", [thop.profile, ptflops.get_model_complexity_info])
def test_each_keyword_that_only_they_have(theirs):
    ours = getattr(analyzer, theirs.__name__)
    keywords = inspect.signature(theirs).parameters.keys() - inspect.signature(ours).parameters.keys()
    assert "verbose" in keywords
    for keyword in keywords:
        with pytest.raises(TypeError, match=rf"does not take {keyword}\. .* from {theirs.__module__} import"):
            ours(nn.Linear(7, 5), **{keyword: None})


def test_unpacking_is_seen_in_code_that_has_run_often():
    def unpack():
        macs, params = analyzer.profile(nn.Linear(7, 5), (ROWS,))
        return macs, params

    for _ in range(100):  # Python rewrites the instructions of such code
        with pytest.raises(TypeError, match="does not unpack into 2 values"):
            unpack()


def test_our_own_calls_still_work():
    flops, *_ = analyzer.get_model_complexity_info(nn.Linear(7, 5), (7,)).values()
    first, second = analyzer.get_model_complexity_info(nn.Linear(7, 5), (7,)), 2
    assert (flops, first["flops"], second) == (7 * 5, 7 * 5, 2)
    flagged = Net(lambda m, flag: m.fc(ROWS), fc=nn.Linear(7, 5))
    assert analyzer.get_model_complexity_info(flagged, None, True)["flops"] == 3 * 7 * 5
    assert pickle.loads(pickle.dumps(analyzer.profile)) is analyzer.profile


def test_unpacking_what_a_built_in_made_of_our_results_still_works():
    count = functools.partial(analyzer.get_model_complexity_info, input_shape=(7,))
    models = [nn.Linear(7, 5), nn.Linear(7, 2)]
    first, second = list(map(analyzer.get_model_complexity_info, models, [(7,), (7,)]))
    assert (first["flops"], second["flops"]) == (7 * 5, 7 * 2)
    first, second = tuple(map(count, models if first else []))
    assert (first["flops"], second["flops"]) == (7 * 5, 7 * 2)
    for width, info in zip((5, 2), map(count, models)):
        assert info["flops"] == 7 * width


def test_a_warning_still_points_at_the_callers_line():
    with pytest.warns(AnalysisWarning) as caught:
        analyzer.get_model_complexity_info(with_unknown(), (7,))
    assert {warning.filename for warning in caught if warning.category is AnalysisWarning} == {__file__}
