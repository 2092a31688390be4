from dataclasses import replace

import pytest

from analyzer.predict.catalog import GPUS
from analyzer.predict.speed import fitted
from analyzer.predict.speed.evidence import Workload, gpu_spread, why_extrapolated
from analyzer.predict.speed.kernels import UNKNOWN

H100 = GPUS["h100"]
USUAL = Workload(trains=False, compiled=False, dtype="float16", host_share=0.01, family_shares={"measured": 1.0})


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    loops = USUAL, USUAL._replace(trains=True), USUAL._replace(compiled=True)
    monkeypatch.setattr(fitted, "MODELS_MEASURED", dict.fromkeys((each.description for each in loops), ("h100",)))
    monkeypatch.setattr(fitted, "KERNELS_MEASURED", {"tensor": ("h200",), "float32": ()})
    monkeypatch.setattr(fitted, "UNMEASURED", (UNKNOWN, "sorting"))
    spreads = {"inference": 1.1, "training": 1.2, "compiled": 1.3}
    ranges = {kind: {"measured GPU": (1 / x, x), "other GPU": (0.5 / x, 2 * x)} for kind, x in spreads.items()}
    monkeypatch.setattr(fitted, "SPREADS", ranges)


@pytest.mark.parametrize("gpu", [H100, replace(H100, name="mine", memory="40GiB")])
def test_a_measured_gpu_is_known_by_its_speeds(gpu):
    assert list(why_extrapolated(gpu, USUAL)) == []
    assert gpu_spread(gpu, USUAL) == (1 / 1.1, 1.1)


@pytest.mark.parametrize(
    ("gpu", "changes", "words"),
    [
        (replace(H100, bandwidth="1TB/s", efficiency=None), {}, "no run like this was measured on h100"),
        (replace(H100, efficiency={"tensor": 0.123}), {}, "only single kernels"),
        (GPUS["h200"], {}, "only single kernels were measured on h200"),
        (replace(H100, peak_flops={"float32": "60T"}), {}, "inferred from its others and compute capability 9.0"),
        (H100, {"dtype": "float32"}, "on h100"),
        (H100, {"dtype": "float8"}, "in float8"),
        (H100, {"trains": True, "compiled": True}, "compiled training"),
        (H100, {"host_share": 0.9}, "host"),
        (H100, {"family_shares": {"depthwise convolution": 0.5}}, "inference of a convolutional model"),
        (H100, {"samples": 1}, "batch 1"),
        (H100, {"samples": 64, "tokens": 64}, "decoding"),
        (H100, {"has_unknown_operators": True}, "unknown operators"),
        (H100, {"family_shares": {UNKNOWN: 0.1, "sorting": 0.9}}, "sorting"),
    ],
)
def test_it_says_what_was_not_measured(gpu, changes, words):
    assert words in "; ".join(why_extrapolated(gpu, USUAL._replace(**changes)))


def test_the_range_is_that_of_the_kind_of_run_and_of_the_gpu():
    assert gpu_spread(H100, USUAL._replace(trains=True)) == (1 / 1.2, 1.2)
    assert gpu_spread(H100, USUAL._replace(compiled=True)) == (1 / 1.3, 1.3)
    assert gpu_spread(H100, USUAL._replace(compiled=True, trains=True)) == (0.5 / 1.2, 2 * 1.2)
    assert gpu_spread(GPUS["t4"], USUAL) == (0.5 / 1.1, 2 * 1.1)


def test_the_range_widens_with_the_share_of_unmeasured_kernels():
    lows, highs = zip(*(gpu_spread(H100, USUAL._replace(family_shares={UNKNOWN: share})) for share in (0, 0.2, 1)))
    assert 0 < lows[2] < lows[1] < lows[0] < highs[0] < highs[1] < highs[2]


def test_compiled_decoding_has_one_clause_for_its_few_measurements():
    generating = USUAL._replace(samples=1, tokens=1)
    assert list(why_extrapolated(H100, generating)) == ["decoding was not measured without CUDA graphs"]
    (clause,) = why_extrapolated(GPUS["a100-80gb"], generating._replace(compiles_decoding=True))
    assert "only five runs" in clause
