"""GPUs that wait for each other go at the pace of the slowest.

Under a long load each runs at the clock that its power limit and its cooling allow, and no two are alike.
"""

from __future__ import annotations

from statistics import NormalDist

from analyzer.predict.gpu import Gpu

# The standard deviation of the time that one product takes on the GPUs of a cluster, as a share of that time.
# They were chosen with whole steps in view, near what ``python -m benchmarks.prediction.many`` fits. Those steps were
# all on eight GPUs or more, so these also hold whatever else makes a long run slower than a timed kernel.
SPREADS = {"up to Ada": 0.06, "from Hopper on": 0.12}


def generation_of(gpu: Gpu) -> str:
    return "from Hopper on" if gpu.capability >= (9, 0) else "up to Ada"


def slowest_of(gpus: int, gpu: Gpu) -> float:
    """The factor on the time of a product on tensor cores. It is 1 for one GPU."""
    expected_maximum = NormalDist().inv_cdf((gpus - 0.375) / (gpus + 0.25))  # Blom's approximation
    return 1 + SPREADS[generation_of(gpu)] * expected_maximum
