"""The options that spread a run over many GPUs."""

from __future__ import annotations

import argparse
from typing import Any

from analyzer.cli.options import flag, reader
from analyzer.cli.shapes import parse_whole
from analyzer.errors import AnalysisError
from analyzer.predict.parallel import Parallel, network_rate, sharding

_SIZES = {"dp": "data", "tp": "tensor", "pp": "pipeline"}  # each option with its field of a Parallel
_CLUSTER = {"gpus_per_node": "gpus_per_node", "network": "network", "tp_plan": "tensor_plan"}
OPTIONS = (*_SIZES, "shard", *_CLUSTER)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many GPUs (--batch is then one replica's micro-batch)")
    add = group.add_argument
    add("--dp", type=reader(parse_whole), metavar="N", help="data parallelism: the replicas")
    described = "what the replicas divide: none (DDP, the default), optimizer (ZeRO-1) or full (FSDP)"
    add("--shard", type=reader(lambda text: sharding(text) or "none"), metavar="WHAT", help=described)
    add("--tp", type=reader(parse_whole), metavar="N", help="tensor parallelism: the GPUs that divide each layer")
    described = "a 1F1B pipeline: its stages; its micro-batches are --accumulate"
    add("--pp", type=reader(parse_whole), metavar="N", help=described)
    add_cluster_arguments(group)


def add_cluster_arguments(group: Any) -> None:
    add = group.add_argument
    described = "how layers are divided, such as 'blocks.*.up=colwise,blocks.*.down=rowwise' (default: the model's own)"
    add("--tp-plan", action="extend", type=reader(_parse_styles), metavar="NAME=STYLE,...", help=described)
    add("--gpus-per-node", type=reader(parse_whole), metavar="N", help="default: 8")
    described = "each GPU's rate to other nodes, such as 200Gb/s or 25GB/s (default: 400Gb/s)"
    add("--network", type=reader(network_rate), metavar="RATE", help=described)


def cluster_of(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of ``plan``, and of a Parallel, that were given."""
    given = {field: value for option, field in _CLUSTER.items() if (value := getattr(args, option)) is not None}
    return given | ({"tensor_plan": dict(args.tp_plan)} if args.tp_plan else {})


def parallel_of(args: argparse.Namespace) -> Parallel | None:
    """None for one GPU, and for a command without these options."""
    given = [option for option in OPTIONS if getattr(args, option, None) is not None]
    if not given or "dp" not in args:
        return None
    if not _SIZES.keys() & given:
        raise AnalysisError(f"{flag(given[0])} is for many GPUs; add --dp, --tp or --pp")
    for option, size in (("shard", "dp"), ("tp_plan", "tp")):
        if option in given and size not in given:
            raise AnalysisError(f"{flag(option)} needs {flag(size)} N")
    sizes: dict[str, Any] = {field: getattr(args, option) or 1 for option, field in _SIZES.items()}
    return Parallel(**sizes, shard=args.shard, **cluster_of(args))


def _parse_styles(text: str) -> list[tuple[str, str]]:
    pairs = [part.partition("=") for part in text.strip().removesuffix(",").split(",")]
    if not all(name.strip() and style.strip() for name, _, style in pairs):
        raise AnalysisError(f"cannot read {text!r}; write it like blocks.*.up=colwise,blocks.*.down=rowwise")
    return [(name.strip(), style.strip()) for name, _, style in pairs]
