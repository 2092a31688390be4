import re
from dataclasses import replace

import pytest

from analyzer.analysis.counts import Moment
from analyzer.render.estimate_page import estimate_page
from analyzer.render.estimate_view import EstimateView, Work
from analyzer.render.text import printable
from tests.render.estimate_samples import CARD, GIB, awkward_estimate, fitting, misfit, timed
from tests.render.samples import AWKWARD_NAMES
from tests.render.test_page import bars, column, names

ASKED = EstimateView(work=Work(36 * 10**6, "tokens"), price=3, measured_ms=1000)


@pytest.fixture
def show(open_page):
    return lambda *args: open_page(estimate_page(*args))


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
def test_nothing_leaves_a_phones_screen(open_page, memory):
    estimate = replace(awkward_estimate(), gpu=replace(CARD, name="W" * 60, memory=memory))
    tab = open_page(estimate_page(estimate, ASKED), {"width": 390, "height": 800})
    label = tab.locator("#limit span").bounding_box()
    assert 0 < label["x"] < label["x"] + label["width"] < 390
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


def test_the_time_is_labelled_as_predicted_and_follows_the_module_in_view(show):
    tab = show(timed(), ASKED)
    assert [text.split("\n")[:2] for text in tab.locator("#speeds > div").all_inner_texts()] == [
        ["Predicted time of a step", "800 ms"],
        ["Predicted tokens/s", "5,000"],
        ["Predicted MFU", "50.0%"],
        ["Predicted GPU-hours", "2.00"],
        ["Predicted cost", "6.00"],
        ["MFU of the measured time", "40.0%"],
    ]
    assert tab.inner_text('#metrics [aria-pressed="true"]') == "Predicted time"
    table = list(zip(names(tab), column(tab, "Predicted time"), column(tab, "Predicted bound")))
    assert table[0] == ("Net", "800.0 ms", "compute 86%")
    assert table[-1] == ("(own)", "50.000 ms", "memory")
    assert bars(tab, "time-operators")[0] == ["mm", "425.0", "ms", "53.1%"]
    tab.click("#label-1")
    assert tab.inner_text("#time-of") == "in stem"
    shown = {bar[0]: float(bar[1]) for chart in ("operators", "phases", "bounds") for bar in bars(tab, f"time-{chart}")}
    assert shown == {"linear": 40, "relu": 20, "forward": 40, "recompute": 20, "compute": 40, "memory": 6, "host": 14}


def test_the_phases_follow_the_chosen_metric_and_say_when_they_are_predicted(show):
    tab = show(timed())
    phases = [column(tab, f"Predicted {phase} time")[0] for phase in ("forward", "backward", "recompute", "optimizer")]
    assert phases == [f"{40 + 4 * 60 + 25}.0 ms", f"{4 * 100 - 20 + 45}.0 ms", "20.000 ms", "50.000 ms"]
    tab.click("#ranking")
    assert names(tab)[:3] == ["layers.1.up", "layers.2.up", "layers.3.up"]
    tab.click("#metrics >> text=FLOPs")
    assert list(zip(names(tab), column(tab, "Backward FLOPs")))[:2] == [("stem", "4.000K"), ("layers.0.up", "4.800K")]
    assert "Predicted forward time" not in tab.inner_text("#head")


def test_a_product_has_its_colour_under_a_name_that_the_counts_lack(show):
    product = timed().time.entries[0]._replace(operator="addmm")
    assert "--matmul" in show(timed(entries=(product,))).get_attribute("#time-operators i", "style")


def test_the_roofline_has_each_modules_products(show):
    tab = show(timed(entries=timed().time.entries[:3]))
    sweep = """() => {
        for (let offsetX = 0; offsetX < 600; offsetX += 12) for (let offsetY = 0; offsetY < 290; offsetY += 12) {
            $("roofline").onmousemove({ offsetX, offsetY, clientX: 0, clientY: 0 });
            if (!$("tip").hidden) return $("tip").innerText;
        }
    }"""
    assert tab.evaluate(sweep).split("\n") == [
        "stem",
        "Linear, predicted 40.000 ms",
        "40.000T FLOP/s at 400 FLOPs per byte",
        f"compute-bound, at {40 / 71:.1%} of the roof",
    ]
    assert show(timed(entries=())).inner_text("#time-phases") == "None"
    assert 'id="roofline"' not in estimate_page(fitting())


def test_users_text_stays_text(show):
    estimate = awkward_estimate()
    tab = show(estimate)
    assert printable(estimate.gpu.name) in tab.text_content("#verdict h2")
    assert "autocast to <b>half" in tab.text_content("#verdict")
    assert tab.locator("#remedies td:first-child").all_text_contents() == list(map(printable, AWKWARD_NAMES))
    assert all(printable(name) in tab.text_content("#speed") for name in AWKWARD_NAMES)
    assert tab.locator("#time-operators > div > :first-child").first.text_content() == printable(AWKWARD_NAMES[-1])
    assert tab.locator("#speed p *").count() == 0
    assert tab.locator("#verdict h2 *, #verdict p *, #remedies td *, #remedies p *, #caveats li *").count() == 0
