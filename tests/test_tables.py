import csv
import io
import re
from dataclasses import replace

import pytest

from analyzer import AnalysisError, side_by_side
from analyzer.analysis.timings import ModuleTime, Roof, Timings
from analyzer.measure import Profile
from analyzer.notes import Note, NoteKind
from analyzer.predict.times import TimeEntry
from handles import TensorSpec
from tests.render.estimate_samples import CARD, GIB, fitting, timed
from tests.render.pdflatex import compile_paper, needs_pdflatex
from tests.render.samples import AWKWARD_NAMES, module, report_of, stack


def model(macs, params=1_000, **more):
    """Its FLOPs are twice its MACs, and its peak is four bytes a parameter and 2,072 more."""
    return report_of(module("", kind="Net", params=params, macs=macs), **more)


def incomplete(macs):
    return model(macs, unknown=[("", "mylib::scan", 2)])


def predicted(ms, *, report=None, gpu=CARD):
    """It peaks at 7 GiB, and needs 8."""
    time = timed().time
    entry = TimeEntry(*(0 if isinstance(value, (int, float)) else value for value in time.entries[0]))
    time = replace(time, entries=(entry._replace(compute_ms=ms),), untimed=(), extrapolated=())
    return replace(fitting(report or model(5_000)), time=time, gpu=gpu)


def measured(ms, hardware="x86_64, 4 threads"):
    timings = Timings((ModuleTime(1, 2 * ms, 0, 0),), ms, 0.25, Roof(1e9, 1e9, "float32"), "cpu", hardware, 7, 1)
    return Profile(model(5_000), timings)


def cells(result, **options):
    """By row and heading."""
    header, _, *lines = result.table(width=None, **options).partition("\n\n")[0].splitlines()
    headings = re.split(r"  +", header)
    rows = [dict(zip(headings, re.split(r"  +", line), strict=True)) for line in lines]
    return {row.pop("Model"): row for row in rows}


def column(result, heading, **options):
    return [row[heading] for row in cells(result, **options).values()]


def saved(result, path):
    result.save(path)
    return path.read_text(encoding="utf-8-sig")


def records(result, folder):
    return list(csv.DictReader(io.StringIO(saved(result, folder / "t.csv"))))


def test_a_row_for_each_model_in_the_order_given():
    result = side_by_side({"large": model(4_089_184_256, 25_557_032), "small": model(300_774_272, 3_504_872)})
    assert list(cells(result).items()) == [
        ("large", {"Input": "2x3", "Params (M)": "25.56", "MACs (G)": "4.09"}),
        ("small", {"Input": "2x3", "Params (M)": "3.50*", "MACs (G)": "0.30*"}),
    ]
    assert repr(result) == str(result) == repr(result.table()) and "MACs are the multiply-accumulates" in str(result)


@pytest.mark.parametrize(
    ("options", "heading", "expected"),
    [
        ({"convention": "FLOPs"}, "FLOPs (G)", "8.20"),
        ({"unit": "GFLOPs"}, "FLOPs (G)", "8.20"),
        ({"unit": "m"}, "MACs (M)", "4,100.00"),
        ({"unit": "B"}, "MACs (G)", "4.10"),
        ({"unit": "T"}, "MACs (T)", "0.0041"),
        ({"unit": 1}, "MACs", "4,100,000,001"),
        ({"convention": "thop"}, "thop count (G)", "4.10"),
        ({"convention": "fvcore", "unit": "GFLOPs"}, "FLOPs (G)", "4.10"),
        ({"decimals": 1}, "MACs (G)", "4.1"),
        ({"decimals": 0}, "MACs (G)", "4"),
        ({"decimals": 1, "unit": "T"}, "MACs (T)", "0.0041"),
        ({"memory": True}, "Peak memory (KiB)", f"{(4 * 1_000 + 2_072) / 1024:.2f}"),
    ],
)
def test_options_at_the_start_or_later(options, heading, expected):
    reports = [model(4_100_000_001)]
    assert column(side_by_side(reports, **options), heading) == [expected]
    assert column(side_by_side(reports), heading, **options) == [expected]


def test_a_small_model_does_not_read_as_zero():
    result = side_by_side([model(17_000_000_000), model(56_000), model(0)], best=False)
    assert column(result, "MACs (M)") == ["17,000.000", "0.056", "0"]
    assert column(result, "MACs (G)", unit="G") == ["17.000", "0.000056", "0"]


def test_the_best_is_decided_on_exact_values_and_shared_in_a_tie():
    result = side_by_side([model(4_000_001), model(4_000_000), model(4_000_000)])
    assert column(result, "MACs (M)") == ["4.00", "4.00*", "4.00*"]
    assert column(result, "Params (K)") == ["1.00"] * 3  # no row is better than another
    assert "*" not in result.table(best=False) and "lowest" not in result.table(best=False)
    assert result.markdown().count("**4.00**") == result.latex().count(r"\textbf{4.00}") == 2
    assert result._repr_html_().count("<b>4.00</b>") == 2


def test_a_lower_bound_is_never_the_best():
    escapes = Note(NoteKind.MEMORY_ESCAPES).text("module 'a'")
    unlisted = Note(NoteKind.UNREGISTERED_WEIGHTS, detail="7").text("")
    reports = [incomplete(1_000), model(2_000, notes=[escapes]), model(3_000, 10, notes=[unlisted]), model(4_000, 999)]
    result = side_by_side(reports)
    assert column(result, "MACs (K)") == [">=1.00", ">=2.00", "3.00*", "4.00"]
    assert column(result, "Params (K)") == ["1.000", "1.000", ">=0.010", "0.999*"]


@pytest.mark.parametrize("extension", [".txt", ".md", ".csv", ".tex", "notebook"])
def test_every_format_says_what_is_wrong_with_a_row(tmp_path, extension):
    results = {
        "partial": incomplete(1_000),
        "routed": model(2_000, notes=[Note(NoteKind.DEPENDS_ON_DATA, detail="nonzero").text("the gate")]),
        "large": predicted(1.0, gpu=replace(CARD, memory=4 * GIB)),
        "broken": ValueError("no weights"),
    }
    result = side_by_side(results, convention="flops")
    text = result._repr_html_() if extension == "notebook" else saved(result, tmp_path / f"t{extension}")
    for words in ("incomplete", "mylib::scan", "depends on the data", "not to fit", "Failed: ValueError: no weights"):
        assert words in text
    assert "FLOPs are two for each" in text and "are for my card, and are not measurements" in text


def test_rows_with_the_same_notes_share_a_letter():
    result = side_by_side(
        [model(1, notes=["All.", "Two."]), model(1, notes=["All."]), model(1, notes=["Two.", "All."])]
    )
    assert list(cells(result)) == ["Net (1) [a]", "Net (2)", "Net (3) [a]"]
    assert str(result).endswith("\n\n[a] Two.\nAll.")


def test_a_note_on_memory_comes_with_that_column():
    result = side_by_side([model(1, notes=[Note(NoteKind.WRITTEN_OUT_ATTENTION).text("the root module")])])
    assert "score matrix" not in result.markdown() and "score matrix" in result.markdown(memory=True)


def test_a_peak_that_has_an_optimizer_in_it_says_so():
    plain = stack(train=True)
    reports = {f"{size}": replace(plain, memory=replace(plain.memory, optimizer=size)) for size in (0, 80)}
    result = side_by_side(reports, memory=True)
    assert list(cells(result)) == ["0", "80 [a]"] and "includes the optimizer's state" in result.table(width=None)
    assert "optimizer" not in result.table(memory=False)


def test_counted_predicted_and_measured_figures_share_no_column():
    result = side_by_side({"r": model(5_000), "e": predicted(12.34), "p": measured(3.456)}, memory=True)
    assert column(result, "Peak memory (KiB)") == ["5.93", "-", "5.93"]
    assert column(result, "Predicted peak memory (GiB)") == ["-", "7.00", "-"]
    assert column(result, "Predicted time (ms)") == ["-", "12.3", "-"]
    assert column(result, "Measured latency (ms)") == ["-", "-", "3.46"]  # the plain pass, not the instrumented one
    assert "measured on cpu (x86_64, 4 threads), as the median of 7 passes" in result.table(width=None)


def test_a_run_that_does_not_fit_is_not_the_fastest():
    small = replace(CARD, name="small card", memory=4 * GIB)
    result = side_by_side([predicted(1.0, gpu=small), predicted(2.0), predicted(3.0)])
    assert column(result, "Predicted time (ms)") == ["(1.00)", "2.00*", "3.00"]
    assert column(result, "GPU") == ["small card", "my card", "my card"]


def test_what_differs_among_the_rows_is_shown_for_each():
    assert column(side_by_side([stack(), stack(train=True)]), "Pass") == ["forward pass", "training step"]
    assert column(side_by_side([measured(1, "A"), measured(2, "B")]), "Measured on") == ["cpu (A)", "cpu (B)"]
    text = side_by_side([predicted(1.0), replace(predicted(2.0), autocast="float16")]).table()
    assert "[b] Setting: inference; autocast to float16." in text
    assert "[a] Counted in train mode." in str(side_by_side([replace(model(1), mode=m) for m in ("train", "eval")]))


def test_inputs_are_short():
    ids, cache = TensorSpec((1, 9), "int64"), TensorSpec((1, 2, 8, 4), "bfloat16")
    reports = [replace(model(1), inputs=inputs) for inputs in ((ids, ids), (ids, *[cache] * 24), ())]
    assert column(side_by_side(reports), "Input") == ["1x9", "1x9, 1x2x8x4 bfloat16 (24 of them)", "none"]


def test_a_narrow_terminal_gets_a_header_of_two_lines():
    lines = side_by_side({"e": predicted(2.0)}, memory=True).table(width=70).splitlines()
    assert lines[0].split() == ["Params", "MACs", "Predicted", "peak", "Predicted"]
    assert lines[1].endswith("(K)    memory (GiB)  time (ms)")
    assert set(lines[2]) == {"-"} and max(map(len, lines)) <= 70


def test_csv_and_pandas_hold_exact_figures(tmp_path):
    result = side_by_side({"=a": model(2**60 + 1), "b": incomplete(3), "c": model(5), "d": KeyError(1)}, unit="G")
    assert [
        (row["model"], row["macs"], row["flops"], row["best"], row["status"]) for row in records(result, tmp_path)
    ] == [
        ("'=a", str(2**60 + 1), str(2**61 + 2), "", "ok"),
        ("b", "3", "6", "", "incomplete"),
        ("c", "5", "10", "macs", "ok"),
        ("d", "", "", "", "failed"),
    ]
    pytest.importorskip("pandas")
    frame = result.to_pandas()
    assert frame["macs"][0] == 2**60 + 1 and list(frame) == list(records(result, tmp_path)[0])


def test_saved_results_lists_and_pairs(tmp_path):
    results = {"counted": model(7), "predicted": predicted(2.0), "measured": measured(3.0)}
    for name, result in results.items():
        result.save(tmp_path / f"{name}.json")
    expected = cells(side_by_side(results))
    assert cells(side_by_side(tmp_path / f"{name}.json" for name in results)) == expected
    assert cells(side_by_side({name: str(tmp_path / f"{name}.json") for name in results})) == expected
    assert cells(side_by_side(results.items())) == expected


def test_caption_and_label(tmp_path):
    result = side_by_side([model(1)], caption="50% of it")
    text = saved(result, tmp_path / "my models.tex")
    assert r"\caption{50\% of it. MACs are" in text and r"\label{tab:my-models}" in text
    assert r"\label{cost}" in result.latex(label="cost")


def test_names_stay_text():
    result = side_by_side(dict.fromkeys(AWKWARD_NAMES, model(1)), caption=" ".join(AWKWARD_NAMES))
    assert "\x1b" not in result.table() + result.markdown() + result.latex() + result._repr_html_()
    assert r"\*x\* \_y\_" in result.markdown() and "</script>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        ({}, {}, "no results"),
        (model(1), {}, "takes a dict"),
        (measured(1.0), {}, "got a Profile"),
        ({"a": 3}, {}, "got a int for 'a'"),
        (["resnet50"], {}, "no saved .json result"),
        ([model(1)], {"decimals": -1}, "from 0 to 9"),
        ([model(1)], {"unit": "ms"}, "no unit named 'ms'"),
        ([model(1)], {"unit": "GFLOPs", "convention": "macs"}, "but the convention is macs"),
        ([model(1)], {"convention": "mac"}, "no convention named"),
        ([model(1)], {"label": "a}b"}, "cannot be a LaTeX label"),
    ],
)
def test_bad_arguments(results, options, message):
    with pytest.raises(AnalysisError, match=message):
        side_by_side(results, **options)


def test_a_misspelt_option_of_a_method():
    with pytest.raises(AnalysisError, match="no option named 'units'"):
        side_by_side([model(1)]).table(units="G")


@needs_pdflatex
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(tmp_path, packages):
    names = [*AWKWARD_NAMES, "α=0.5 † ≥ µ λ² – “x” …"]
    results = {"e": predicted(2.0), "p": measured(1.0), "i": incomplete(1), "f": ValueError(" ".join(names))}
    results |= {name: model(at + 1) for at, name in enumerate(names)}
    side_by_side(results, memory=True, caption=" ".join(names)).save(tmp_path / "awkward.tex")
    side_by_side([model(n) for n in range(90)]).save(tmp_path / "long.tex")
    body = r"\listoftables\input{awkward}\input{long}"
    done = compile_paper(tmp_path, packages, body)
    assert done.returncode == 0, done.stdout
    assert "Float too large" not in done.stdout and ("graphicx" not in packages or "Overfull" not in done.stdout)
    assert r"\newlabel{tab:long}{{2}" in (tmp_path / "paper.aux").read_text()
