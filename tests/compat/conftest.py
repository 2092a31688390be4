import inspect
from functools import partial

import pytest
from rich.console import Console

from tests.nets import torchscript


@pytest.fixture
def mmengine(monkeypatch):
    """mmengine.analysis, drawing on a wide console without colour."""
    analysis = pytest.importorskip("mmengine.analysis")
    wide = partial(Console, width=1000, height=25, color_system=None, legacy_windows=False)
    monkeypatch.setattr(analysis.print_helper, "Console", wide)
    monkeypatch.setattr(analysis.complexity_analysis, "Console", wide)
    return analysis


@pytest.fixture
def fvcore(monkeypatch):
    """fvcore.nn. It asks for its indentation by a global that newer releases of tabulate ignore."""
    torchscript("script")  # which fvcore needs to be imported
    module = pytest.importorskip("fvcore.nn")
    tabulate = pytest.importorskip("tabulate")
    if "preserve_whitespace" in inspect.signature(tabulate.tabulate).parameters:
        monkeypatch.setattr(tabulate, "tabulate", partial(tabulate.tabulate, preserve_whitespace=True))
    return module
