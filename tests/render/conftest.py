import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DESKTOP = {"width": 1280, "height": 900}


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


@pytest.fixture(scope="module")
def shared_tab(browser):
    """Starting a tab costs more than most tests do, so a file's tests take turns in one."""
    return browser.new_context(viewport=DESKTOP, offline=True).new_page()


@pytest.fixture
def open_page(shared_tab, tmp_path):
    """Opens a page's text offline. A script error, or a request for anything but the file itself, fails the test."""
    tab, faults, path = shared_tab, [], tmp_path / "page.html"
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "request": lambda request: request.url != path.as_uri() and faults.append(request.url),
    }

    def opened(text, screen=DESKTOP):
        path.write_text(text, encoding="utf-8")
        tab.set_viewport_size(screen)
        tab.goto(path.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield opened
    tab.emulate_media(media="null", color_scheme="light")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
