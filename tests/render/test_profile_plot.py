import sys
from dataclasses import replace

import matplotlib
import matplotlib.pyplot as plt
import pytest
from torch import nn

from analyzer import AnalysisError, filter_modules
from analyzer.analysis.counts import Unknown
from analyzer.measure import Profile
from tests.measure.virtual import Timed, virtual_profile


def test_the_points_the_roof_and_the_bars_are_the_numbers():
    roofline, bars = virtual_profile(peak_flops=8e6, bandwidth=2e6).plot().axes
    assert [label.get_text() for label in bars.get_yticklabels()][:4] == ["stem", "block.twice", "block (own)", "head"]
    assert [bar.get_width() for bar in bars.patches] == [10, 6, 3, 1, 0]
    flops, nbytes = 2 * 3 * 7 * 50, 4 * (3 * 7 + 7 * 50 + 3 * 50)
    assert roofline.collections[0].get_offsets()[0].tolist() == pytest.approx([flops / nbytes, flops / 0.010])
    (low, slope), knee, (_, flat) = roofline.lines[0].get_xydata().tolist()
    assert (slope / low, knee, flat) == (pytest.approx(2e6), [8e6 / 2e6, 8e6], 8e6)


def test_names_stay_text_and_matplotlib_is_left_alone(tmp_path):
    model = nn.Sequential()
    model.add_module(r"$\nope{$ <b>", type(r"_$\nope$", (Timed,), {})(7, 5, 1))
    result, before = virtual_profile(model), (plt.get_fignums(), matplotlib.rcParams.copy())
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        result.plot(tmp_path / "p.svg")
    svg = (tmp_path / "p.svg").read_text()
    assert r">$\nope{$ &lt;b&gt;</text>" in svg
    assert r">_$\nope$</text>" in svg
    assert (plt.get_fignums(), matplotlib.rcParams.copy()) == before


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_empty_profile_is_drawn(tmp_path):
    assert not filter_modules(virtual_profile(), "GRU").plot(tmp_path / "p.png").axes[1].patches


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(AnalysisError, match="'plot' extra"):
        virtual_profile().plot()


def test_unknown_operators_are_named():
    result = virtual_profile()
    report = replace(result.report, unknown=(Unknown(1, "mylib::scan", 2),))
    assert "mylib::scan x2" in Profile(report, result.timings).plot().get_suptitle()
