"""Skips the tests that need a GPU where there is none, and keeps the garbage collector quick.

``scripts/test-gpu`` runs the skipped tests on a mock GPU.
"""

import gc
from collections.abc import Iterator

import pytest

from tests.mock_gpu import ON_MOCK


def pytest_runtest_setup(item: pytest.Item) -> None:
    needs_real = item.get_closest_marker("real_gpu")
    if needs_real or item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU" if needs_real else "needs a GPU, or the mock one of scripts/test-gpu")
        if needs_real and ON_MOCK:
            pytest.skip("needs the values or times of a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Iterator[None]:
    """Importing the libraries makes a million objects, and next to no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap() -> None:
    """A full collection skips what earlier files imported and cached, which would take it most of a second."""
    gc.collect()
    gc.freeze()
