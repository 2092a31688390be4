import copy
import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.estimates import FORMATS, Estimate
from tests.render.estimate_samples import CARD, GIB, awkward_estimate, fitting, misfit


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
    shown = estimate._repr_html_()
    assert "&lt;/h2&gt;" in shown and shown.count("<") == len(["<pre>", "</pre>"])


def test_wrong_options_and_extensions(tmp_path):
    with pytest.raises(AnalysisError, match="width must be a whole number"):
        fitting().table(width=0)
    with pytest.raises(AnalysisError, match=r"use \.json, \.csv, \.md, \.tex or \.html"):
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
