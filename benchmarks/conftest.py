import pytest

LINES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--zoo", action="store_true", help="sweep every model of each zoo, and not a sample")
    parser.addoption("--update-baselines", action="store_true", help="store the present counts as the baselines")


@pytest.fixture
def show(request):
    """A function that adds a line to the summary at the end of the run."""
    return request.config.stash.setdefault(LINES, []).append


def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(LINES, []):
        terminalreporter.section("benchmarks")
        for line in lines:
            terminalreporter.write_line(line)
