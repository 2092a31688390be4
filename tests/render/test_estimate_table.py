import csv
import io
import re
from dataclasses import replace
from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.estimates import FORMATS
from analyzer.predict.training import Training
from analyzer.render.estimate_view import EstimateView, Work
from analyzer.render.text import printable
from tests.render.estimate_samples import CARD, GIB, MIB, awkward_estimate, fitting, misfit, timed
from tests.render.samples import AWKWARD_NAMES, check_golden

GOLDEN = Path(__file__).with_name("golden")


def lines(estimate):
    return estimate.table(width=None).splitlines()


def on_card_of(memory):
    """A run that needs 8 GiB."""
    return replace(fitting(), gpu=replace(CARD, memory=memory))


def csv_rows(estimate):
    return list(csv.DictReader(io.StringIO(FORMATS[".csv"](estimate).removeprefix("\ufeff"))))


@pytest.mark.parametrize(("name", "estimate"), [("misfit", misfit), ("fitting", fitting), ("timed", timed)])
def test_golden_text(name, estimate):
    check_golden(GOLDEN / f"estimate_{name}.txt", estimate().table() + "\n")


@pytest.mark.parametrize("name", ["estimate.md", "estimate.tex", "estimate.csv"])
def test_golden_files(name, tmp_path):
    misfit().save(tmp_path / name)
    check_golden(GOLDEN / name, (tmp_path / name).read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("memory", "verdict", "close"),
    [
        (24 * GIB, "to fit on my card, with 16 GiB to spare: it needs 8 GiB of 24 GiB.", False),
        (8 * GIB + 512 * MIB, "to fit on my card, with 512 MiB to spare: it needs 8 GiB of 8.5 GiB.", False),
        (8 * GIB + 256 * MIB, "to fit on my card, with 256 MiB to spare: it needs 8 GiB of 8.2 GiB.", True),
        (8 * GIB, "to fit on my card, with nothing to spare: it needs 8 GiB of 8 GiB.", True),
        (8 * GIB - 1, "not to fit on my card, by 1 B: it needs 8 GiB, and there is 8 GiB.", True),
        (8 * GIB - 2 * MIB, "not to fit on my card, by 2 MiB: it needs 8 GiB, and there is 7.998 GiB.", True),
        (8 * GIB - 20 * MIB, "not to fit on my card, by 20 MiB: it needs 8 GiB, and there is 7.98 GiB.", True),
        (7 * GIB, "not to fit on my card, by 1 GiB: it needs 8 GiB, and there is 7 GiB.", False),
    ],
)
def test_the_first_lines_give_the_margin_and_say_if_it_is_close(memory, verdict, close):
    first, second, *_ = lines(on_card_of(memory))
    assert first == f"Predicted {verdict}"
    assert second.startswith("That is close") == close


@pytest.mark.parametrize(
    ("phase", "module", "place"),
    [
        ("backward", "head", "the backward pass, in head"),
        ("forward", "", "the forward pass, in the model's own code outside its layers, such as its loss"),
        ("recompute", "stem", "the recomputation for the backward pass, in stem"),
        ("optimizer", "", "the optimizer's step"),
    ],
)
def test_where_the_peak_is(phase, module, place):
    estimate = replace(misfit(), memory=replace(misfit().memory, peak_phase=phase, peak_module=module))
    assert lines(estimate)[1] == f"The peak is in {place}."


def test_inference_has_no_loss_for_the_peak_to_be_in():
    estimate = replace(fitting(), memory=replace(fitting().memory, peak_module=""))
    assert lines(estimate)[1] == "The peak is in the forward pass, in the model's own code outside its layers."


def test_the_printed_sizes_add_up():
    rows = re.findall(r"^( *)\S.*? ([\d.]+) ([MG])iB +[\d.]+%$", fitting().table(), re.M)
    sums = [0, 0, 0]
    for indent, number, unit in rows:
        sums[len(indent) // 2] += float(number) * (GIB if unit == "G" else MIB)
    assert sums == [8 * GIB, 8 * GIB, 7 * GIB]


@pytest.mark.parametrize(
    ("training", "setting"),
    [
        (None, "inference"),
        (Training(None), "forward and backward, no optimizer"),
        (Training("sgd", checkpoint=True), "training with sgd; checkpointing of the repeated blocks"),
        (Training("adam", checkpoint=["A", "B"]), "training with adam; checkpointing of A, B"),
    ],
)
def test_the_setting(training, setting):
    assert f"Setting: {setting}." in lines(replace(fitting(), training=training))


@pytest.mark.parametrize("extension", [".md", ".tex", ".html", "text"])
def test_it_says_when_no_remedy_fits(extension):
    render = FORMATS.get(extension, repr)
    none_fits, none_found = (replace(misfit(), remedies=misfit().remedies[:n]) for n in (1, 0))
    assert "None of these remedies would make it fit on my card." in render(none_fits)
    assert "No remedy was found for this run. Not tried: LoRA" in render(none_found)
    assert not re.search("None of these|No remedy", render(misfit()) + render(fitting()))


@pytest.mark.parametrize("extension", [".md", ".tex", ".csv", ".html"])
def test_every_rendering_says_that_it_is_a_prediction_and_has_each_caveat_once(extension):
    text = FORMATS[extension](misfit())
    phrases = ["Predicted not to fit", "Not modelled", "mylib::scan x2", "depends on the data", "the loss is the sum"]
    assert [text.count(phrase) for phrase in phrases] == [1] * len(phrases)


@pytest.mark.parametrize(("estimate", "width"), [(misfit(), 50), (timed(), 70)], ids=["misfit", "timed"])
def test_a_narrow_terminal_loses_no_word(estimate, width):
    narrow, wide = estimate.table(width=width), estimate.table(width=None)
    assert max(map(len, narrow.splitlines())) <= width
    assert {word for word in wide.split() if word.strip("-")} <= set(narrow.split())


def test_csv_has_exact_integers_that_add_up():
    run, *remedies = csv_rows(misfit())
    figures = {name.removeprefix("predicted_"): int(run[name]) for name in run if "predicted" in name and run[name]}
    fits, reserved, peak, cache, context = map(figures.pop, ("fits", "reserved", "peak", "cache", "context"))
    assert (fits, reserved, peak + cache + context, sum(figures.values())) == (0, 32 * GIB, 32 * GIB, 30 * GIB)
    assert [(row["predicted_fits"], int(row["predicted_reserved"])) for row in remedies] == [
        ("0", 28 * GIB),
        ("1", 23 * GIB + 512 * MIB),
        ("1", 16 * GIB),
    ]
    assert list(csv_rows(fitting())[0]) == list(csv_rows(timed())[0]) == list(run)


def test_csv_has_the_time_and_what_was_asked():
    view = EstimateView(work=Work(36 * 10**6, "tokens"), price=3, measured_ms=1000)
    [row] = csv.DictReader(io.StringIO(FORMATS[".csv"](timed(extrapolated=("why",)), view)))
    hours = 36e6 / 4000 / 3600  # for each second of a step
    expected = {"predicted_ms": 800, "predicted_ms_low": 700, "predicted_ms_high": 1000, "predicted_optimizer_ms": 50}
    expected |= {"predicted_host_bound_ms": 14, "predicted_tokens_per_second": 5000, "predicted_mfu": 0.5}
    expected |= {"predicted_gpu_hours": 0.8 * hours, "predicted_cost_low": 3 * 0.7 * hours, "job_tokens": 36e6}
    expected |= {"measured_mfu": 28.4 / 71, "measured_hfu": 34.08 / 71, "compiled": 1, "extrapolated": 1}
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected)
    for parts in ("forward backward recompute optimizer", "compute_bound memory_bound host_bound"):
        assert sum(float(row[f"predicted_{part}_ms"]) for part in parts.split()) == 800
    assert row["job_samples"] == csv_rows(fitting())[0]["predicted_ms"] == ""


def test_the_depth_reaches_the_text_and_the_files(tmp_path):
    timed().save(tmp_path / "shallow.md", max_depth=1)
    for text in (timed().table(max_depth=1), (tmp_path / "shallow.md").read_text(encoding="utf-8")):
        assert "layers " in text and "down" not in text
    assert "down" in timed().table(max_depth=None) == timed().table(max_depth="Auto")
    with pytest.raises(AnalysisError, match="max_depth must be a whole number"):
        timed().table(max_depth="deep")


def test_users_text_stays_text():
    estimate = awkward_estimate()
    text = estimate.table(width=None)
    assert text.replace("\n", "").isprintable() and all(printable(name) in text for name in AWKWARD_NAMES)
    cells = [cell for row in csv_rows(estimate) for cell in row.values()]
    assert [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@", "＝"))] == []
    assert re.findall(r"(?<!\\)[<`$]", FORMATS[".md"](estimate)) == []
    latex = FORMATS[".tex"](estimate)
    assert latex.isascii() and r"\relax" not in latex and r"5\% \#" in latex
