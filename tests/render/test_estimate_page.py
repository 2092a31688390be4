import re
from dataclasses import replace

import pytest

from analyzer.analysis.counts import Moment
from analyzer.render.estimate_page import estimate_page
from analyzer.render.text import printable
from tests.render.estimate_samples import CARD, GIB, awkward_estimate, fitting, misfit
from tests.render.samples import AWKWARD_NAMES


@pytest.fixture
def show(open_page):
    return lambda estimate: open_page(estimate_page(estimate))


def rows(tab, table):
    return [text.strip().split("\t") for text in tab.locator(f"{table} tr").all_inner_texts()]


def tip_at(tab, across):
    tab.hover("#memory", position={"x": tab.locator("#memory").bounding_box()["width"] * across, "y": 100})
    return tab.inner_text("#tip").split("\n")


def test_it_refers_to_nothing_outside():
    assert re.findall(r"https?:|\bsrc=|\bhref=\"(?!data:)|url\(|@import", estimate_page(misfit())) == []


def test_it_opens_with_the_verdict_and_keeps_the_counts_apart(show):
    tab = show(misfit())
    headings = tab.locator("h2").all_inner_texts()
    assert headings[0].startswith("Predicted not to fit on my card, by 8 GiB")
    assert headings[1:4] == ["What holds the memory", "Allocated over the loop", "Remedies"]
    assert headings[4].startswith("Counted, not predicted")
    assert rows(tab, "#holders")[2] == ["optimizer state", "12 GiB", "37.5%"]
    assert rows(tab, "#remedies")[1] == ["a fused optimizer", "28 GiB", "no, 4 GiB over"]
    assert tab.locator("#tiles dt").all_inner_texts() == ["MACs", "FLOPs", "Params", "Trainable"]
    assert tab.locator("#rows .label").first.inner_text() == "Net"


@pytest.mark.parametrize(
    ("estimate", "tone", "first", "used", "capacity"),
    [
        (misfit(), "misfit", 12 / 32, 1, 24 / 32),
        (fitting(), "fits", 6 / 24, 8 / 24, 1),
        (replace(fitting(), gpu=replace(CARD, memory="8.25GiB")), "close", 6 / 8.25, 8 / 8.25, 1),
    ],
    ids=["misfit", "fits", "close"],
)
def test_the_bar_is_to_scale(show, estimate, tone, first, used, capacity):
    tab = show(estimate)
    whole = tab.locator("#held").bounding_box()["width"]
    parts = [part.bounding_box()["width"] / whole for part in tab.locator("#held i").all()]
    limit = tab.locator("#limit").bounding_box()["width"] / whole
    assert [parts[0], sum(parts), limit] == pytest.approx([first, used, capacity], abs=0.002)
    assert tab.get_attribute("#verdict", "class") == f"card {tone}"
    assert tab.locator("#remedies").count() == (tone == "misfit")


def test_the_optimizers_step_can_be_seen_after_a_long_pass(show):
    memory = misfit().memory
    timeline = (*[Moment(18 * GIB, 1, "forward")] * 5_000, Moment(30 * GIB, 0, "optimizer"))
    tab = show(replace(misfit(), memory=replace(memory, timeline=timeline)))
    assert tip_at(tab, 0.95) == ["Net", f"30 GiB predicted ({30 * GIB:,} B)", "optimizer"]
    assert tip_at(tab, 0.85)[::2] == ["stem", "forward"]


@pytest.mark.parametrize("memory", ["256MiB", "3.9GiB", "4.1GiB", "80GiB"])
def test_nothing_leaves_a_phones_screen(show, memory):
    tab = show(replace(awkward_estimate(), gpu=replace(CARD, name="W" * 60, memory=memory)))
    tab.set_viewport_size({"width": 390, "height": 800})
    label = tab.locator("#limit span").bounding_box()
    assert 0 < label["x"] < label["x"] + label["width"] < 390
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


def test_users_text_stays_text(show):
    estimate = awkward_estimate()
    tab = show(estimate)
    assert printable(estimate.gpu.name) in tab.text_content("#verdict h2")
    assert "autocast to <b>half" in tab.text_content("#verdict")
    assert tab.locator("#remedies td:first-child").all_text_contents() == list(map(printable, AWKWARD_NAMES))
    assert tab.locator("#verdict h2 *, #verdict p *, #remedies td *, #remedies p *, #caveats li *").count() == 0
