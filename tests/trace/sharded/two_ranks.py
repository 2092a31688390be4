"""A real job of two processes on gloo. Run as a module with a folder, it leaves there what each rank found."""

import json
import os
import sys
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils._python_dispatch import TorchDispatchMode

from analyzer import analyze
from tests.trace.sharded.models import IDS, Decoder, divided, sharded

MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
WAYS = {
    "FSDP": lambda mesh: sharded(Decoder(), mesh),
    "FSDP, mixed, checkpoints": lambda mesh: sharded(Decoder(checkpoints=True), mesh, mp_policy=MIXED),
    "tensor": lambda mesh: divided(Decoder(), mesh),
    "sequence and loss": lambda mesh: divided(Decoder(), mesh, sequence=True, loss=True),
    "DDP": lambda mesh: torch.nn.parallel.DistributedDataParallel(Decoder()),
}


class Observed(TorchDispatchMode):
    """The MACs and the collectives that really run."""

    def __init__(self):
        super().__init__()
        self.macs, self.calls, self.bytes = 0, Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = func(*args, **kwargs or {}), func.name().replace("_", "")
        if name == "aten::mm":
            self.macs += args[0].numel() * args[1].shape[1]
        elif "flashattention" in name:  # two products forward and four backward, of equal size
            self.macs += args[0].numel() * args[1].shape[2] * (4 if "backward" in name else 2)
        for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"):
            if "c10d" in name and kind.replace("_", "") in name:
                tensors = torch.utils._pytree.tree_leaves((args, result))
                self.calls[kind] += 1
                self.bytes[kind] += max(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))
        return result


def figures_of(report):
    calls = Counter()
    for exchange in report.collectives:
        calls[exchange.operator] += exchange.calls
    return {"macs": report.macs, "calls": calls, "bytes": report.by_operator("comm_bytes")}


def train(way, mesh, *, analyses):
    """The losses of four steps, what ran in the last, and what the analyses at each point of the first two gave."""
    torch.manual_seed(0)
    model, losses, reports = WAYS[way](mesh), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)

    def look():
        if analyses and len(losses) < 2:
            reports.append(figures_of(analyze(model, IDS, backward=True)))

    for _ in range(4):
        look()
        with Observed() if len(losses) == 3 else nullcontext() as seen:
            loss = model((IDS + len(losses) + (0 if way in ("tensor", "sequence and loss") else dist.get_rank())) % 28)
            look()
            loss.backward()
        look()
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss.to_local() if isinstance(loss, DTensor) else loss).item())
    return losses, {"macs": seen.macs, "calls": seen.calls, "bytes": seen.bytes}, reports


def run(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    mesh, found = init_device_mesh("cpu", (2,)), {}
    for position, way in enumerate(WAYS):
        with loss_parallel() if "loss" in way else nullcontext():
            losses, real, reports = train(way, mesh, analyses=rank == position % 2)  # first, while caches are cold
            found[way] = {"losses": losses, "real": real, "reports": reports}
            found[way]["undisturbed"] = train(way, mesh, analyses=False)[0]
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
