"""The arithmetic, on a clock that only the work moves."""

from itertools import pairwise

import pytest
import torch

from analyzer.measure import rates

META = torch.device("meta")


class Virtual:
    now = 0.0  # ms

    def start(self):
        self.marks = []

    def mark(self):
        self.marks.append(self.now)

    def intervals(self):
        return [stop - start for start, stop in pairwise(self.marks)]

    def spend(self, ms):
        self.now += ms


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(rates, "_random", lambda device, dtype, *shape: torch.empty(shape, dtype=dtype, device=device))
    return Virtual()


def test_the_burst_at_the_start_is_left_out(clock):
    assert rates.sustained_ms(clock, lambda: clock.spend(2 if clock.now < 1000 else 3)) == (3, 1)
    assert 2000 < clock.now < 4000


def test_an_unsteady_run_has_a_spread(clock):
    assert rates.sustained_ms(clock, lambda: clock.spend(150 if 2000 < clock.now < 2150 else 100)) == (100, 1.5)


def test_work_that_takes_no_time_ends(clock):
    assert 0 < rates.sustained_ms(clock, lambda: None)[0] < 1e-6


@pytest.mark.parametrize(
    ("per_second", "room", "side"), [(5e13, 2**33, 8192), (5e13, 3 * 2 * 4096**2, 4096), (1e11, 2**33, 2048)]
)
def test_a_product_is_as_large_as_memory_and_speed_allow(clock, monkeypatch, per_second, room, side):
    def product(left, right, out):
        clock.spend(2 * left.shape[0] * left.shape[1] * right.shape[1] / per_second * 1e3)

    monkeypatch.setattr(torch, "mm", product)
    assert rates.product_rate(clock, META, torch.bfloat16, room) == pytest.approx((per_second, 1, side))
    assert clock.now < 4000


@pytest.mark.parametrize(("room", "size"), [(2**34, 2**30), (2**28, 2**27)])
def test_bytes_read_and_written_both_count(clock, monkeypatch, room, size):
    monkeypatch.setattr(torch, "neg", lambda source, out: clock.spend((source.nbytes + out.nbytes) / 3e11 * 1e3))
    assert rates.memory_rate(clock, META, room) == pytest.approx((3e11, 1, size))


def test_the_hosts_time_leaves_out_the_wait(clock, monkeypatch):
    class Tiny:
        def __add__(self, other):
            clock.spend(0.006)

    monkeypatch.setattr(torch, "ones", lambda *_, **__: Tiny())
    assert rates.launch_microseconds(clock, META, lambda: clock.spend(50)) == pytest.approx(6)
