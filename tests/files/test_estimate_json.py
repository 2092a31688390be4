import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate
from analyzer.files import estimate_json
from analyzer.predict.catalog import GPUS
from analyzer.predict.training import Training
from analyzer.report import Report
from tests.render.estimate_samples import GIB, MIB, awkward_estimate, fitting, misfit, timed

SAMPLES = Path(__file__).with_name("samples")


def edited(tmp_path, change, sample=misfit):
    data = estimate_json.encode(sample())
    change(data)
    (tmp_path / "edited.json").write_text(json.dumps(data))
    return Estimate.load(tmp_path / "edited.json")


@pytest.mark.parametrize(
    "estimate",
    [
        misfit(),
        fitting(),
        awkward_estimate(),
        replace(fitting(), gpu=GPUS["h100"], training=Training(None, checkpoint=True)),
        timed(),
        timed(samples=None, tokens=None, entries=()),
    ],
    ids=["misfit", "fitting", "awkward", "no optimizer", "timed", "no kernel"],
)
def test_it_reads_back(tmp_path, estimate):
    estimate.save(tmp_path / "saved.JSON")
    loaded = Estimate.load(tmp_path / "saved.JSON")
    assert loaded == estimate and type(loaded.report) is Report
    assert loaded.table() == estimate.table()  # equality does not see the model's name and mode
    assert pickle.loads(pickle.dumps(estimate)) == estimate


@pytest.mark.parametrize("kind", ["json", "pickle"])
def test_the_samples_of_version_1_open(kind):
    path = SAMPLES / f"estimate-v1.{kind}"
    estimate = Estimate.load(path) if kind == "json" else pickle.loads(path.read_bytes())
    assert (estimate.fits, estimate.gpu.memory, estimate.gpu.peak_flops) == (False, 24 * GIB, {"bfloat16": 71e12})
    assert (estimate.memory.peak, estimate.memory.reserved) == (30 * GIB, 30 * GIB + 1536 * MIB + 512 * MIB)
    assert estimate.training == Training("adamw", accumulate=4, checkpoint="Block", master_weights=True)
    assert [remedy.fits for remedy in estimate.remedies] == [False, True, True]
    assert (estimate.report.macs, estimate.report.model_name, estimate.autocast) == (31_000, "nets:stack", "bfloat16")
    assert "the optimizer's step" in estimate.table()
    assert (estimate.time, estimate.ms, estimate.compiled) == (None, None, False)


def test_the_sample_with_a_time_opens():
    estimate = Estimate.load(SAMPLES / "estimate-v1-time.json")
    assert (estimate.ms, estimate.ms_range, estimate.compiled) == (800, (700, 1000), True)
    assert (estimate.mfu, estimate.tokens_per_second) == pytest.approx((28.4 / 71 / 0.8, 4000 / 0.8))
    assert estimate.by_module()["layers"] == 140 + 3 * 160
    assert estimate.by_bound(module="stem") == {"compute": 40, "memory": 6, "host": 14}
    assert (estimate.time.extrapolated, estimate.time.untimed) == (("it is made up",), ("mylib::scan",))


def test_fields_of_a_later_release_are_ignored(tmp_path):
    def add_fields(data):
        for record in (data, data["gpu"], data["training"], data["memory"], data["remedies"][0]):
            record["energy"] = {"joules": 1.5}

    def add_to_time(data):
        data["time"]["joules"] = data["time"]["operators"][0]["joules"] = 1.5

    assert edited(tmp_path, add_fields) == misfit()
    assert edited(tmp_path, add_to_time, timed) == timed()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=2), "upgrade flop-analyzer"),
        (lambda data: data.update(fits=True), "fits does not follow from 34359738368 bytes"),
        (lambda data: data.update(fits="no"), "fits must be true or false"),
        (lambda data: data.update(report={}), "report must be a report"),
        (lambda data: data.pop("training"), "training is missing"),
        (lambda data: data.pop("autocast"), "autocast is missing"),
        (lambda data: data["gpu"].pop("context"), "gpu.context is missing"),
        (lambda data: data["gpu"].update(memory=24), "damaged: the GPU's memory"),
        (lambda data: data["remedies"][0].update(fits=True), r"remedies\[0\].fits does not follow"),
        (
            lambda data: data["memory"]["at_peak"].pop(),
            "memory.peak is 32212254720, but at_peak adds up to 25769803776",
        ),
        (lambda data: data["memory"]["at_peak"][0].update(kind="air"), r"at_peak\[0\].kind must be one of"),
        (lambda data: data["memory"].update(reserved=30 * GIB), "reserved must be at least the peak and the context"),
        (lambda data: data["memory"].update(peak_phase="lunch"), "peak_phase must be one of"),
        (lambda data: data["memory"].update(peak_module="nowhere"), "peak_module must be the name of a listed module"),
        (lambda data: data["training"].update(accumulate=0), "training is not valid: accumulate="),
        (lambda data: data["training"].update(checkpoint="Block"), "training.checkpoint must be a list"),
        (lambda data: data["report"]["operators"].pop(), "the rows add up to"),
    ],
)
def test_damage_is_named(tmp_path, change, message):
    with pytest.raises(AnalysisError, match=f"cannot read '.*edited.json': .*{message}"):
        edited(tmp_path, change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(compiled="yes"), "compiled must be true or false"),
        (lambda data: data.update(time=800), "time must be an object"),
        (lambda data: data["gpu"].pop("bandwidth"), "gpu has no bandwidth"),
        (lambda data: data["time"].pop("untimed"), "time.untimed is missing"),
        (lambda data: data["time"]["operators"].pop(), "time.ms is 800.0, but the operators add up to 750.0"),
        (lambda data: data["time"].update(ms_low=1001), "ms_high must be at least ms_low"),
        (lambda data: data["time"].update(ms_high=float("inf")), "ms_high must be a finite number"),
        (lambda data: data["time"].update(peak_flops=0), "peak_flops must be from 1"),
        (lambda data: data["time"].update(peak_dtype="half"), "peak_dtype must be one of"),
        (lambda data: data["time"].update(hardware_flops=1), "hardware_flops must be at least model_flops"),
        (lambda data: data["time"].update(tokens=1.5), "tokens must be a whole number"),
        (lambda data: data["time"]["operators"][1].update(module="nowhere"), r"\[1\].module must be the name of"),
        (lambda data: data["time"]["operators"][1].update(phase="lunch"), r"\[1\].phase must be one of"),
        (lambda data: data["time"]["operators"][1].update(host_ms=-0.5), r"\[1\].host_ms must be a finite number"),
        (lambda data: data["time"]["operators"][1].update(host_ms=1e308), r"\[1\].host_ms must be 0, or from"),
    ],
)
def test_damage_to_the_time_is_named(tmp_path, change, message):
    with pytest.raises(AnalysisError, match=f"it is damaged: .*{message}"):
        edited(tmp_path, change, timed)


def test_a_report_and_an_estimate_are_not_taken_for_each_other():
    with pytest.raises(AnalysisError, match="not a flop-analyzer report: its format is 'flop-analyzer estimate'"):
        Report.load(SAMPLES / "estimate-v1.json")
    with pytest.raises(AnalysisError, match="not a flop-analyzer estimate: its format is 'flop-analyzer report'"):
        Estimate.load(SAMPLES / "report-v1.json")
