"""The formula for a 1F1B step, beside a simulation of every pass."""

import random
from functools import cache

import pytest

from analyzer.predict.ranks.schedule import StageTime, step_seconds


def simulated(stages, count):
    def order(stage):
        ahead = min(len(stages) - stage, count)
        passes = [("forward", batch) for batch in range(ahead)]
        for batch in range(count):
            passes += [("backward", batch), ("forward", batch + ahead)][: 1 + (batch + ahead < count)]
        return passes

    orders = [order(stage) for stage in range(len(stages))]

    @cache
    def end(stage, place):
        kind, batch = orders[stage][place]
        other = stage + (1 if kind == "backward" else -1)
        arrival = end(other, orders[other].index((kind, batch))) if 0 <= other < len(stages) else 0
        return max(arrival, end(stage, place - 1) if place else 0) + getattr(stages[stage], kind)

    return max(end(stage, 2 * count - 1) + stages[stage].tail for stage in range(len(stages)))


@pytest.mark.parametrize(("stages", "count"), [(1, 5), (4, 1), (4, 3), (4, 4), (4, 5), (7, 1000)])
def test_equal_stages(stages, count):
    assert step_seconds([StageTime(3, 5, 2)] * stages, count) == (count + stages - 1) * (3 + 5) + 2


@pytest.mark.parametrize("slow", range(4))
@pytest.mark.parametrize("count", [1, 2, 4, 5, 16])
def test_one_slow_stage(slow, count):
    stages = [StageTime(2, 4, 1) if index == slow else StageTime(1, 2, 9) for index in range(4)]
    assert step_seconds(stages, count) == pytest.approx(simulated(stages, count), rel=0.03)


def test_stages_that_all_differ():
    draw = random.Random(0)
    for _ in range(200):
        sizes = [draw.uniform(1, 1.3) for _ in range(draw.randint(2, 8))]
        stages, count = [StageTime(size, 2 * size, draw.uniform(0, 3)) for size in sizes], draw.randint(1, 20)
        assert 0.97 <= step_seconds(stages, count) / simulated(stages, count) <= 1 + 1e-9
