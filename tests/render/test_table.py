from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.render.table import shapes_cell, share_cell
from tests.render.samples import awkward, check_golden, module, report_of, stack

GOLDEN = Path(__file__).with_name("golden")
VIEWS = {
    "inference": (False, {}),
    "memory": (False, {"memory": True}),
    "training": (True, {"width": None}),
    "training_narrow": (True, {"width": 80}),
    "operators": (True, {"by": "operator", "convention": "thop"}),
}


def row(text, name):
    return next(line.split() for line in text.splitlines() if line.split()[:1] == [name])


@pytest.mark.parametrize("view", VIEWS)
def test_golden_text(view, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    train, options = VIEWS[view]
    check_golden(GOLDEN / f"{view}.txt", stack(train=train).table(**options) + "\n")


@pytest.mark.parametrize("name", ["training.md", "training.tex", "training.csv"])
def test_golden_files(name, tmp_path):
    stack(train=True).save(tmp_path / name)
    check_golden(GOLDEN / name, (tmp_path / name).read_text(encoding="utf-8"))


def test_the_printed_columns_add_up():
    lines = stack(train=True).table(width=None).splitlines()
    header = next(line for line in lines if line.startswith("Module"))
    body = lines[lines.index(header) + 2 : lines.index("", lines.index(header))]
    for column in ("Params", "Trainable", "Forward", "Backward", "Recompute", "MACs"):
        end = header.index(column) + len(column)
        cells = [line[end - 8 : end].strip().replace("uncalled", "") or "0" for line in body]
        amounts = [int(cell.replace(".", "").rstrip("K")) for cell in cells]  # "1.200K" is exactly 1200
        top = [n for n, line in zip(amounts, body) if line.startswith("  ") and line[2] != " "]
        assert amounts[0] == sum(top) > 0


def test_the_headline_has_both_counts_whatever_the_convention():
    text = stack().table(convention="thop")
    assert row(text, "MACs")[1:] == ["10.000K", "10,000"]
    assert row(text, "FLOPs")[1:] == ["20.006K", "20,006"]
    assert row(text, "stem")[-2:] == ["1.003K", "10.0%"]


def test_uncalled_is_told_from_free():
    text = stack().table()
    assert row(text, "spare") == ["spare", "Linear", "9", "uncalled"]
    assert row(text, "drop") == ["drop", "Dropout", "0", "0", "0%"]


def test_trainable_shows_when_it_differs_or_in_training():
    assert "Trainable" not in stack().table()
    assert row(report_of(module("", params=5, trainable=2)).table(), "Trainable")[1] == "2"
    assert row(report_of(module("", params=5, macs=1, backward=2)).table(), "Trainable")[1] == "5"


@pytest.mark.parametrize(
    ("train", "memory", "shown"), [(False, None, False), (False, True, True), (True, None, True), (True, False, False)]
)
def test_memory_shows_in_training_or_on_request(train, memory, shown):
    text = stack(train=train).table(memory=memory)
    assert ("Output shape" in text) == ("Peak memory 10.2 KiB, in head, with cpu kernels." in text) == shown


def test_the_memory_summary_says_in_one_line_what_it_leaves_out():
    def left_out(text):
        return [line for line in text.splitlines() if line.startswith("Left out")]

    (training,), (inference,) = left_out(stack(train=True).table()), left_out(stack().table(memory=True))
    assert training.endswith("CUDA context; see estimate.") and inference.endswith("CUDA context; see estimate.")
    assert "accumulation, the optimizer's step" in training and "optimizer" not in inference
    assert left_out(stack().table()) == []


def test_a_model_with_nothing_in_it():
    for by in ("module", "operator", "category"):
        assert row(report_of(module("")).table(by=by), "(total)")[-1] == "0"


def test_names_cannot_drive_the_terminal():
    assert all(line.isprintable() for line in awkward().table(memory=True).split("\n"))


def test_spellings_of_an_option_agree():
    assert stack().table(by=" Category", convention="FLOPs") == stack().table(by="category", convention="flops")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "layer"}, "'module', 'operator', 'category'"),
        ({"convention": "gflops"}, "'macs', 'flops', 'fvcore', 'thop'"),
        ({"max_depth": -1}, "max_depth must be a whole number"),
        ({"max_depth": "2"}, "max_depth must be a whole number"),
        ({"max_depth": True}, "max_depth must be a whole number"),
        ({"width": 0}, "width must be a whole number from 1"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(AnalysisError, match=message):
        stack().table(**options)


def test_a_share_is_never_rounded_to_nothing_or_everything():
    shares = [share_cell(part, 10**6) for part in (0, 1, 123_456, 10**6 - 1, 10**6)]
    assert shares == ["0%", "<0.1%", "12.3%", ">99.9%", "100%"]


def test_shapes():
    shapes = [(), (1, 8), (1, 8)]
    assert (shapes_cell(shapes), shapes_cell(shapes, whole=True)) == ("scalar +2", "scalar, 2 of 1x8")
