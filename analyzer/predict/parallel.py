"""The user's description of how a run is spread over GPUs."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from analyzer.errors import AnalysisError, unknown_name

MOST_GPUS = 2**20
SHARDINGS = ("optimizer", "full")
TOO_FEW_FOR_1F1B = "With fewer micro-batches than stages, torch refuses Schedule1F1B; its ScheduleGPipe is the nearest."
_SPELLINGS = {"none": None, "ddp": None, "zero1": "optimizer", "fsdp": "full", "zero3": "full"}
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]{0,6})?) ?([MGT])(b|bit|bits|B|[Bb]yte|[Bb]ytes)(?:/s|ps)")
_PREFIXES = {"M": 1e6, "G": 1e9, "T": 1e12}
_SLOWEST, _FASTEST = 1e6, 1e14  # bytes/s; outside these, a unit was left out


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How a run is spread over ``data * tensor * pipeline`` GPUs.

    >>> parallel = Parallel(data=16, shard="FSDP", tensor=4, network="200Gb/s")
    >>> parallel.gpus, parallel.shard, parallel.network
    (64, 'full', 25000000000.0)

    The GPUs of a tensor-parallel group are neighbours. Then come the replicas of the data, and last the stages.

    Args:
        data: the replicas, each of which gets a micro-batch of its own.
        shard: what the replicas divide among them. ``None`` is nothing, as in DDP; ``"optimizer"`` its state, as in
            ZeRO-1; and ``"full"`` the weights and gradients too, as with ``fully_shard`` on each block and the root.
        tensor: the GPUs that divide each layer.
        pipeline: the stages that the repeated blocks are divided among, on a 1F1B schedule. Its micro-batches are
            ``Training.accumulate``.
        tensor_plan: how each layer is divided, as for torch's ``parallelize_module``. The default is the plan that a
            model of transformers carries.
        gpus_per_node: those that share the GPU's own links.
        network: each GPU's rate to other nodes, one way: in bytes/s, or as ``"400Gb/s"`` or ``"50GB/s"``.
    """

    data: int = 1
    shard: str | None = None
    tensor: int = 1
    pipeline: int = 1
    tensor_plan: Mapping[str, Any] | None = None
    gpus_per_node: int = 8
    network: float | str = "400Gb/s"  # read back in bytes/s

    def __post_init__(self) -> None:
        for name in ("data", "tensor", "pipeline", "gpus_per_node"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        object.__setattr__(self, "shard", sharding(self.shard))
        object.__setattr__(self, "network", network_rate(self.network))
        if self.gpus > MOST_GPUS:
            raise AnalysisError(f"that is {self.gpus:,} GPUs, over the limit of {MOST_GPUS:,}")
        if self.tensor_plan is not None and not isinstance(self.tensor_plan, Mapping):
            raise AnalysisError(
                f"tensor_plan= maps names of modules to styles, as in {{'layers.*.up': 'colwise'}}; "
                f"it was given a {type(self.tensor_plan).__name__}"
            )

    @property
    def gpus(self) -> int:
        return self.data * self.tensor * self.pipeline


def whole_number(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < 1:
        raise AnalysisError(f"{name}= must be a whole number of 1 or more, not {given!r}")
    return int(given)


def sharding(given: object) -> str | None:
    """One of SHARDINGS or None, from that or from the method's usual name."""
    name = re.sub("[-_ ]", "", str(given).lower())
    if name not in (*SHARDINGS, *_SPELLINGS):
        raise unknown_name("kind of sharding", given, ("none", *SHARDINGS))
    return _SPELLINGS.get(name, name)


def network_rate(given: object) -> float:
    """Bytes/s. Networks are sold in bits and links in bytes, so the letter's case has to say which."""
    rate = float(given) if isinstance(given, numbers.Real) else 0.0
    if isinstance(given, str) and (found := _RATE.fullmatch(given.strip())):
        rate = float(found[1]) * _PREFIXES[found[2]] / (8 if found[3] in ("b", "bit", "bits") else 1)
    if not _SLOWEST <= rate <= _FASTEST:
        raise AnalysisError(f"cannot read the network's rate {given!r}; write it like 400Gb/s (bits) or 50GB/s (bytes)")
    return rate
