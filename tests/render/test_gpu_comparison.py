import csv
import io
import re
from dataclasses import replace
from pathlib import Path

from analyzer.estimates import FORMATS as FORMATS_FOR_ONE
from analyzer.render.estimate_view import EstimateView, Work
from analyzer.render.gpu_comparison import FORMATS, Failure, OnGpu, comparison_text
from tests.render.estimate_samples import CARD, awkward_estimate, fitting, timed
from tests.render.samples import AWKWARD_NAMES, check_golden

JOB = EstimateView(work=Work(36 * 10**9, "tokens"))


def outcomes():
    small = timed(extrapolated=("no run was measured on small",), untimed=("mylib::scan",), peak_dtype="float16")
    return [
        OnGpu(timed(), replace(JOB, price=2.5, largest_batch=8)),
        OnGpu(replace(small, gpu=replace(CARD, name="small", memory="7.9GiB")), replace(JOB, largest_batch=0)),
        Failure(replace(CARD, name="old"), "the model refuses it"),
        OnGpu(
            replace(timed(), gpu=replace(CARD, name="bare"), time=None, notes=("it has no rates",)),
            replace(JOB, largest_batch=8),
        ),
    ]


def test_golden_text():
    check_golden(Path(__file__).with_name("golden") / "gpus.txt", comparison_text(outcomes(), 120) + "\n")


def test_a_reason_that_gpus_share_is_given_once():
    runs = [timed(extrapolated=(f"no run was measured on {name}",)) for name in "abc"]
    rows = [OnGpu(replace(run, gpu=replace(CARD, name=name)), JOB) for run, name in zip(runs, "abc")]
    text = comparison_text([*rows, OnGpu(timed(), JOB)], None)
    assert re.findall(r".*no run was.*", text) == ["[all but my card] Extrapolated: no run was measured on this GPU."]


def test_csv_has_a_row_for_each_and_the_columns_of_one_estimate():
    text = FORMATS[".csv"](outcomes())
    assert text.splitlines()[0] == FORMATS_FOR_ONE[".csv"](fitting()).splitlines()[0]
    rows = list(csv.DictReader(io.StringIO(text)))
    columns = ("gpu", "predicted_fits", "predicted_largest_batch", "predicted_ms", "price")
    assert [[row[name] for name in columns] for row in rows] == [
        ["my card", "1", "8", "800.0", "2.5"],
        ["small", "0", "0", "800.0", ""],
        ["old", "", "", "", ""],
        ["bare", "1", "8", "", ""],
    ]
    assert rows[2]["notes"] == "No estimate for old: the model refuses it."


def test_users_text_stays_text():
    awkward = [OnGpu(awkward_estimate(), JOB), Failure(CARD, " ".join(AWKWARD_NAMES))]
    assert comparison_text(awkward, 100).replace("\n", "").isprintable()
    assert re.findall(r"(?<!\\)[<`$]", FORMATS[".md"](awkward)) == []
    latex = FORMATS[".tex"](awkward)
    assert latex.isascii() and r"\relax" not in latex and r"5\% \#" in latex
