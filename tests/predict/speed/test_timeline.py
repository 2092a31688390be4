"""The host takes 1 us for each unit of issuing, and the GPU 1 us for each 100 kB or 20 MFLOP in halves."""

import pytest

from analyzer.predict.speed.demand import Demand
from analyzer.predict.speed.host import QUEUE_LENGTH
from analyzer.predict.speed.rates import Family
from analyzer.predict.speed.tasks import Task, Work
from analyzer.predict.speed.timeline import finishing_times
from tests.predict.speed.cards import ideal


def task(host, gpu, *, waits=False, overhead=0, launches=1):
    demands = (Demand("any", gpu * 100e3, launches=launches),) if gpu else ()
    return Task(0, "any", "forward", Work(demands, host, waits), overhead)


def ends(tasks, machine=None, **factors):
    return pytest.approx([1e6 * end for end in finishing_times(tasks, machine or ideal(), **factors)])


def busy(machine, *demands):
    return pytest.approx([1e6 * seconds for seconds in machine.busy(demands)])


def half_product(arithmetic, memory, **others):
    return Demand("any", memory * 100e3, padded_flops=arithmetic * 20e6, dtype="float16", **others)


def test_a_kernel_goes_to_the_limit_that_is_larger():
    machine = ideal(overlap=2, start_us=7)
    assert busy(machine, half_product(4, 3)) == [5, 0, 7]
    assert busy(machine, half_product(3, 4, launches=2)) == [0, 5, 2 * 7]
    assert busy(machine, half_product(4, 3), half_product(5, 12)) == [5, 13, 2 * 7]
    assert busy(machine) == [0, 0, 0]


def test_instructions_count_as_compute_only_beside_products():
    machine = ideal(family=Family(per_element=1))  # 10 multiprocessors at 1 GHz
    assert busy(machine, half_product(0, 2, elements=50_000)) == [0, 2 + 5, 0]
    assert busy(machine, half_product(1, 2, elements=50_000)) == [1 + 2 + 5, 0, 0]


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([task(2, 7)] * 3, [2 + 7, 2 + 2 * 7, 2 + 3 * 7]),
        ([task(7, 2)] * 3, [7 + 2, 2 * 7 + 2, 3 * 7 + 2]),
        ([task(1, 50), task(7, 2), task(7, 2)], [1 + 50, 1 + 50 + 2, 1 + 50 + 2 * 2]),
        ([task(1, 50), task(1, 0, waits=True), task(7, 2)], [1 + 50, 1 + 50, 1 + 50 + 7 + 2]),
        ([task(2, 7, overhead=11)], [11 + 2 + 7]),
        ([task(4 * 2, 4 * 7, launches=4)], [2 + 4 * 7]),
        ([task(4 * 7, 4 * 2, launches=4)], [4 * 7 + 2]),
    ],
    ids=["GPU-bound", "host-bound", "ahead", "a wait", "overhead", "launches, GPU-bound", "launches, host-bound"],
)
def test_the_gpu_runs_what_the_host_has_issued(tasks, expected):
    assert ends(tasks) == expected


def test_the_host_gets_no_further_ahead_than_the_queue_is_long():
    long, count = 100 * QUEUE_LENGTH, QUEUE_LENGTH + 5000
    last = finishing_times([task(1, long), *[task(3, 0.001)] * count], ideal())[-1]
    assert 1e6 * last == pytest.approx(1 + long + 3 * (5000 + 1) + 0.001)


def test_either_side_can_be_slower():
    assert ends([task(2, 7)], gpu_factor=3, host_factor=5) == [5 * 2 + 3 * 7]
    assert ends([task(2, 7)], ideal(launch_us=11)) == [11 * 2 + 7]
