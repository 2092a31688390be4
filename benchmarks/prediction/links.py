"""``python -m benchmarks.prediction.links FOLDER`` fits the constants of the links, and checks them."""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analyzer.predict.catalog import GPUS
from analyzer.predict.speed.links import FITTED, Group, links_of
from benchmarks.prediction.runs import rows_of

_SYSTEMS = {"a100_sxm": "a100-80gb", "h100_sxm": "h100", "h200_sxm": "h200", "b200_sxm": "b200", "l40s": "l40s"}
_DGX = {"a100_dgx": "a100-80gb", "h100_dgx": "h100"}
_BRIDGED = {"a100_pairwise_nvlink": "a100-80gb-pcie", "h100_pairwise_nvlink": "h100-pcie"}
_KINDS = {"alltoall": "all_to_all", "send_recv": "send"}
_ROBUST = 0.2  # a larger error in the logarithm counts less than its square
_STEPS = 8


class Timed(NamedTuple):
    gpu: str
    kind: str
    nbytes: int
    group: Group
    seconds: float
    network: float = 0

    @property
    def path(self):
        return "network" if self.group.nodes > 1 else "PCIe" if links_of(GPUS[self.gpu]).is_pcie else "NVLink"

    def ratio(self, constants):
        links = links_of(GPUS[self.gpu])._replace(network=self.network)
        return links.seconds(self.kind, self.nbytes, self.group, constants) / self.seconds


def read_nccl(folder):
    for row in rows_of(folder / "aiconfigurator" / "nccl.csv"):
        kind, group = _KINDS.get(row["op"], row["op"]), Group(int(row["num_gpus"]))
        yield Timed(_SYSTEMS[row["system"]], kind, 2 * int(row["elements"]), group, 1e-3 * float(row["latency_ms"]))


def read_vidur(folder):
    """Its networks' rates are not given, so each series has that at which its largest tensor is right.

    Between nodes, only the latency is therefore fitted. Cards with bridges show PCIe when four of them take part.
    """
    series = {}
    for row in rows_of(folder / "vidur" / "network.csv"):
        size, per_node = int(row["num_workers"]), int(row["devices_per_node"])
        if gpu := _DGX.get(row["node"]) or (per_node == 4 and _BRIDGED.get(row["node"])):
            kind, group = _KINDS.get(row["collective"], row["collective"]), Group(size, size // per_node, per_node)
            timed = Timed(gpu, kind, int(row["bytes"]), group, 1e-3 * float(row["median_ms"]))
            series.setdefault((gpu, kind, group), []).append(timed)
    for rows in series.values():
        largest = max(rows, key=lambda row: row.nbytes)._replace(network=1e9)
        yield from (row._replace(network=1e9 * largest.ratio(FITTED)) for row in rows[::5])


def fit(rows):
    """Gauss-Newton on the logarithms of the constants and of the times."""

    def errors(logarithms):
        constants = dict(zip(FITTED, map(math.exp, logarithms)))
        return np.log([row.ratio(constants) for row in rows])

    point = np.log(list(FITTED.values()))
    for _ in range(_STEPS):
        now = errors(point)
        slopes = np.stack([errors(point + step) - now for step in 1e-4 * np.eye(len(point))], axis=1) / 1e-4
        weights = (1 + (now / _ROBUST) ** 2) ** -0.25
        point -= np.linalg.lstsq(slopes * weights[:, None], now * weights, rcond=1e-6)[0].clip(-0.5, 0.5)
    return dict(zip(FITTED, np.exp(point)))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.prediction.links", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the folders aiconfigurator and vidur")
    folder = parser.parse_args().folder
    rows = [*read_nccl(folder), *read_vidur(folder)]
    for name, value in fit(rows).items():
        print(f'"{name}": {value:.3g},')
    ratios = {}
    for gpu in dict.fromkeys(row.gpu for row in rows):
        constants = fit([row for row in rows if row.gpu != gpu])
        for row in (row for row in rows if row.gpu == gpu):
            ratios.setdefault((row.path, "from 16 MiB" if row.nbytes >= 2**24 else "smaller"), []).append(
                row.ratio(constants)
            )
    for (path, size), found in sorted(ratios.items()):
        low, *_, high = statistics.quantiles([1 / ratio for ratio in found], n=16)
        error = statistics.median(abs(ratio - 1) for ratio in found)
        print(f"{path}, {size}, GPU left out: {len(found)} rows, median error {error:.0%}, {low:.2f}x to {high:.2f}x")


if __name__ == "__main__":
    main()
