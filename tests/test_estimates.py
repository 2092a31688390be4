import copy
import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.estimates import FORMATS, Estimate
from tests.render.estimate_samples import CARD, GIB, awkward_estimate, fitting, misfit, timed


def test_it_fits_up_to_the_last_byte():
    assert [replace(fitting(), gpu=replace(CARD, memory=8 * GIB + more)).fits for more in (-1, 0)] == [False, True]


def test_it_is_a_value():
    estimate = misfit()
    assert {estimate, misfit(), copy.deepcopy(estimate), pickle.loads(pickle.dumps(estimate))} == {estimate}
    assert replace(estimate, autocast=None) != estimate
    with pytest.raises(FrozenInstanceError):
        estimate.gpu = CARD


def test_it_shows_as_its_table():
    estimate = awkward_estimate()
    assert repr(estimate) == str(estimate) == estimate.table()
    assert repr(estimate.table()) == repr(estimate)


def test_a_text_file_is_the_table(tmp_path):
    timed().save(tmp_path / "e.txt", max_depth=1)
    assert (tmp_path / "e.txt").read_text() == timed().table(max_depth=1, width=None) + "\n"


def test_a_frame_has_each_module_and_the_csvs_figures_in_the_roots_row(tmp_path):
    estimate = timed()
    frame = estimate.to_pandas().set_index("module")
    assert frame["macs"].to_dict() == estimate.report.by_module()
    assert frame["predicted_ms"].to_dict() == pytest.approx(estimate.by_module())
    assert frame["predicted_backward_ms"].to_dict() == pytest.approx(estimate.by_module(phase="backward"))
    assert frame["own_predicted_ms"].sum() == pytest.approx(estimate.ms)
    assert frame.filter(like="_bound_ms").sum(axis=1).to_dict() == pytest.approx(estimate.by_module())
    assert frame["predicted_peak"].dropna().to_dict() == {"": estimate.memory.peak}
    assert list(frame["gpu"]) == [estimate.gpu.name] * len(frame)
    estimate.save(tmp_path / "e.csv")
    written = pytest.importorskip("pandas").read_csv(tmp_path / "e.csv").iloc[0].dropna()
    assert frame.iloc[0][written.index].to_dict() == pytest.approx(written.to_dict())


def test_a_frame_without_a_time_has_none():
    frame = replace(timed(), time=None).to_pandas()
    assert frame["predicted_ms"].isna().all() and frame["predicted_fits"][0] == 1


def test_wrong_options_and_extensions(tmp_path):
    with pytest.raises(AnalysisError, match="width must be a whole number"):
        fitting().table(width=0)
    with pytest.raises(AnalysisError, match=r"use \.json, \.txt, \.csv, \.md, \.tex or \.html"):
        fitting().save(tmp_path / "estimate.png")
    with pytest.raises(AnalysisError, match=r"only an estimate saved as \.json"):
        Estimate.load(tmp_path / "estimate.csv")
    assert list(tmp_path.iterdir()) == []


def test_a_saved_one_is_loaded_and_rendered_without_torch(tmp_path):
    misfit().save(tmp_path / "saved.json")
    code = """
import sys
from analyzer.estimates import FORMATS, Estimate
for extension in FORMATS:
    Estimate.load(sys.argv[1] + "/saved.json").save(sys.argv[1] + "/again" + extension)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parent.parent, check=True)
    assert {path.suffix for path in tmp_path.glob("again.*")} == set(FORMATS)
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "saved.json").read_bytes()
