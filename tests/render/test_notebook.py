"""What a real kernel sends to a notebook, and what a browser makes of it."""

import re
import sys
from pathlib import Path

import pytest

from analyzer.measure import Profile
from tests.render.estimate_samples import timed
from tests.render.samples import awkward, stack

ROOT = Path(__file__).parents[2]
FIRST_CELL = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from analyzer import Estimate, Report
from analyzer.measure import Profile
report, awkward = Report.load("report.json"), Report.load("awkward.json")
estimate, profile = Estimate.load("estimate.json"), Profile.load("profile.json")
"""


@pytest.fixture(scope="module")
def results():
    profile = Profile.load(ROOT / "tests" / "files" / "profile_v1.json")
    return {"report": stack(), "awkward": awkward(), "estimate": timed(), "profile": profile}


@pytest.fixture(scope="module")
def cell(results, tmp_path_factory):
    """Runs a cell, and gives its result by MIME type. An error, a warning or anything printed fails the test."""
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    folder = tmp_path_factory.mktemp("notebook")
    for name, result in results.items():
        result.save(folder / f"{name}.json")
    # With no folders to search, the kernel is this Python, and not one that the user has installed.
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), ip="127.0.0.1")
    manager.start_kernel(cwd=folder, extra_arguments=[f"--ipython-dir={folder}"])
    client = manager.client()

    def run(code):
        sent = []
        client.execute_interactive(code, output_hook=sent.append, timeout=120)
        assert [message["content"] for message in sent if message["msg_type"] in ("error", "stream")] == []
        return next((message["content"]["data"] for message in sent if message["msg_type"] == "execute_result"), None)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        run(FIRST_CELL)
        assert run("sys.prefix")["text/plain"] == repr(sys.prefix)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def notebook(*outputs):
    head = '<!DOCTYPE html><meta charset="utf-8"><link rel="icon" href="data:,"><input id="search">'
    return head + "".join(output["text/html"] for output in outputs)


@pytest.mark.parametrize("name", ["report", "estimate", "profile"])
def test_a_console_gets_the_table(cell, results, name):
    assert cell(name)["text/plain"] == cell(f"{name}.table()")["text/plain"] == results[name].table()


def test_a_model_that_a_cell_defines_is_analyzed_without_stray_output(cell):
    cell(
        "import torch, analyzer\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x).relu()\n"
        "model, x = Net(7, 5), torch.ones(3, 7)"
    )
    for call in ["analyze(model, x)", "estimate(model, x, gpu='t4')", "profile(model, x, peak_flops=1, bandwidth=1)"]:
        assert "<iframe" in cell(f"analyzer.{call}")["text/html"]
        assert cell("int(_.to_pandas()['macs'][0])")["text/plain"] == str(3 * 7 * 5)


def test_a_table_keeps_its_lines_and_its_text(cell, results, open_page):
    tab = open_page(notebook(cell("awkward.table()")))
    tab.add_style_tag(content="pre { white-space: pre-wrap; }")  # as notebooks have it
    assert tab.text_content("pre") == results["awkward"].table()
    assert tab.evaluate("getComputedStyle(document.querySelector('pre')).whiteSpace") == "pre"


def test_pages_work_side_by_side(cell, open_page):
    tab = open_page(notebook(*map(cell, ["report", "report", "estimate", "profile"])))
    first, second, estimate, profile = (tab.frame_locator("iframe >> nth=" + str(at)) for at in range(4))
    before = second.locator("#rows .label").all_text_contents()
    first.locator("#search").fill("head")
    assert "head" in first.locator("#rows .label").all_text_contents()[-1]
    assert len(first.locator("#rows .label").all_text_contents()) < len(before)
    assert second.locator("#rows .label").all_text_contents() == before
    assert "redicted" in estimate.locator("#verdict").inner_text()
    assert "20.0 ms" in profile.locator("#tiles").inner_text()
    assert tab.input_value("#search") == "" and tab.locator("pre:visible").count() == 0


def test_the_frame_holds_the_saved_page_whatever_the_names(cell, results, open_page, tmp_path):
    results["awkward"].save(tmp_path / "saved.html")
    tab = open_page(notebook(cell("awkward")))
    assert tab.get_attribute("iframe", "srcdoc") == (tmp_path / "saved.html").read_text(encoding="utf-8")
    assert tab.evaluate("document.querySelector('iframe').contentDocument") is None  # it has an origin of its own


def test_a_viewer_that_removes_frames_shows_the_table(cell, results, open_page):
    tab = open_page(re.sub("<iframe.*</iframe>", "", notebook(cell("awkward")), flags=re.S))
    assert tab.is_visible("pre") and tab.text_content("pre") == results["awkward"].table(width=None)
