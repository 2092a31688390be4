import subprocess
import sys

import pytest

from analyzer.analysis.timings import Layer, Roof

ROOF = Roof(peak_flops=100e9, bandwidth=10e9, dtype="float32")


def layer(ms, flops, nbytes):
    return Layer(0, "", "", 1, ms, 0.0, 1.0, flops // 2, flops, flops // 2, nbytes, ROOF)


@pytest.mark.parametrize(
    ("flops", "nbytes", "bound", "share"),
    [
        (300_000_000, 2_000_000, "compute", 300e6 / 0.004 / 100e9),
        (30_000_000, 20_000_000, "memory", 20e6 / 0.004 / 10e9),
        (0, 8_000_000, "memory", 8e6 / 0.004 / 10e9),
        (50_000_000, 0, "compute", 50e6 / 0.004 / 100e9),
        (0, 0, None, None),
    ],
)
def test_the_bound_and_the_share_of_its_roof(flops, nbytes, bound, share):
    assert (layer(4, flops, nbytes).bound, layer(4, flops, nbytes).roof_share) == (bound, pytest.approx(share))


def test_rates():
    one = layer(4, 300_000_000, 2_000_000)
    rates = (one.flops_per_second, one.bytes_per_second, one.tops, one.intensity)
    assert rates == pytest.approx((300e6 / 0.004, 2e6 / 0.004, 150e6 / 0.004 / 1e12, 150))


def test_no_time_gives_no_rate():
    one = layer(0, 300, 20)
    assert (one.flops_per_second, one.bytes_per_second, one.tops, one.roof_share) == (None,) * 4


def test_a_saved_profile_is_read_and_drawn_without_torch():
    modules = "analyzer.files.profile_json, analyzer.render.profile_plot, analyzer.cli.profile"
    code = f"import sys, {modules}; print(sorted({{'torch', 'matplotlib'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
