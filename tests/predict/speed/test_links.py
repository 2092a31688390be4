"""The time of a collective. Its error against NCCL's is in benchmarks/prediction/links.py."""

import pytest

from analyzer import Parallel
from analyzer.predict.speed.links import FITTED, Group, links_of
from analyzer.predict.speed.pace import SPREADS, slowest_of
from tests.predict.speed.cards import card

LINK, NETWORK, SIZE = 300e9, 5e9, 6e9
IDEAL = {name: 0 if name.startswith("microseconds") else 1 for name in FITTED}
NODES = links_of(card(link_bandwidth=LINK), Parallel(data=64, network=NETWORK))


@pytest.mark.parametrize(
    ("kind", "group", "seconds"),
    [
        ("all_gather", Group(4), SIZE * 3 / 4 / LINK),
        ("reduce_scatter", Group(8), SIZE * 7 / 8 / LINK),
        ("all_reduce", Group(4), 2 * SIZE * 3 / 4 / LINK),
        ("send", Group(2), SIZE / LINK),
        ("all_reduce", Group(1), 0),
        ("send", Group(2, 2, 1), SIZE / (0.8 * NETWORK)),
        ("all_gather", Group(4, 4, 1), SIZE * 3 / 4 / (0.8 * NETWORK)),
        ("all_gather", Group(32, 4, 8), SIZE * 31 / 32 / (8 * 0.8 * NETWORK)),  # through all eight cards
        ("all_to_all", Group(32, 4, 8), SIZE / 32 * 24 / 32 / (0.8 * NETWORK)),
    ],
)
def test_bytes_over_the_slowest_link(kind, group, seconds):
    assert NODES.seconds(kind, SIZE, group, IDEAL) == pytest.approx(seconds)


def test_a_fast_network_is_held_back_by_the_links_inside_a_node():
    links = NODES._replace(network=100 * LINK)
    assert links.seconds("all_gather", SIZE, Group(16, 2, 8), IDEAL) == pytest.approx(SIZE * 15 / 16 / LINK)


def test_latency_grows_with_the_group():
    hops = IDEAL | {"microseconds a hop": 1, "microseconds a hop between nodes": 10}
    assert NODES.seconds("all_gather", 1, Group(64, 8, 8), hops) == pytest.approx(1e-6 * (56 + 7 * 10), rel=1e-3)
    assert NODES.seconds("all_reduce", 1, Group(64, 8, 8), hops) == pytest.approx(2e-6 * (7 + 3 * 10), rel=1e-3)


@pytest.mark.parametrize(
    ("size", "stride", "group"),
    [
        (8, 1, Group(8)),
        (2, 4, Group(2)),
        (32, 1, Group(32, 4, 8)),
        (8, 4, Group(8, 4, 2)),
        (4, 16, Group(4, 4, 1)),
        (12, 1, Group(12, 2, 4)),
        (3, 1, Group(3, 2, 1)),  # ranks 6, 7 and 8
    ],
)
def test_where_a_group_lies(size, stride, group):
    assert NODES.group(size, stride) == group


def test_any_group_of_a_small_job_is_in_one_node():
    assert links_of(card(), Parallel(data=2, tensor=3)).group(3) == Group(3)


def test_a_gpu_without_a_link_has_the_pcie_of_its_time():
    rates = [links_of(card(capability=capability)).rate for capability in (7.5, 8.6, 12.0)]
    assert rates == [16e9, 32e9, 64e9]


@pytest.mark.parametrize(("gpus", "expected_maximum"), [(1, 0), (2, 0.564), (8, 1.424), (100, 2.508)])
def test_the_slowest_is_the_expected_maximum_of_normal_samples(gpus, expected_maximum):
    assert (slowest_of(gpus, card()) - 1) / SPREADS["up to Ada"] == pytest.approx(expected_maximum, abs=0.03)
