"""Estimates of a model that is already sharded, beside torch's allocator in real steps of that same model."""

import gc
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor.experimental import implicit_replication

from analyzer import estimate
from analyzer.trace.scopes.blocks import repeated_blocks
from analyzer.trace.scopes.tree import walk
from benchmarks import loops, ranks
from benchmarks.loops import BF16, Loop, llama
from benchmarks.ranks import FP32, Spread
from benchmarks.test_gpu_memory import MOCK
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu

pytestmark = pytest.mark.filterwarnings("ignore")
# An estimate of the model itself has no pipeline, and does not know how its optimizer is sharded.
SPREADS = {
    name: spread
    for name, spread in ranks.SPREADS.items()
    if spread.pipeline == 1 and spread.shard != "optimizer" and not spread.loop.master_weights
}
SPREADS |= {
    "Llama, tensor 8": Spread(Loop(llama(1, 2048), "adamw"), tensor=8),
    "Llama, inference, tensor 8": Spread(Loop(llama(2, 1024)), tensor=8),
    "Llama, sequence 8": Spread(Loop(llama(1, 4096, FP32), "adamw", BF16), tensor=8),
    "Llama, FSDP 8 x sequence 8, checkpoints": Spread(Loop(llama(2, 2048), "adamw", None, 1, True), 8, "full", 8),
}
SAMPLE = ["Llama, FSDP 8", "Llama, FSDP 64, mixed, checkpoints", "Llama, FSDP 8 x tensor 8, mixed"]


def _divide_sequence(model, mesh):
    """The norms work on parts of the sequence, and the embedding and the head on parts of the vocabulary."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        SequenceParallel,
        parallelize_module,
    )

    parts, whole = Shard(1), Replicate()
    plan = {
        name: ColwiseParallel() if style == "colwise" else RowwiseParallel(output_layouts=parts)
        for name, style in ranks.LLAMA_PLAN.items()
    }
    plan |= {
        "model.layers.0": PrepareModuleInput(
            input_layouts=(whole,), desired_input_layouts=(parts,), use_local_output=True
        ),
        "model.layers.*.*norm": SequenceParallel(),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": parts}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=(parts,), desired_input_layouts=(whole,)),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=parts, output_layouts=whole),
    }
    parallelize_module(model, mesh, plan, src_data_rank=None)


def _prepared(name, mesh):
    """The model as a user would shard it, still on meta, and its inputs."""
    spread = SPREADS[name]
    model, inputs = loops._built(spread.loop)
    tree = walk(model)
    blocks = [tree.objects[index] for index in repeated_blocks(tree)]
    if spread.loop.checkpoint:
        ranks._checkpoint(model, blocks)
    if spread.tensor > 1:
        (_divide_sequence if "sequence" in name else ranks._divide_layers)(model, mesh["tensor"])
    if spread.shard == "full":
        ranks._fully_shard(model, blocks, spread.loop, mesh["data"])
    return model, inputs


def _compare(name, mesh):
    """The estimated peaks, before the first step and after the second, and the real one."""
    spread = SPREADS[name]
    loop, (model, inputs) = spread.loop, _prepared(name, mesh)
    training = spread.training and replace(spread.training, checkpoint=False)  # the model has its own

    def estimated():
        return estimate(model, (), inputs, gpu=MOCK, autocast=loop.autocast, training=training).memory.peak

    is_replicated = spread.shard is None and spread.data > 1
    peaks = [] if is_replicated else [estimated()]
    inputs = ranks._to_gpu(model, inputs)
    if is_replicated:
        model = torch.nn.parallel.DistributedDataParallel(
            model, process_group=mesh["data"].get_group(), init_sync=False
        )
        model.register_comm_hook(None, ranks.noop_hook)  # the fake group's all-reduce gives no result
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = training and ranks._optimizer(spread, weights, mesh["data"])
    for _ in range(2):
        for _ in range(loop.accumulate):
            with nullcontext() if training else torch.no_grad(), loops._autocast(loop):
                loss = loops._loss(model(**inputs)) if training else model(**inputs)
            if training:
                loss.backward()
            del loss
        if training:
            with implicit_replication():  # tensor parallelism alone leaves some weights plain
                optimizer.step()
            model.zero_grad()
    real = torch.cuda.max_memory_allocated()
    return [*peaks, estimated()], real


def measure(names):
    found = []
    for name in names:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() == 0
        torch.cuda.reset_peak_memory_stats()
        with ranks.fake_mesh(SPREADS[name].data, SPREADS[name].tensor) as mesh:
            found.append(_compare(name, mesh))
    return found


@needs_mock_gpu
def test_a_sharded_model_beside_torchs_allocator(request, show):
    names = list(SPREADS) if request.config.getoption("zoo") else SAMPLE
    errors = {}
    for name, (peaks, real) in zip(names, on_mock_gpu(measure, names)):
        errors[name] = [peak / real - 1 for peak in peaks]
        show(f"{name}: {real / 2**20:,.0f} MiB on the mock GPU; {', '.join(f'{e:+.2%}' for e in errors[name])}")
    assert {name: found for name, found in errors.items() if max(map(abs, found)) > 0.05} == {}
