"""The time of a step on many GPUs. Its error against real clusters is in benchmarks/prediction/many.py."""

import functools
import math
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from analyzer import Parallel, Training, estimate
from analyzer.estimator import job_for
from analyzer.predict.ranks.timing import RankTime
from analyzer.predict.speed import pace
from analyzer.predict.speed.links import CONTENTION, Group, links_of
from analyzer.spreading import one_rank_of, traced_replica
from tests.nets import dense
from tests.predict.speed.cards import card, halves
from tests.tensor_parallel.ranks import needs_dtensor
from tests.trace.sharded.models import fake_job

WIDTH, HIDDEN, ROWS, BLOCKS = 1024, 16384, 4096, 4
WEIGHT = 2 * WIDTH * HIDDEN  # bytes, more than a bucket of DDP
STREAM = 2 * ROWS * WIDTH
GPU = card(link_bandwidth=100e9, launch_us=1)
SLOW = {"gpus_per_node": 1, "network": 20e6}  # so that the kernels' time is next to nothing
PLAN = {"*.up": "colwise", "*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = dense(WIDTH, HIDDEN), dense(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Sequential):
    def __init__(self):
        with torch.device("meta"):
            super().__init__(*(Block().half() for _ in range(BLOCKS)))


@functools.cache
def replica(trains=True, tensor=1, compiled=False, gpu=GPU):
    job = job_for(Stack(), halves(ROWS, WIDTH), gpu=gpu, training=Training() if trains else None)
    with one_rank_of(job, Parallel(tensor=tensor, tensor_plan=PLAN)) as job:
        return traced_replica(job, gpu, compiled)[0]


@pytest.fixture(autouse=True)
def alike(monkeypatch):
    monkeypatch.setitem(pace.SPREADS, "up to Ada", 0)


def time_of(training, *, compiled=False, gpu=GPU, **parallel):
    return RankTime(replica(training is not None, parallel.get("tensor", 1), compiled, gpu)).of(
        training, Parallel(**parallel)
    )


def ms_in(time, phase, bound="ms"):
    """By operator."""
    sums = Counter()
    for entry in time.entries:
        sums[entry.operator] += getattr(entry, bound) if entry.phase == phase else 0
    return +sums


def waited(time):
    return ms_in(time, "communication", "waiting_ms")


def link_ms(kind, nbytes, group, **cluster):
    return 1e3 * links_of(GPU, Parallel(**cluster)).seconds(kind, nbytes, group)


@pytest.mark.parametrize("training", [None, Training(accumulate=3, master_weights=True)])
def test_one_gpu_is_as_without_parallel(training):
    assert time_of(training, shard="full") == estimate(Stack(), halves(ROWS, WIDTH), gpu=GPU, training=training).time


@pytest.mark.parametrize("shard", [None, "optimizer", "full"])
@pytest.mark.parametrize("pipeline", [1, 3])
@pytest.mark.parametrize("training", [None, Training(None), Training(accumulate=5)])
def test_the_quick_figures_are_those_of_the_entries(training, pipeline, shard):
    timer, parallel = RankTime(replica(training is not None)), Parallel(data=6, shard=shard, pipeline=pipeline)
    time, passes = timer.of(training, parallel), training.accumulate if training else 1
    assert timer.ms(training, parallel) == pytest.approx(time.ms, rel=1e-9)
    assert timer.mfu(training, parallel) == pytest.approx(time.model_flops / time.peak_flops / time.ms * 1e3)
    assert time.ms_range[0] < time.ms < time.ms_range[1]
    products = 3 * 2 * BLOCKS - 1 if training else 2 * BLOCKS  # the input has no gradient
    assert time.model_flops == 2 * passes * products * ROWS * WIDTH * HIDDEN // pipeline
    assert time.samples == 6 * passes * ROWS


def test_replicas_without_training_exchange_nothing():
    assert time_of(None, data=16, **SLOW).entries == time_of(None).entries


def test_ddp_adds_only_its_communication():
    training = Training(accumulate=4)
    time = time_of(training, data=4)
    assert time.ms - ms_in(time, "communication").total() == pytest.approx(time_of(training).ms, rel=1e-3)


def test_ddp_hides_all_buckets_but_the_last():
    bucket = link_ms("all_reduce", WEIGHT, Group(4))
    hidden = (2 * BLOCKS - 1) * bucket
    assert waited(time_of(Training(), data=4)) == {"all_reduce": pytest.approx(bucket + CONTENTION * hidden)}


@pytest.mark.parametrize("accumulate", [1, 7])
def test_ddp_reduces_once_a_step(accumulate):
    whole = 2 * BLOCKS * link_ms("all_reduce", WEIGHT, Group(4, 4), **SLOW)
    assert waited(time_of(Training(accumulate=accumulate), data=4, **SLOW)).total() == pytest.approx(whole, rel=0.02)


def test_zero_has_a_share_of_the_optimizer_and_gathers_the_weights():
    ddp, zero = (time_of(Training(), data=4, shard=shard) for shard in (None, "optimizer"))
    assert ms_in(zero, "optimizer").total() == pytest.approx(ms_in(ddp, "optimizer").total() / 4, rel=0.01)
    assert waited(zero)["all_gather"] == pytest.approx(link_ms("all_gather", 2 * BLOCKS * WEIGHT, Group(4)))


@pytest.mark.parametrize(("master_weights", "widening"), [(False, 1), (True, 2)])
def test_fsdp_gathers_twice_and_reduces_once_in_every_micro_batch(master_weights, widening):
    time = time_of(Training(accumulate=3, master_weights=master_weights), data=4, shard="full", **SLOW)
    block = link_ms("all_gather", 2 * WEIGHT, Group(4, 4), **SLOW)
    assert waited(time).total() == pytest.approx(3 * BLOCKS * (2 + widening) * block, rel=0.02)


def test_fsdp_waits_only_for_the_first_gather_of_a_pass():
    block = link_ms("all_gather", 2 * WEIGHT, Group(4))
    assert waited(time_of(None, data=4, shard="full")) == {
        "all_gather": pytest.approx(block + CONTENTION * (BLOCKS - 1) * block)
    }


def test_fsdp_in_a_pipeline_gathers_once_in_a_micro_batch_and_reduces_once_in_a_step():
    exchanges = waited(time_of(Training(accumulate=5), data=4, shard="full", pipeline=2, **SLOW))
    stage = BLOCKS / 2 * link_ms("all_gather", 2 * WEIGHT, Group(4, 4), **SLOW)
    assert exchanges["all_gather"] == pytest.approx((1 + 5) * stage, rel=0.02)
    assert exchanges["reduce_scatter"] == pytest.approx(stage, rel=0.02)


@pytest.mark.parametrize("count", [1, 8, 10**6])
def test_the_bubble(count):
    time = time_of(Training(None, accumulate=count), pipeline=4)
    # The first stage has five products and the others six, and the step goes at their pace.
    share = 1 - count * (5 + 3 * 6) / 4 / (5 + 2 * 6 + count * 6)
    assert ms_in(time, "bubble").total() / time.ms == pytest.approx(share, abs=0.015)


def test_sends_cross_nodes_where_the_stages_do():
    near, far = (link_ms("send", STREAM, Group(2, nodes)) for nodes in (1, 2))
    time = time_of(None, pipeline=4, gpus_per_node=2)
    assert waited(time) == {"send": pytest.approx(2 * near + far)}
    assert time.ms == pytest.approx(time_of(None).ms + 2 * near + far)


@needs_dtensor
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("gpus_per_node", "group"), [(8, Group(4)), (2, Group(4, 2, 2))])
def test_tensor_parallelism_is_not_overlapped(compiled, gpus_per_node, group):
    each = link_ms("all_reduce", STREAM, group)
    for data in (1, 2):
        time = time_of(None, tensor=4, data=data, shard="full", gpus_per_node=gpus_per_node, compiled=compiled)
        assert waited(time)["all_reduce"] == pytest.approx(BLOCKS * each)


def test_the_slowest_gpu_sets_the_pace_only_of_those_that_wait_for_it(monkeypatch):
    alone = ms_in(time_of(Training(), data=8), "forward", "compute_ms").total()
    served = time_of(None, data=8).ms
    monkeypatch.setitem(pace.SPREADS, "up to Ada", 0.1)
    together = ms_in(time_of(Training(), data=8), "forward", "compute_ms").total()
    assert together / alone == pytest.approx(1 + 0.1 * 1.424, abs=0.01)
    assert time_of(None, data=8).ms == served


@pytest.mark.parametrize(
    ("options", "clause"),
    [
        ({"data": 2, "gpu": card()}, "PCIe at 32 GB/s is assumed"),
        ({"data": 2, "gpu": card(link_bandwidth=32e9)}, "over PCIe differ"),
        ({"data": 2, **SLOW}, "communication between nodes"),
        ({"data": 1024}, "more than 512 GPUs"),
        ({"pipeline": 2}, "pipelines"),
        ({"data": 2}, "DDP and ZeRO-1"),
        ({"data": 2, "shard": "optimizer"}, "DDP and ZeRO-1"),
    ],
)
def test_what_was_not_measured_is_said(options, clause):
    assert clause in " ".join(time_of(Training(), **options).extrapolated)
    assert clause not in " ".join(time_of(Training(), data=2, shard="full").extrapolated)


@pytest.mark.parametrize("link", [100e9, 1e9, 50e6])
def test_a_model_that_is_sharded_already_takes_as_long(link):
    gpu, model = card(link_bandwidth=link, launch_us=1), Stack()
    with fake_job() as mesh:
        for module in (*model, model):
            fully_shard(module, mesh=mesh["inner"])
        traced = estimate(model, halves(ROWS, WIDTH), gpu=gpu, training=Training()).time
    derived = time_of(Training(), data=4, shard="full", gpu=gpu)
    assert traced.ms == pytest.approx(derived.ms, rel=0.06)
    assert math.isclose(waited(traced).total(), waited(derived).total(), rel_tol=0.15, abs_tol=0.01 * derived.ms)


@needs_dtensor
@pytest.mark.parametrize("compiled", [False, True])
def test_generation_exchanges_in_the_prefill_and_in_every_step(compiled):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 1000}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2)).half().eval()
    parallel = Parallel(tensor=2, tensor_plan={"[qkv]_proj": "colwise", "o_proj": "rowwise"}, **SLOW)
    options = {"method": "generate", "gpu": GPU, "compiled": compiled, "parallel": parallel}
    time = estimate(model, torch.ones(3, 50, dtype=torch.int64), {"max_new_tokens": 9}, **options).time
    prefill, step = (2 * link_ms("all_reduce", 2 * 3 * tokens * 256, Group(2, 2), **SLOW) for tokens in (50, 1))
    assert waited(time) == {"all_reduce": pytest.approx(prefill + 8 * step)}
    assert prefill < time.first_token_ms < prefill + 2
    assert time.tokens == 3 * 9
