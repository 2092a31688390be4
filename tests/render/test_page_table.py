"""The page's table of modules, as a reader uses it: on a phone, by keyboard, copied and printed."""

import html
import shutil
import subprocess
from dataclasses import replace

import pytest

from analyzer.analysis.counts import Tie
from analyzer.render.page import page
from tests.render.samples import module, report_of, stack
from tests.render.test_page import column, names

PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 900}
SHORT, LONG = 40, 400  # blocks: a table that is drawn whole, and one that is drawn as it comes into sight
PRINTED = 140  # blocks: just too many to be drawn whole on a screen
FRAME = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture
def show(open_page):
    return lambda report, screen=DESKTOP: open_page(page(report), screen)


def transformer(blocks):
    """A training step with long names and large figures. The costliest layer comes last."""

    def layer(name, macs):
        return module(name, kind="Conv1D", params=10**7, macs=macs * 10**12, backward=2 * macs * 10**12)

    modules = [module("", kind="Net"), module("transformer_blocks")]
    for n in range(blocks):
        name = f"transformer_blocks.{n}"
        modules += [module(name), layer(f"{name}.attention_c_attn", 3), layer(f"{name}.attention_c_proj", 1)]
    return report_of(*modules, layer("lm_head", 9))


def headings(tab):
    return tab.locator("#head button").all_text_contents()


def scroll(tab, **to):
    tab.evaluate("(to) => $('grid').scrollTo(to)", to)
    tab.evaluate(FRAME)


def copied(tab, act):
    """The text that the page puts on the clipboard, as rows of cells, and its HTML."""
    tab.evaluate("""addEventListener("copy", ({ clipboardData }) => {
        window.copied = ["text/plain", "text/html"].map((type) => clipboardData.getData(type));
    })""")
    act()
    text, markup = tab.evaluate("window.copied")
    return [line.split("\t") for line in text.splitlines()], markup


def test_the_phases_follow_the_chosen_metric_and_name_it(show):
    tab = show(stack(train=True))
    assert headings(tab)[3:8] == ["MACs", "Forward MACs", "Backward MACs", "Recompute MACs", "FLOPs"]
    tab.click("#metrics >> text=FLOPs")
    assert headings(tab)[3:8] == ["MACs", "FLOPs", "Forward FLOPs", "Backward FLOPs", "Recompute FLOPs"]
    assert [column(tab, label)[0] for label in headings(tab)[4:8]] == ["62.006K", "20.006K", "40.000K", "2.000K"]
    tab.click("#metrics >> text=Bytes moved")
    assert column(tab, "Recompute bytes moved")[0] == "48 B"
    tab.click("#metrics >> text=Params")  # parameters have no phases
    assert column(tab, "Backward MACs")[0] == "20.000K"


@pytest.mark.parametrize("screen", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_names_are_whole_and_stay_in_view_beside_the_last_figures(show, screen):
    tab = show(transformer(2), screen)
    tab.check("#exact")
    faults = """() => [...document.querySelectorAll("#rows .label")].filter((label) => {
        const text = new Range(), row = label.closest("tr"), grid = $("grid").getBoundingClientRect();
        text.selectNodeContents(label);
        const [box, cell, last] = [text, row.firstChild, row.lastChild].map((part) => part.getBoundingClientRect());
        return box.left < grid.left || box.right > cell.right || box.bottom > cell.bottom
            || last.left < cell.right || last.right > grid.right + 1;
    }).map((label) => label.textContent)"""
    for layout in ("#tree", "#ranking"):
        tab.click(layout)
        scroll(tab, left=10**6)
        assert tab.evaluate("$('grid').scrollLeft") > 0
        assert tab.evaluate(faults) == []
    assert tab.evaluate("document.documentElement.scrollWidth") == screen["width"]


def test_a_phone_has_the_chosen_figure_next_to_the_names(show):
    tab = show(stack())
    tab.set_viewport_size(PHONE)
    tab.click("#metrics >> text=Params")
    assert headings(tab)[:3] == ["Module", "Params", "Share"]


def test_a_phone_shows_every_digit_of_the_chosen_figure_and_the_heading_in_focus(show):
    tab = show(report_of(module(""), module("attention_output_projection", macs=10**11)), PHONE)
    tab.check("#exact")
    in_view = """(id) => {
        const [cell, name, grid] = [$(id), $("head").firstChild, $("grid")].map((part) => part.getBoundingClientRect());
        return cell.left >= name.right && cell.right <= grid.right;
    }"""
    assert tab.evaluate(in_view, "sort-macs")
    tab.focus("#sort-output")
    for key in ("shape", "type", "params", "flops"):
        tab.keyboard.press("Shift+Tab")
        assert tab.evaluate(in_view, f"sort-{key}")


def test_the_ranking_orders_all_layers_by_their_own_cost(show):
    tab = show(stack())
    tab.click("#ranking")
    ups, downs, blocks = ([f"layers.{n}{part}" for n in range(4)] for part in (".up", ".down", " (own)"))
    assert names(tab) == [*ups, "stem", *downs, "head", *blocks, "spare", "drop"]
    assert column(tab, "Share")[::5] == ["12.0%", "8.0%", "0.5%", "0%"]
    tab.click("#metrics >> text=Params")
    assert names(tab)[:9] == [*ups, *downs, "stem"]
    tab.fill("#search", "down")
    assert (names(tab), tab.inner_text("#found")) == (downs, "4 of 16")


def test_own_rows_are_sorted_with_their_siblings(show):
    tab = show(report_of(module("", macs=5), module("a", macs=1), module("b", macs=9)))
    for expected in (["b", "(own)", "a"], ["a", "(own)", "b"], ["a", "b", "(own)"]):
        tab.click("#sort-macs")
        assert names(tab)[1:] == expected


@pytest.mark.parametrize("blocks", [SHORT, LONG])
def test_a_new_order_starts_at_the_top_and_other_changes_keep_the_place(show, blocks):
    first_in_sight = "table.lines[currentPlace().at].index"
    tab = show(transformer(blocks), PHONE)  # where names wrap, and rows differ in height
    tab.click("#expand")
    for control in ("#sort-share", "#ranking"):
        scroll(tab, top=1500)
        place = tab.evaluate(first_in_sight)
        tab.click("#exact")
        assert tab.evaluate(first_in_sight) == place
        tab.click(control)
        assert tab.evaluate("$('grid').scrollTop") == 0
    assert names(tab)[0] == "lm_head"


@pytest.mark.parametrize("blocks", [SHORT, LONG])
def test_scrolling_keeps_the_focus_and_the_selection(show, blocks):
    tab = show(transformer(blocks))
    tab.click("#expand")
    tab.focus("#label-2")
    tab.evaluate("getSelection().selectAllChildren($('label-3'))")
    for key in ("ArrowDown", "End"):
        before = tab.evaluate("$('grid').scrollTop")
        tab.keyboard.press(key)
        assert any(tab.evaluate(FRAME) or tab.evaluate("$('grid').scrollTop") > before for _ in range(200))
    tab.locator(f"#label-{3 * blocks + 2}").wait_for()
    assert tab.evaluate("[document.activeElement.id, String(getSelection())]") == ["label-2", "attention_c_attn"]
    tab.evaluate("redraw()")  # as a new width or theme does
    assert tab.evaluate("String(getSelection())") == "attention_c_attn"


def test_after_back_the_table_matches_the_controls(show):
    tab = show(stack())
    tab.fill("#search", "stem")
    tab.check("#exact")
    tab.goto("about:blank")
    tab.go_back()
    tab.evaluate(FRAME)
    assert (tab.input_value("#search"), tab.is_checked("#exact")) == ("stem", True)
    assert (names(tab), column(tab, "MACs")) == (["stem"], ["1,000"])


def test_rows_dragged_over_paste_as_a_table(show):
    tab = show(stack())
    tab.locator("#grid").scroll_into_view_if_needed()
    start, end = tab.locator("#label-4").bounding_box(), tab.locator("#rows .row:has(#label-5) td").last.bounding_box()
    tab.mouse.move(start["x"] + 1, start["y"] + 5)
    tab.mouse.down()
    tab.mouse.move(end["x"] + end["width"] - 2, end["y"] + 15, steps=3)
    tab.mouse.up()
    rows, markup = copied(tab, lambda: tab.keyboard.press("ControlOrMeta+c"))
    assert rows == [
        ["layers.0.up", "Linear", "12.0%", "1.200K", "2.400K", "300", "2x3", "24 B"],
        ["layers.0.down", "Linear", "8.0%", "800", "1.600K", "200", "2x3", "24 B"],
    ]
    assert markup.startswith("<table><tr><td>layers.0.up</td><td>Linear</td>")
    tab.evaluate("getSelection().selectAllChildren($('label-4'))")
    assert copied(tab, lambda: tab.keyboard.press("ControlOrMeta+c")) == ([], "")  # the browser copies a single cell


def test_all_rows_are_copied_although_few_are_drawn(show):
    tab = show(transformer(LONG))
    tab.click("#expand")
    rows, _ = copied(tab, lambda: tab.click("#copy"))
    assert (rows[0], len(rows), rows[-1][0]) == (headings(tab), 1 + 3 * LONG + 3, "lm_head")
    tab.keyboard.press("ControlOrMeta+a")
    assert copied(tab, lambda: tab.keyboard.press("ControlOrMeta+c"))[0] == rows
    tab.evaluate("getSelection().setBaseAndExtent($('label-2'), 0, document.querySelector('footer'), 1)")
    assert copied(tab, lambda: tab.keyboard.press("ControlOrMeta+c"))[0] == rows[3:]  # a drag that ran past the end


def test_a_copied_name_is_no_formula_and_no_markup(show):
    tab = show(report_of(module(""), module("=1+1"), module("<b>\t")))
    rows, markup = copied(tab, lambda: tab.click("#copy"))
    assert [row[0] for row in rows[2:]] == ["'=1+1", "<b>\\t"]
    assert "<td>&lt;b&gt;\\t</td>" in markup


def test_the_print_layout_draws_every_row_within_the_width(show):
    tab = show(transformer(PRINTED), {"width": 700, "height": 900})
    tab.click("#expand")
    tab.check("#exact")
    tab.emulate_media(media="print")
    tab.evaluate(FRAME)
    assert len(names(tab)) == 3 * PRINTED + 3
    beyond = tab.evaluate("[$('grid').scrollHeight - $('grid').clientHeight, $('rows').offsetWidth - innerWidth]")
    assert max(beyond) <= 0


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_paper_has_every_row_and_every_column(show, tmp_path):
    tab = show(transformer(PRINTED))
    tab.click("#expand")
    tab.check("#exact")
    tab.click("#theme")
    tab.pdf(path=tmp_path / "page.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "page.pdf", "-"], text=True)
    rows = [line.split() for line in text.splitlines() if "attention_c_proj" in line and "Conv1D" in line]
    assert len(rows) == PRINTED
    assert all(row[-3:] == ["2x3", "24", "B"] for row in rows)
    assert all("Backward" in sheet for sheet in text.split("\f") if "Conv1D" in sheet)
    assert len(names(tab)) < 50 and tab.inner_text("#theme") == "Light"  # the screen is as it was


def test_tied_weights_are_named(show):
    report = report_of(module(""), module("wte", params=5_000), module("head", macs=1), module("biased", params=7))
    tab = show(replace(report, _ties=(Tie("head", "wte", 5_000), Tie("biased", "wte", 5_000))))
    assert column(tab, "Params") == ["5.007K", "5.000K", "tied", "7"]
    assert tab.locator(".badge").all_text_contents() == ["tied weights"] * 2
    assert "head shares 5.000K parameters with wte." in tab.inner_text("#ties")
    assert 'id="ties"' not in page(report)


def test_no_column_or_row_gives_tied_weights_as_zero(show):
    head = module("head", macs=1), module("head.out", macs=1), module("head.act")
    report = report_of(module(""), module("wte", params=50, trainable=20), module("outer"), module("outer.out"), *head)
    tab = show(replace(report, _ties=(Tie("outer.out", "wte", 50), Tie("head", "wte", 50))))
    assert names(tab)[2:] == ["outer", "out", "head", "out", "act", "(own)"]
    assert column(tab, "Params")[2:] == column(tab, "Trainable")[2:] == ["tied", "tied", "tied", "0", "0", "tied"]


def test_it_works_in_a_sandboxed_frame(open_page):
    tab = open_page(f'<iframe sandbox="allow-scripts" width=900 height=720 srcdoc="{html.escape(page(stack()))}">')
    frame = tab.frames[1]
    frame.click("#ranking")
    rows, _ = copied(frame, lambda: frame.click("#copy"))
    assert [row[0] for row in rows[1:]] == names(frame) and names(frame)[0] == "layers.0.up"
