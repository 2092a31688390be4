"""Skips the tests that need a GPU where there is none. ``scripts/test-gpu`` runs them on a mock one."""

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
