"""The worst rank's memory, by hand arithmetic. benchmarks/test_rank_memory.py has it beside real steps."""

import functools
from itertools import product

import pytest
import torch
from torch import nn

from analyzer import Gpu, Parallel, Training
from analyzer.estimator import job_for
from analyzer.predict.loop import loop_memory
from analyzer.predict.ranks.memory import RankMemory
from analyzer.predict.ranks.memory.worst import COMMUNICATOR_BYTES
from analyzer.spreading import one_rank_of, traced_replica
from analyzer.trace.weights.quantized import mark_packed
from handles.packing import Packing

MIB = 2**20
GPU = Gpu("test", "8GiB", capability=9.0, context=300 * MIB)
WIDTH, BLOCKS, WORDS = 256, 4, 384
BLOCK, TABLE = WIDTH * WIDTH * 4, WORDS * WIDTH * 4  # the bytes of a block's weight, and of the embedding or the head
WHOLE = BLOCKS * BLOCK + 2 * TABLE
ADAM, BARE = Training("adamw-fused"), Training(None)
COUNTER = 4  # fused Adam has one for each weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.linear(x).relu_()


class Net(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.order = (0, 1, 2, 3, 1, 0, 0) if form == "revisiting" else range(BLOCKS)
        if form == "tied":
            self.head.weight = self.embedding.weight
        if form == "sharing":
            self.blocks[3].linear.weight = self.blocks[0].linear.weight
        if form in ("frozen", "quantized"):
            self.requires_grad_(False).head.requires_grad_()
        for block in self.blocks if form == "quantized" else ():
            mark_packed(block.linear.weight, Packing(BLOCK // 8, WIDTH * WIDTH))

    def forward(self, ids):
        x = self.embedding(ids)
        for index in self.order:
            x = self.blocks[index](x)
        return self.head(x)


def replica_of(model, inputs, training, parallel, autocast=None, compiled=False):
    with one_rank_of(job_for(model, inputs, gpu=GPU, training=training, autocast=autocast), parallel) as job:
        return traced_replica(job, GPU, compiled)[0]


@functools.cache
def traced(form="plain", rows=1, trains=True, autocast=None, checkpoint=False, compiled=False):
    with torch.device("meta"):
        model, ids = Net(form), torch.ones(rows, dtype=torch.int64)
    training = Training(checkpoint=checkpoint) if trains else None
    model = model.bfloat16() if form == "half" else model
    return replica_of(model, ids, training, Parallel(data=2, shard="full"), autocast, compiled)


def memory(replica, training=ADAM, **parallel):
    return RankMemory(replica).of(training, Parallel(**parallel))


@pytest.mark.parametrize("shard", [None, "optimizer", "full"])
def test_one_gpu_is_the_plain_loop(shard):
    assert memory(traced(), shard=shard) == loop_memory(traced().graph, GPU, ADAM)


def test_replicas_for_inference_share_nothing():
    replica = traced(trains=False)
    assert memory(replica, None, data=8) == loop_memory(replica.graph, GPU, None)


@pytest.mark.parametrize("training", [ADAM, BARE, Training(accumulate=5), Training("adafactor")])
def test_ddp_adds_buckets_as_large_as_the_gradients(training):
    alone, found = memory(traced(rows=64), training), memory(traced(rows=64), training, data=8)
    assert found.peak == alone.peak + WHOLE
    assert dict(found.at_peak)["communication buffers"] == WHOLE
    assert (found.params, found.gradients, found.optimizer) == (WHOLE, WHOLE, alone.optimizer)


def test_ddp_with_master_weights():
    replica, training = traced("half"), Training(master_weights=True)
    assert memory(replica, training, data=2).peak == memory(replica, training).peak + WHOLE // 2


@pytest.mark.parametrize(("ranks", "share", "weights"), [(2, TABLE + 2 * BLOCK, 3), (4, 2 * BLOCK, 2), (512, TABLE, 1)])
def test_zero_1_deals_out_whole_weights(ranks, share, weights):
    found = memory(traced(), data=ranks, shard="optimizer")
    assert (found.params, found.gradients, found.optimizer) == (WHOLE, WHOLE, 2 * share + weights * COUNTER)


@pytest.mark.parametrize(("ranks", "rows"), [(8, 4 * 32 + 2 * 48), (5, 4 * 52 + 2 * 77), (1024, 4 + 2)])
def test_fsdp_pads_the_rows_of_each_shard(ranks, rows):
    found, shards = memory(traced(), data=ranks, shard="full"), rows * WIDTH * 4
    assert (found.params, found.gradients, found.optimizer) == (shards, shards, 2 * shards + 6 * COUNTER)


def test_fsdp_holds_the_root_and_a_block_with_both_their_buffers():
    held = dict(memory(traced(trains=False), None, data=8, shard="full").at_peak)
    # In later calls the root is gathered already, so the buffers are those of two blocks.
    assert (held["gathered weights"], held["communication buffers"]) == (2 * TABLE + BLOCK, 2 * BLOCK)
    held = dict(memory(traced("frozen"), BARE, data=8, shard="full").at_peak)
    assert (held["gathered weights"], held["communication buffers"]) == (2 * TABLE + BLOCK, 2 * TABLE + BLOCK)


@pytest.mark.parametrize(
    ("options", "training"), [({"autocast": torch.bfloat16}, ADAM), ({"form": "half"}, Training(master_weights=True))]
)
def test_mixed_precision_keeps_float32_shards_and_reduces_in_float32(options, training):
    found = memory(traced(**options), training, data=4, shard="full")
    assert (found.params, found.gradients, found.peak_phase) == (WHOLE // 4, WHOLE // 4, "backward")
    # The peak is the root's reduction: its whole gradients in half precision, and their copy in float32.
    held = dict(found.at_peak)
    assert (held["gradients"], held["communication buffers"]) == (TABLE + BLOCKS * BLOCK // 4, 2 * TABLE)


def test_quantized_weights_are_sharded_as_they_are_stored():
    found = memory(traced("quantized"), data=8, shard="full")
    assert (found.params, found.gradients) == ((BLOCKS * BLOCK // 8 + 2 * TABLE) // 8, TABLE // 8)


def test_without_blocks_the_root_is_the_only_group():
    layer, parallel = nn.Linear(WIDTH, WIDTH, bias=False, device="meta"), Parallel(data=4, shard="full")
    replica = replica_of(layer, torch.empty(1, WIDTH, device="meta"), None, parallel)
    held = dict(RankMemory(replica).of(None, parallel).at_peak)
    assert (held["parameters"], held["gathered weights"]) == (BLOCK // 4, BLOCK)


@pytest.mark.parametrize(("accumulate", "in_flight"), [(3, 3), (4, 4), (5, 4), (10**6, 4)])
def test_the_first_stage_holds_a_micro_batch_for_each_stage(accumulate, in_flight):
    ranks, training, parallel = (
        RankMemory(traced(rows=1024)),
        Training(None, accumulate=accumulate),
        Parallel(pipeline=4),
    )
    found = ranks.of(training, parallel)
    assert (ranks.worst_stage(training, parallel), found.params) == (0, TABLE + BLOCK)
    # Each has the embedding's output and the block's.
    assert dict(found.at_peak)["activations"] == in_flight * 2 * 1024 * WIDTH * 4


def test_a_tied_weight_is_at_both_ends():
    for form in ("plain", "tied"):
        found = memory(traced(form), pipeline=4)
        assert (found.params, found.gradients) == (TABLE + BLOCK, TABLE + BLOCK)


def test_inference_runs_the_stages_in_turn():
    ranks, parallel = RankMemory(traced(rows=512, trains=False)), Parallel(pipeline=4)
    assert ranks.worst_stage(None, parallel) == 3
    assert dict(ranks.of(None, parallel).at_peak)["activations"] == 512 * (WIDTH + WORDS) * 4


def test_a_later_stage_holds_what_it_receives():
    with torch.device("meta"):
        model, x = nn.Sequential(Block(), Block()), torch.empty(512, WIDTH)
    replica = replica_of(model, x, None, Parallel(pipeline=2))
    assert dict(memory(replica, None, pipeline=2).at_peak)["activations"] == 2 * 512 * WIDTH * 4


def test_a_generation_divides_its_cache_among_the_stages():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 50}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=4, **sizes)).eval()
    call = {"input_ids": torch.ones(8, 16, dtype=torch.int64), "max_new_tokens": 497, "min_new_tokens": 497}
    replica = traced_replica(job_for(model, (), call, gpu=GPU, method="generate"), GPU, False)[0]
    cache = 4 * 2 * 8 * 512 * 64 * 4  # layers, keys and values, sequences, tokens, width
    alone, divided = memory(replica, None), memory(replica, None, pipeline=2)
    assert (alone.cache, divided.cache, divided.peak_phase) == (cache, cache // 2, "decode")
    assert cache // 2 <= dict(divided.at_peak)["activations"] < 0.75 * cache
    assert memory(replica, None, data=2, shard="full").peak_phase == "decode"


def test_fsdp_in_a_pipeline_keeps_whole_gradients():
    held = dict(memory(traced(), Training(None, accumulate=4), data=8, shard="full", pipeline=2).at_peak)
    assert held["gradients"] >= TABLE + BLOCK and held["parameters"] < (TABLE + 3 * BLOCK) // 7


def test_each_group_of_ranks_has_buffers_outside_the_allocator():
    found = memory(traced(), data=2, pipeline=2)
    assert found.context == GPU.context + 2 * COMMUNICATOR_BYTES
    assert found.reserved >= found.peak + found.context


def test_a_run_far_too_large_still_has_its_figures():
    found = memory(traced(rows=2**22), data=2)
    assert found.reserved == found.peak + found.context > GPU.memory
    assert sum(nbytes for _, nbytes in found.at_peak) == found.peak


@pytest.mark.parametrize(
    "options",
    [
        *({"form": form} for form in ("tied", "sharing", "revisiting", "frozen")),
        *({"form": "revisiting", name: True} for name in ("checkpoint", "compiled")),
        {"form": "tied", "autocast": torch.bfloat16},
        {"form": "revisiting", "trains": False},
    ],
    ids=str,
)
def test_the_figures_agree_for_any_layout(options):
    ranks = RankMemory(traced(rows=8, **options))
    for shard, pipeline, accumulate in product((None, "optimizer", "full"), (1, 2, 4), (1, 7)):
        training = Training(accumulate=accumulate) if options.get("trains", True) else None
        parallel = Parallel(data=3, shard=shard, pipeline=pipeline)
        found = ranks.of(training, parallel)
        assert ranks.figures(training, parallel) == (found.peak, found.reserved)
        assert sum(nbytes for _, nbytes in found.at_peak) == found.peak == max(m.bytes for m in found.timeline)
        assert min(nbytes for _, nbytes in found.at_peak) > 0
