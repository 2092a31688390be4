import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a page's text offline. A script error, or a request for anything but the file itself, fails the test."""
    context = browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)
    tab, faults, path = context.new_page(), [], tmp_path / "page.html"
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))

    def opened(text):
        path.write_text(text, encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    yield opened
    context.close()
    assert not faults
