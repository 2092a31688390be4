import copy
import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
import torch

from analyzer import AnalysisError, Report, analyze
from tests.render.samples import awkward, module, report_of, stack


def test_it_shows_as_its_table():
    report = awkward()
    assert str(report) == repr(report) == report.table()
    assert repr(report.table()) == repr(report)


def test_a_text_file_is_the_table(tmp_path):
    stack().save(tmp_path / "r.txt", convention="flops")
    assert (tmp_path / "r.txt").read_text() == stack().table(convention="flops", width=None) + "\n"
    with pytest.raises(AnalysisError, match=r"only a report saved as \.json"):
        Report.load(tmp_path / "r.txt")


def test_json_that_was_renamed_still_loads(tmp_path):
    stack().save(tmp_path / "r.json")
    assert Report.load((tmp_path / "r.json").rename(tmp_path / "r.txt")) == stack()


@pytest.mark.parametrize("options", [{}, {"by": "operator"}, {"max_depth": 1, "convention": "flops", "memory": False}])
def test_a_frame_is_the_csv(tmp_path, options):
    pandas = pytest.importorskip("pandas")
    stack(train=True).save(tmp_path / "r.csv", **options)
    written = pandas.read_csv(tmp_path / "r.csv", keep_default_na=False)
    pandas.testing.assert_frame_equal(stack(train=True).to_pandas(**options), written)


def test_a_frame_has_names_as_they_are_and_exact_counts():
    assert list(awkward().to_pandas()["module"]) == [row.name for row in awkward().modules]
    frame = report_of(module(""), module("=a", macs=10**25 + 1)).to_pandas()
    assert frame.set_index("module")["macs"].to_dict() == {"": 10**25 + 1, "=a": 10**25 + 1}


def test_it_is_an_immutable_value():
    report = stack()
    fresh = pickle.dumps(report)
    report.table()
    assert pickle.dumps(report) == fresh
    assert len({report, pickle.loads(fresh), copy.deepcopy(report), stack()}) == 1
    assert report != stack(train=True)
    for name in ("notes", "macs", "anything"):
        with pytest.raises(FrozenInstanceError):
            setattr(report, name, 1)


@pytest.mark.parametrize("by", ["module", "operator", "category"])
@pytest.mark.parametrize("name", ["a.csv", "a.md", "a.tex", "a.html", "a.json"])
def test_notes_and_unknown_operators_are_in_every_rendering(tmp_path, name, by):
    stack().save(tmp_path / name, by=by, max_depth=0)
    for text in ((tmp_path / name).read_text(encoding="utf-8"), stack().table(by=by, max_depth=0)):
        assert "count depends on the data" in text
        assert any("mylib::scan" in line and "head" in line for line in text.splitlines())


def test_the_extension_may_be_in_any_case(tmp_path):
    stack().save(tmp_path / "A.JSON")
    assert Report.load(str(tmp_path / "A.JSON")) == stack()


@pytest.mark.parametrize("name", ["a.xlsx", "a", "a.json.bak"])
def test_a_wrong_extension_names_the_right_ones(tmp_path, name):
    with pytest.raises(AnalysisError, match=r"use \.json, \.txt, \.csv, \.md, \.tex or \.html"):
        stack().save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_bad_option_leaves_the_old_file(tmp_path):
    (tmp_path / "a.md").write_text("old")
    with pytest.raises(AnalysisError, match="no grouping named 'layer'"):
        stack().save(tmp_path / "a.md", by="layer")
    assert (tmp_path / "a.md").read_text() == "old"


def test_only_json_loads(tmp_path):
    stack().save(tmp_path / "a.csv")
    with pytest.raises(AnalysisError, match=r"only a report saved as \.json"):
        Report.load(tmp_path / "a.csv")


def test_a_saved_report_is_read_and_rendered_without_torch(tmp_path):
    stack().save(tmp_path / "a.json")
    script = (
        "import sys; from analyzer import Report; report = Report.load(sys.argv[1] + '/a.json'); print(report)\n"
        "for extension in ('csv', 'md', 'tex', 'html'): report.save(sys.argv[1] + '/a.' + extension)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[1], capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("name", "folded"), [("resnet50", "layer3.1-5 x5"), ("swin_t", "features.5.0-5 x6")])
def test_a_real_model_fits_a_terminal_and_survives_a_file(tmp_path, name, folded, backward):
    with torch.device("meta"):
        model = pytest.importorskip("torchvision").models.get_model(name).eval()
    report = analyze(model, torch.ones(1, 3, 224, 224), backward=backward)
    text = report.table(width=80)
    assert max(map(len, text.splitlines())) <= 80
    assert backward or folded in text
    report.save(tmp_path / "a.json")
    assert Report.load(tmp_path / "a.json") == report


@pytest.mark.parametrize("name", ["a.csv", "a.md", "a.tex", "a.html", "a.json"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_every_rendering_states_the_model_its_mode_and_the_device(tmp_path, name, mode):
    report = analyze(torch.nn.Bilinear(3, 4, 5).train(mode == "train"), (torch.ones(3), torch.ones(4)))
    assert (report.model_name, report.mode, report.memory.device) == ("Bilinear", mode, "cpu")
    replace(report, model_name="Mine").save(tmp_path / name)
    text = (tmp_path / name).read_text(encoding="utf-8")
    assert "Mine" in text
    assert f'"{mode}"' in text and '"cpu"' in text if name == "a.json" else f"{mode} mode, cpu" in text


def test_a_model_in_both_modes_says_so():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4).eval())
    assert analyze(model, torch.ones(2, 3)).mode == "mixed"
