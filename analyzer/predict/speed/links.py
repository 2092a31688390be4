"""The time of a collective or a send, from its bytes, its group and where that group lies.

NCCL passes the parts of a tensor around a ring. That takes a latency for each hop, and the bytes that leave each GPU
over the rate of the ring's slowest link.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import Parallel
from handles.collectives import Collective

# As ``python -m benchmarks.prediction.links`` fitted them.
FITTED = {
    "microseconds to start": 6.98,
    "microseconds a hop": 0.893,
    "microseconds a hop between nodes": 16.1,
    "microseconds to fill the ring": 12.5,
    "NVLink": 0.772,  # the share of its rate that is reached, like the next three
    "NVLink, two GPUs": 0.642,
    "NVLink, summing in the switch": 0.945,
    "PCIe": 0.546,
}
# Neither of these was measured. The first is what is left of a network's rate after its protocols. The second is the
# share of the GPU that a collective takes from the kernels beside it: NCCL runs on some 16 of its multiprocessors.
_NETWORK_SHARE = 0.8
CONTENTION = 0.12

_FASTEST_PCIE = 64e9  # bytes/s, one way; a faster link is NVLink
_SUMS_IN_SWITCH = (9, 0)  # from this compute capability on
_PASSES = {"all_reduce": 2}  # around the ring: a reduce-scatter, then an all-gather


class Group(NamedTuple):
    """Where the GPUs of a collective lie."""

    size: int
    nodes: int = 1
    per_node: int = 1  # on the node that has the fewest, whose network cards are all that the group can use there


class Links(NamedTuple):
    rate: float  # bytes/s between two GPUs of a node, one way
    is_assumed: bool  # the GPU's description lacks that rate
    sums_in_switch: bool
    network: float
    gpus_per_node: int
    is_one_node: bool  # the whole job is

    @property
    def is_pcie(self) -> bool:
        return self.rate <= _FASTEST_PCIE

    def group(self, size: int, stride: int = 1) -> Group:
        """The worst placed of the groups whose ranks are ``stride`` apart. The others wait for it."""
        span = size * stride
        if size == 1 or self.is_one_node or self.gpus_per_node % span == 0:
            return Group(size)
        nodes = min(size, max(2, -(-span // self.gpus_per_node)))
        return Group(size, nodes, max(1, math.gcd(span, self.gpus_per_node) // stride))

    def pair(self, low: int, high: int) -> Group:
        """The worst placed of some pairs, whose ranks lie between these two."""
        return Group(2, 1 if low // self.gpus_per_node == high // self.gpus_per_node else 2)

    def traced(self, collective: Collective, stride: int = 1) -> Group:
        """The group of an operator. One of unknown size is taken to be a node."""
        size = collective.group_size or self.gpus_per_node
        group = self.group(size, stride)
        return Group(2, min(group.nodes, 2)) if collective.kind == "send" and size > 1 else group

    def seconds(self, kind: str, nbytes: float, group: Group, constants: Mapping[str, float] = FITTED) -> float:
        """``kind`` and ``nbytes`` are as in a Collective."""
        size, nodes, per_node = group
        if size == 1 or not nbytes:
            return 0.0
        passes = _PASSES.get(kind, 1)
        sent = nbytes if kind in ("send", "broadcast") else passes * nbytes * (size - 1) / size
        local = size if nodes == 1 else -(-size // nodes)
        moving = sent / (self.rate * self._share(kind, local, nodes, constants)) if local > 1 else 0.0
        if nodes > 1:
            # A ring enters a node through all of its cards at once. In an all-to-all each GPU sends for itself.
            crossing = nbytes * (size - per_node) / size**2 if kind == "all_to_all" else sent / per_node
            moving = max(moving, crossing / (self.network * _NETWORK_SHARE))
        near, far = _hops(kind, group)
        latency = constants["microseconds to start"] + passes * (
            near * constants["microseconds a hop"] + far * constants["microseconds a hop between nodes"]
        )
        # A tensor goes in chunks, so that all links work at once. The best size of chunk costs this root.
        return 1e-6 * latency + moving + math.sqrt(moving * 1e-6 * constants["microseconds to fill the ring"])

    def _share(self, kind: str, gpus: int, nodes: int, constants: Mapping[str, float]) -> float:
        if self.is_pcie:  # the pairs are taken to share one way through the host. Real hosts differ widely
            return constants["PCIe"] / (gpus / 2)
        if kind == "all_reduce" and self.sums_in_switch and gpus > 4 and nodes == 1:
            return constants["NVLink, summing in the switch"]
        return constants["NVLink, two GPUs" if gpus == 2 and kind != "send" else "NVLink"]


def _hops(kind: str, group: Group) -> tuple[float, float]:
    """Those of one pass that follow each other: within nodes, and between them."""
    size, nodes, _ = group
    if kind in ("send", "all_to_all"):
        return (1, 0) if nodes == 1 else (0, 1)
    if kind == "all_reduce":  # between nodes it takes a tree
        return size / nodes - 1, math.log2(nodes)
    return size - nodes, nodes - 1


def links_of(gpu: Gpu, parallel: Parallel | None = None) -> Links:
    """Without ``parallel``, those of its defaults, for a job of any size."""
    cluster = parallel or Parallel()
    pcie = 16e9 if gpu.capability < (8, 0) else 32e9 if gpu.capability < (9, 0) else _FASTEST_PCIE  # of its time
    return Links(
        rate=gpu.link_bandwidth or pcie,
        is_assumed=gpu.link_bandwidth is None,
        sums_in_switch=gpu.capability >= _SUMS_IN_SWITCH,
        network=float(cluster.network),
        gpus_per_node=cluster.gpus_per_node,
        is_one_node=parallel is not None and parallel.gpus <= parallel.gpus_per_node,
    )
