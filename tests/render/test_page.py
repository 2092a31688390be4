import re
from dataclasses import replace

import pytest

from analyzer.analysis.counts import Moment
from analyzer.analysis.timings import ModuleTime, Roof, Timings
from analyzer.render.page import page
from analyzer.render.profile_table import ProfileView, profile_text
from analyzer.render.table import count_cell, share_cell
from analyzer.render.text import printable
from analyzer.render.units import format_bytes
from tests.render.samples import AWKWARD_NAMES, awkward, module, report_of, stack


@pytest.fixture
def show(open_page):
    return lambda *args, **options: open_page(page(*args, **options))


def names(tab):
    return tab.locator("#rows .label").all_text_contents()


def column(tab, label):
    at = tab.locator("#head button").all_text_contents().index(label)
    return tab.locator(f"#rows .row > :nth-child({at + 1})").all_text_contents()


def bars(tab, chart):
    return [text.split() for text in tab.locator(f"#{chart} > div").all_inner_texts()]


def point(tab, chart, across, down):
    """The place at a fraction of a chart's width, and so many pixels down."""
    return {"position": {"x": tab.locator(chart).bounding_box()["width"] * across, "y": down}}


def timings_of(report):
    times = tuple(ModuleTime(row.calls, row.calls * (at + 1) / 8, 0.01, 0.01) for at, row in enumerate(report.modules))
    return Timings(times, 18.5, 0.25, Roof(1e8, 1e6, "float32"), "cpu", "x86_64", 10, 3, notes=("it was noisy",))


def test_it_refers_to_nothing_outside():
    assert re.findall(r"https?:|\bsrc=|\bhref=\"(?!data:)|url\(|@import", page(stack())) == []


def test_headline_and_caveats(show):
    tab = show(stack(train=True))
    tiles = [text.split("\n") for text in tab.locator("#tiles .card").all_inner_texts()]
    assert tiles[:2] == [["MACs", "31.000K", "31,000"], ["FLOPs", "62.006K", "62,006"]]
    assert "mylib::scan x2 in 'head'" in tab.inner_text("#caveats")
    assert tab.locator(".badge").all_text_contents() == ["uncalled", "unknown operator"]
    assert column(tab, "Recompute MACs")[0] == "1.000K"


def test_the_table_collapses_sorts_and_searches(show):
    tab = show(stack())
    tab.click("#collapse")
    top = ["Net", "stem", "layers", "spare", "drop", "head"]
    assert names(tab) == top
    for expected in (["layers", "stem", "head", "spare", "drop"], ["spare", "drop", "head", "stem", "layers"], top[1:]):
        tab.click("#head >> text=MACs")
        assert names(tab)[1:] == expected
    tab.get_by_label("Children of layers", exact=True).click()
    tab.get_by_label("Children of layers.1").press("Enter")
    assert list(zip(names(tab), column(tab, "MACs")))[4:8] == [
        ("1", "2.050K"),
        ("up", "1.200K"),
        ("down", "800"),
        ("(own)", "50"),
    ]
    tab.keyboard.press("Enter")
    assert "up" not in names(tab)
    tab.fill("#search", "LINEAR .up")
    assert names(tab) == [f"layers.{n}.up" for n in range(4)]
    assert tab.inner_text("#found") == "4 of 18"


def test_the_icicle_follows_the_metric_and_zooms(show):
    tab = show(stack())
    tab.hover("#icicle", **point(tab, "#icicle", 0.07, 45))
    assert tab.inner_text("#tip").split("\n")[::2] == ["stem", "MACs: 1,000 (10.0%)"]
    tab.click("#metrics >> text=Params")
    tab.click("#icicle", **point(tab, "#icicle", 0.07, 45))  # the stem has only 70 of 2,100 parameters
    assert tab.locator("#trail button").all_text_contents() == ["Net", "layers"]
    assert bars(tab, "categories") == [["matmul", "16.400K", "100%"]]
    tab.click("#trail >> text=Net")
    assert bars(tab, "categories") == [["matmul", "20.000K", ">99.9%"], ["activation", "6", "<0.1%"]]


def test_it_opens_on_the_convention(show):
    assert bars(show(stack(), convention="thop"), "operators")[1] == ["relu", "3", "<0.1%"]


def test_memory_over_the_step(show):
    tab = show(stack(train=True))
    tab.hover("#memory", **point(tab, "#memory", 0.95, 100))
    assert tab.inner_text("#tip").split("\n") == ["stem", "8.3 KiB alive (8,500 B)", "backward"]
    assert tab.inner_text("#left-out").startswith("Left out: gradient accumulation, the optimizer's step")


def test_light_and_dark(show):
    def brightness():
        return int(re.search(r"\d+", tab.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    tab = show(stack())
    tab.emulate_media(color_scheme="dark")
    tab.reload()
    dark = tab.evaluate("$('icicle').toDataURL()")
    assert brightness() < 50
    tab.click("#theme")
    assert brightness() > 200
    assert tab.evaluate("$('icicle').toDataURL()") != dark


def test_integers_past_a_double_are_exact(show):
    tab = show(report_of(module(""), module("a", macs=2**60), module("b", macs=2**60 + 1)))
    tab.check("#exact")
    tab.click("#head >> text=MACs")
    assert column(tab, "MACs") == [f"{n:,}" for n in (2**61 + 1, 2**60 + 1, 2**60)]
    assert tab.get_attribute("#categories > div", "title") == f"matmul: {2**61 + 1:,}"


def test_numbers_read_as_in_the_printed_table(show):
    amounts = [0, 7, 999, 1_000, 1_062_500, 32_000, 999_999_499, 999_999_501, 2**20 - 1, *(7**n for n in range(26))]
    script = "(all) => all.map((n) => [brief(n, 'count'), brief(n, 'bytes'), share(n, 16000)])"
    shown = show(stack()).evaluate(script, list(map(str, amounts)))
    assert [pair[:2] for pair in shown] == [[count_cell(n), format_bytes(n)] for n in amounts]
    assert [cells[2] for cells in shown[:4]] == [share_cell(n, 16_000) for n in amounts[:4]]


def test_names_stay_text(show):
    tab = show(awkward())
    assert names(tab)[1:] == column(tab, "Type")[1:] == list(map(printable, AWKWARD_NAMES))
    assert tab.title().startswith("</title><b>Net_1")
    assert printable(AWKWARD_NAMES[10]) in tab.inner_text("#caveats")
    assert tab.locator("h1 *, #caveats li *").count() == 0


def test_a_model_with_nothing_in_it(show):
    report = report_of(module(""))
    tab = show(replace(report, memory=replace(report.memory, timeline=())), timings_of(report))
    tab.click("#metrics >> text=MACs")
    assert tab.inner_text("#categories") == "None"


@pytest.mark.parametrize("width", [10_000, 100])
def test_ten_thousand_modules_draw_only_what_is_in_sight(show, width):
    modules = [module("")]
    for a in range(10_000 // width):
        modules += [module(f"g{a}"), *(module(f"g{a}.{b}", macs=1 + b % 3) for b in range(width))]
    tab = show(report_of(*modules))
    tab.click("#expand")
    assert len(names(tab)) < 50
    assert tab.evaluate("layOut(1200).length") < 1_200
    tab.evaluate("$('grid').scrollTop = 1e9")
    tab.locator(f"#label-{len(modules) - 1}").wait_for()
    assert names(tab)[-1] == str(width - 1)
    tab.click("#collapse")
    assert names(tab)[-1] == f"g{10_000 // width - 1}"


def test_a_profile_adds_time_and_the_roofline(show):
    report = stack()
    assert "Roofline</h2>" not in page(report)
    tab = show(report, timings_of(report))
    assert tab.locator("#tiles b").first.inner_text() == "18.5 ms"
    assert "it was noisy" in tab.inner_text("#caveats")
    assert bars(tab, "slowest")[0][:3] == ["head", "2.250", "ms"]
    assert column(tab, "Time")[0] == f"{(sum(range(1, 19)) - 3 - 16) / 8:.3f} ms"
    # The stem does 2,006 FLOPs on 96 bytes in 0.25 ms.
    sweep = """() => {
        const seen = new Set();
        for (let offsetX = 0; offsetX < 600; offsetX += 12) for (let offsetY = 0; offsetY < 290; offsetY += 12) {
            $("roofline").onmousemove({ offsetX, offsetY, clientX: 0, clientY: 0 });
            if (!$("tip").hidden) seen.add($("tip").innerText);
        }
        return [...seen];
    }"""
    stem = next(tip for tip in tab.evaluate(sweep) if tip.startswith("stem"))
    assert stem.split("\n")[2:] == ["8.024M FLOP/s at 20.9 FLOPs per byte", "memory-bound, at 38.4% of the roof"]


def test_a_filtered_profile_has_the_shares_of_its_printed_table(show):
    report = stack()
    timings = replace(timings_of(report), kept=(1, 4))  # 2/8 and 5/8 ms, of 152/8
    tab = show(report, timings)
    stem, up, both = (f"{eighths / 152:.1%}" for eighths in (2, 5, 7))
    assert all(share in profile_text(report, timings, ProfileView()) for share in (stem, up, both))
    assert [bar[:4] for bar in bars(tab, "slowest")] == [
        ["layers.0.up", "0.625", "ms", up],
        ["stem", "0.250", "ms", stem],
    ]
    rows = dict(zip(names(tab), zip(column(tab, "Time"), column(tab, "Share"))))
    assert [rows["Net"], rows["stem"], rows["head"]] == [("0.875 ms", both), ("0.250 ms", stem), ("left out", "")]
    assert "0.000 ms" not in column(tab, "Time")
    assert both in tab.inner_text("#tiles") and "filter" in tab.inner_text("#caveats")
    tab.hover("#icicle", **point(tab, "#icicle", 0.1, 45))
    assert tab.inner_text("#tip").endswith(f"0.250 ms ({stem})")
    tab.click("#ranking")
    assert names(tab) == ["layers.0.up", "stem"]
    assert tab.inner_text("#listed").startswith("Every layer that has a time")


def test_a_time_of_zero_is_never_made_up(show):
    report = stack()
    timings = timings_of(report)
    tab = show(report, replace(timings, modules=(*timings.modules[:-1], ModuleTime(1, 0.0001, 0, 0))))
    times = dict(zip(names(tab), column(tab, "Time")))
    assert (times["spare"], times["head"]) == ("not timed", "<0.001 ms")


def test_a_layers_bound_needs_no_hovering(show):
    report = stack()
    tab = show(report, replace(timings_of(report), roof=Roof(3e7, 1e6, "float32")))
    # The ridge is at 30 FLOPs a byte. The stem has 2,006 / 96, the head 1,600 / 48, and a block's own part 100 / 48.
    tab.click("#ranking")
    bounds = dict(zip(names(tab), column(tab, "Bound")))
    assert [bounds[name] for name in ("stem", "head", "layers.0 (own)", "drop")] == ["memory", "compute", "memory", ""]
    assert bars(tab, "slowest")[0][::4] == ["head", "compute"]


def test_the_peaks_phase_needs_no_hovering(show):
    report = stack(train=True)
    memory = replace(
        report.memory, timeline=(*report.memory.timeline, Moment(20_000, 1, "backward")), peak_module="stem"
    )
    assert show(replace(report, memory=memory)).inner_text("#peak").startswith("peak in the backward pass, in stem")


def test_the_icicle_cuts_a_name_only_where_it_stays_distinct(show):
    siblings = ["proj_query", "proj_value", "a_long_one", "b_long_one", "same_x_same", "same_y_same"]
    tab = show(report_of(module(""), *(module(name, macs=1) for name in siblings)))
    cut = tab.evaluate("children[0].map((index) => cutName(index, (text) => text.length <= 5))")
    assert cut == ["…uery", "…alue", "a_lo…", "b_lo…", "", ""]


def test_a_single_pass_has_no_spread():
    report = stack()
    assert "<small>one pass</small>" in page(report, replace(timings_of(report), repeats=1, plain_spread_ms=0.0))


def test_a_profile_has_the_units_and_caveats_of_its_table():
    report = stack()
    text = page(report, replace(timings_of(report), plain_ms=99.0))
    assert "100 MFLOP/s in float32 (given), 1 MB/s (given)" in text
    assert "more than 10% from the plain latency" in text and text.count("mylib::scan x2 in") == 1
