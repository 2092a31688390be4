import math

import pytest
import sympy
import torch
from torch import nn

from analyzer import AnalysisError, analyze, scale
from analyzer.errors import AnalysisWarning

n, m = sympy.symbols("n m")
UNIT = nn.Sequential(nn.Linear(1, 1, bias=False))


def costing(macs, calls=None):
    """A run whose MACs are the given function of the sizes."""

    def run(**point):
        if calls is not None:
            calls.append(point)
        return analyze(UNIT, torch.empty(macs(**point), 1, device="meta"))

    return run


def test_llama_3_8b():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    with torch.device("meta"):
        llm = transformers.LlamaForCausalLM(config).eval()
    result = scale(lambda seq: analyze(llm, torch.ones(1, seq, dtype=torch.long)), {"seq": [128, 256, 512, 1024, 2048]})
    rotary = result.formula(module="model.rotary_emb")  # a product in some releases of transformers
    assert result.formula() - rotary == sympy.sympify("262144*seq**2 + 7504658432*seq")
    assert result.formula(module="lm_head") == 4096 * 128256 * sympy.Symbol("seq")
    assert result.formula("params") == 8_030_261_248


@pytest.mark.parametrize(
    ("expected", "sizes"),
    [
        (n * (n + 1) / 2, {"n": [9, 1, 4, 2, 4]}),
        (n**3 + 7, {"n": [2, 3]}),
        (10**6 * n**2 + 1, {"n": [1000, 2000, 4000, 8000]}),
        (n**4 * m + 3 * m**2 + n, {"n": [2, 4, 8], "m": [1, 2]}),
        (n**6, {"n": range(1, 4)}),
    ],
)
def test_a_polynomial_is_found_exactly_and_confirmed_off_the_grid(expected, sizes):
    calls = []
    result = scale(costing(lambda **point: int(expected.subs(point)), calls), sizes)
    assert str(result) and calls == list(result.points)
    assert result.formula() == sympy.expand(expected)
    assert any(point not in result.points for point in calls)
    assert len({tuple(point.values()) for point in calls}) == len(calls)


@pytest.mark.parametrize(
    ("macs", "sizes"),
    [
        (lambda n: math.ceil(n / 64) * 64, [100, 200, 300, 400, 500]),
        (lambda n: math.ceil(n / 8), [10, 20, 30, 40]),  # a line through these four, by chance
        (lambda n: n * min(n, 512), [128, 256, 512, 1024, 2048]),
        (lambda n: n * min(n, 1500), [128, 256, 512, 1024, 2048]),
        (lambda n: n * min(n, 200), [128, 256]),
        (lambda n: n * int(math.log2(n)), [2, 4, 8, 16]),
        (lambda n: 2**n, [1, 2, 3]),
        (lambda n: n, [5]),
    ],
)
def test_no_formula_where_there_is_none(macs, sizes):
    assert scale(costing(macs), {"n": sizes}).formula() is None


def test_a_kink_in_one_corner_of_a_grid():
    run = costing(lambda n, m: n * m + (n == 4 and m == 3))
    assert scale(run, {"n": [1, 2, 3, 4], "m": [1, 2, 3]}).formula() is None


def test_where_no_other_size_runs_the_grid_must_have_a_point_to_spare():
    squares = {1: 1, 2: 4, 3: 9, 4: 16}
    assert scale(costing(lambda n: squares[n]), {"n": [1, 2, 3, 4]}).formula() == n**2
    del squares[4]
    assert scale(costing(lambda n: squares[n]), {"n": [1, 2, 3]}).formula() is None


def test_a_stride_gives_a_formula_for_its_multiples_and_a_warning():
    conv = nn.Conv2d(1, 3, 3, stride=2, padding=1)
    result = scale(lambda n: analyze(conv, torch.ones(1, 1, n, n)), {"n": [4, 8, 16, 32]})
    with pytest.warns(AnalysisWarning, match="where n is a multiple of 4"):
        assert result.formula() == 3 * 9 * n**2 / 4


def test_fractional_fixed_and_named_sizes():
    result = scale(costing(lambda n, m, mode: round(100 * n * n) * m), {"n": [0.1, 0.2, 0.5], "m": [3], "mode": ["a"]})
    assert result.formula() == 300 * n**2
    named = scale(costing(lambda mode: len(mode)), {"mode": ["a", "bb"]})
    assert named.values() == [1, 2]
    with pytest.raises(AnalysisError, match="mode is 'a'"):
        named.formula()


def test_table_files_and_plot(tmp_path):
    result = scale(costing(lambda n, m: n * m), {"m": [1, 10], "n": [4, 1, 2]})
    assert [line.split()[:3] for line in result.table().splitlines()[::5]] == [["m", "n", "MACs"], ["10", "4", "40"]]
    result.save(tmp_path / "points.md")
    assert "| 10 | 4 |   40 |" in (tmp_path / "points.md").read_text()
    pytest.importorskip("matplotlib")
    [axes] = result.plot(tmp_path / "plot.svg").axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[x, k * x] for x in (1, 2, 4)] for k in (1, 10)]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["m=1", "m=10"]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("run", "sizes", "cause"),
    [
        (costing(lambda n: n), {}, "sizes must map"),
        (costing(lambda n: n), {"n": 4}, "must be a list"),
        (costing(lambda n: n), {"n": []}, "must be a list"),
        (costing(lambda n: n), {"n": range(101), "m": range(100)}, "more than 10,000 points"),
        (lambda n: 5, {"n": [1]}, "must return a Report"),
        (lambda n: analyze(UNIT, torch.ones(n)), {"n": [1, 2]}, "at n=2: forward failed"),
    ],
)
def test_bad_arguments(run, sizes, cause):
    with pytest.raises(AnalysisError, match=cause):
        scale(run, sizes)


def test_a_wrong_name_is_an_error_and_not_none():
    result = scale(costing(lambda n: n), {"n": [1, 2, 3]})
    with pytest.raises(AnalysisError, match="no module named"):
        result.formula(module="absent")
    with pytest.raises(AnalysisError, match="no metric named"):
        result.formula("mac")


def test_a_frame_has_a_row_for_each_point():
    found = scale(lambda batch: analyze(torch.nn.Linear(7, 5), torch.ones(batch, 7)), {"batch": [2, 3]})
    assert found.to_pandas()[["batch", "macs"]].values.tolist() == [[2, 2 * 7 * 5], [3, 3 * 7 * 5]]
    assert repr(found.table()) == repr(found)
    assert found.table(width=None) in found._repr_html_()
