"""A small decoder, and the ways to shard it."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

BATCH, LENGTH, WIDTH, HIDDEN, HEAD, VOCABULARY, LAYERS = 3, 8, 16, 40, 4, 28, 2
TOKENS = BATCH * LENGTH
IDS = torch.arange(TOKENS).view(BATCH, LENGTH)
BLOCK_PARAMS = 2 * WIDTH + 4 * WIDTH * WIDTH + 2 * WIDTH * HIDDEN
END_PARAMS = 2 * VOCABULARY * WIDTH
PARAMS = LAYERS * BLOCK_PARAMS + END_PARAMS
MACS = TOKENS * (LAYERS * (4 * WIDTH * WIDTH + 2 * LENGTH * WIDTH + 2 * WIDTH * HIDDEN) + WIDTH * VOCABULARY)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second = nn.RMSNorm(WIDTH), Attention(), nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Decoder(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.embedding, self.checkpoints = nn.Embedding(VOCABULARY, WIDTH), checkpoints
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def sharded(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def divided(model, mesh, *, sequence=False, loss=False, local_heads=True):
    """Megatron's plan. With ``sequence`` the norms work on parts of the sequence, and with ``loss`` so does that."""
    between = Shard(1) if sequence else Replicate()
    logits = {"output_layouts": Shard(-1), "use_local_output": False} if loss else {"output_layouts": Replicate()}
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.attention": PrepareModuleInput(input_layouts=(between,), desired_input_layouts=(Replicate(),)),
        **{f"blocks.*.attention.{name}": ColwiseParallel(use_local_output=local_heads) for name in "qkv"},
        "blocks.*.attention.out": RowwiseParallel(output_layouts=between),
        "blocks.*.up": ColwiseParallel(input_layouts=between),
        "blocks.*.down": RowwiseParallel(output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, **logits),
    }
    plan |= {f"blocks.*.{name}": SequenceParallel() for name in ("first", "second") if sequence}
    return parallelize_module(model, mesh, plan)


@contextmanager
def fake_job(device="cpu", rank=5):
    """A mesh of two replicas of four ranks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
    try:
        yield init_device_mesh(device, (2, 4), mesh_dim_names=("outer", "inner"))
    finally:
        dist.destroy_process_group()
