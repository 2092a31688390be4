"""``estimate`` with a Parallel, and ``plan``. The figures are held to torch and to published runs in benchmarks/."""

import csv
import html
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, Estimate, Gpu, Parallel, Training, estimate, plan
from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import arguments_of
from analyzer.trace.weights.quantized import mark_packed
from handles.packing import Packing
from tests.tensor_parallel.ranks import needs_dtensor

WIDTH, HIDDEN, TOKENS, MIB = 512, 2048, 256, 2**20
STYLES = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        with torch.device("meta"):
            self.embed, self.blocks = nn.Embedding(100, WIDTH), nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, ids):
        return self.blocks(self.embed(ids))


def ids(batch=1):
    return torch.ones(batch, TOKENS, dtype=torch.long)


def card(memory):
    return Gpu(**{**arguments_of(GPUS["a100-80gb"]), "name": "card", "memory": memory, "context": 0})


@pytest.fixture(scope="module")
def plans():
    return plan(Stack(), ids(3), gpu="h100", gpus=4, global_batch=8, tensor_plan=STYLES)


@needs_dtensor
def test_plans_use_every_gpu_and_the_whole_batch_fastest_first(plans):
    assert [found.ms for found in plans] == sorted(found.ms for found in plans)
    for found in plans:
        assert found.parallel.gpus == 4
        assert found.parallel.data * found.micro_batch * found.training.accumulate == 8
        assert found.tokens_per_second == pytest.approx(8 * TOKENS / found.ms * 1e3)
        assert found.days(tokens=1e9) == pytest.approx(1e9 / found.tokens_per_second / 86_400)
    layouts = {(p.parallel.data, p.parallel.tensor, p.parallel.pipeline) for p in plans}
    assert layouts == {(4, 1, 1), (2, 2, 1), (2, 1, 2), (1, 4, 1), (1, 2, 2), (1, 1, 4)}
    assert {p.parallel.shard for p in plans} == {None, "optimizer", "full"}
    assert {bool(p.training.checkpoint) for p in plans} == {False, True}


def assert_same_as_its_estimate(found, **settings):
    rerun = estimate(Stack(), ids(found.micro_batch), parallel=found.parallel, training=found.training, **settings)
    assert rerun.fits and (rerun.memory.peak, rerun.memory.reserved) == found.memory
    assert bool(rerun.time.extrapolated) == found.extrapolated
    assert (rerun.ms, rerun.mfu, rerun.tokens_per_second) == pytest.approx(
        (found.ms, found.mfu, found.tokens_per_second)
    )


@needs_dtensor
def test_a_plan_is_its_estimate(plans):
    kinds = {
        (p.parallel.shard, p.parallel.tensor > 1, p.parallel.pipeline > 1, p.training.checkpoint): p for p in plans
    }
    for found in kinds.values():
        assert_same_as_its_estimate(found, gpu="h100")


@pytest.mark.parametrize("settings", [{"autocast": "bfloat16"}, {"compiled": True}], ids=" ".join)
def test_a_plan_is_its_estimate_in_other_settings(settings):
    found = plan(Stack(), ids(), gpu="h100", gpus=2, global_batch=2, **settings)
    for each in {(p.parallel.shard, p.parallel.pipeline): p for p in found}.values():
        assert_same_as_its_estimate(each, gpu="h100", **settings)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_plan_is_checked_where_its_estimate_is(is_quantized):
    """FSDP was measured on this GPU, and neither a pipeline nor quantized weights were."""
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=2)).bfloat16()
    if is_quantized:
        weight = model.layers[0].mlp.up_proj.weight.requires_grad_(False)
        mark_packed(weight, Packing(weight.numel(), weight.numel()))
    x, settings = torch.ones(1, 4096, dtype=torch.long), {"kwargs": {"use_cache": False}, "gpu": "a100-80gb"}
    found = plan(model, x, gpus=2, global_batch=2, training=Training(checkpoint=True), **settings)
    for each in found:
        rerun = estimate(model, x, parallel=each.parallel, training=each.training, **settings)
        assert each.extrapolated == bool(rerun.time.extrapolated)
    assert all(each.extrapolated for each in found) == is_quantized


@needs_dtensor
def test_the_table_says_which_times_are_checked_and_what_a_job_costs(plans):
    first = replace(plans[0], ms=1000.0, tokens_per_second=1e6, extrapolated=True)
    two = replace(plans, plans=(first, replace(first, ms=1012.0, extrapolated=False)))
    table = two.table(tokens="3.6T", price=2.5)  # 1,000 hours on 4 GPUs
    header, _, *rows = table.split("\n\n")[1].splitlines()
    assert len(header) <= 100 and [row[header.index("Checked") :].split()[0] for row in rows] == ["no", "yes"]
    assert rows[0].endswith(" 10,000") and "is number 2, 1.2% slower" in table
    frame = two.to_pandas(tokens="3.6T", price=2.5)
    assert list(frame["extrapolated"]) == [1, 0] and frame["predicted_cost"][0] == pytest.approx(10_000)
    for options in ({"price": 2}, *({"tokens": 9, "price": price} for price in (0, True, "2", float("nan")))):
        with pytest.raises(AnalysisError, match="price="):
            two.table(**options)


def test_a_plan_on_one_gpu_is_the_plain_estimate():
    assert_same_as_its_estimate(plan(Stack(), ids(), gpu="h100", gpus=1, global_batch=2)[0], gpu="h100")


def test_if_none_fits_the_fewest_gpus_are_given():
    def on(gpus):
        return plan(Stack(depth=32), ids(), gpu=card(1000 * MIB), gpus=gpus, global_batch=16)

    none = on(1)  # weights, gradients and two moments take 4 x 256 MiB
    assert not none and len(on(none.fewest_gpus)) > 0
    assert not on(none.fewest_gpus - 1)
    assert f"The fewest that would do are {none.fewest_gpus}" in none.table()


def test_the_fewest_gpus_may_be_stages_alone_under_autocast():
    """Weights, gradients and moments take 32 MiB a block. A batch of 7 allows only 1 or 7 replicas."""
    settings = {"gpu": card(1000 * MIB), "global_batch": 7, "autocast": "bfloat16"}
    gpus = plan(Stack(depth=32), ids(), gpus=1, **settings).fewest_gpus
    assert gpus < 7 and plan(Stack(depth=32), ids(), gpus=gpus, **settings)


@pytest.mark.parametrize("share", [12, 125])
def test_a_micro_batch_need_not_be_a_power_of_two(share):
    """The host sets the pace of so small a model, so one pass for each step is fastest."""
    model, x = nn.Linear(8, 8), torch.ones(1, 8)
    assert plan(model, x, gpu="h100", gpus=2, global_batch=2 * share)[0].micro_batch == share


@needs_dtensor
def test_a_layout_that_is_slow_only_on_small_batches_is_not_given_up():
    settings = {"tensor_plan": STYLES, "gpus_per_node": 2, "network": "1Gb/s"}
    best = plan(Stack(), ids(), gpu="a100-40gb", gpus=4, global_batch=256, **settings)[0]
    halved = Parallel(data=2, tensor=2, **settings)  # each GPU sends half of the gradients over the slow network
    assert best.ms <= 1.02 * estimate(Stack(), ids(128), gpu="a100-40gb", training=Training(), parallel=halved).ms


def test_without_an_optimizer_no_plan_shards_its_state():
    found = plan(Stack(), ids(), gpu="h100", gpus=2, global_batch=2, training=Training(None))
    assert {p.parallel.shard for p in found} == {None, "full"}


def test_blocks_that_run_again_make_no_pipeline():
    class Recurrent(Stack):
        def forward(self, ids):
            return self.blocks(super().forward(ids))

    with pytest.raises(AnalysisError, match=r"blocks\.0.* runs again after a later block"):
        estimate(Recurrent(), ids(), gpu="h100", parallel=Parallel(pipeline=2))
    found = plan(Recurrent(), ids(), gpu="h100", gpus=2, global_batch=2)
    assert {p.parallel.pipeline for p in found} == {1} and "No pipeline was tried" in found.table()


def test_blocks_that_are_called_with_keywords_are_checkpointed_under_autocast():
    class ByKeyword(Stack):
        def forward(self, ids):
            return self.blocks[1](x=self.blocks[0](x=self.embed(ids)))

    settings = {"gpu": "h100", "autocast": "bfloat16", "training": Training(checkpoint=True)}
    assert estimate(ByKeyword(2), ids(), **settings).memory.peak == estimate(Stack(2), ids(), **settings).memory.peak


def test_no_number_of_gpus_helps_a_layer_that_is_too_large():
    found = plan(Stack(), ids(), gpu=card(16 * MIB), gpus=2, global_batch=4)
    assert (len(found), found.fewest_gpus) == (0, None) and "No number of these GPUs" in found.table()


def test_a_model_without_blocks_has_replicas_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))  # which cannot train on a batch of 1
    found = plan(model, torch.ones(2, 8), gpu="h100", gpus=2, global_batch=8)
    assert {(p.parallel.data, p.micro_batch > 1, p.tokens_per_second) for p in found} == {(2, True, None)}
    assert "no repeated blocks" in found.table()
    sharded = estimate(model, torch.ones(2, 8), gpu="h100", parallel=Parallel(data=2, shard="full"))
    assert "FSDP gathers all the weights at once" in sharded.table()


@needs_dtensor
def test_plans_are_saved_and_pickled(plans, tmp_path):
    for extension in ("csv", "md", "tex"):
        plans.save(tmp_path / f"plans.{extension}", tokens="2T")
    rows = list(csv.DictReader((tmp_path / "plans.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [float(row["predicted_ms"]) for row in rows] == [found.ms for found in plans]
    assert float(rows[0]["predicted_days"]) == plans[0].days(tokens=2e12)
    frame = plans.to_pandas(tokens="2T")
    assert list(frame) == list(rows[0]) and list(frame["predicted_ms"]) == [found.ms for found in plans]
    assert replace(plans, plans=(), smallest=plans[0]).to_pandas().empty
    assert repr(plans.table()) == repr(plans)
    assert html.escape(plans.table(width=None)) in plans._repr_html_()
    assert "Days" in (tmp_path / "plans.md").read_text(encoding="utf-8")
    assert pickle.loads(pickle.dumps(plans)) == plans


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gpus": 0}, "gpus= must be a whole number"),
        ({"gpus": 2**21}, "over the limit"),
        ({"global_batch": 2.5}, "global_batch= must be"),
        ({"training": Training(accumulate=2)}, "follows from the global batch"),
        ({"gpu": Gpu("bare", "24GiB")}, "ranked by their time"),
        ({"gpus": 7, "global_batch": 2}, "cannot be shared"),
    ],
)
def test_a_search_that_makes_no_sense(options, said):
    with pytest.raises(AnalysisError, match=said):
        plan(Stack(), ids(), **{"gpu": "h100", "gpus": 2, "global_batch": 4, **options})


@pytest.fixture(scope="module")
def spread():
    parallel = Parallel(data=4, shard="full", tensor=2, pipeline=2, tensor_plan=STYLES)
    return estimate(Stack(), ids(2), gpu="h100", training=Training(accumulate=3), parallel=parallel)


@needs_dtensor
def test_an_estimate_is_of_the_whole_job(spread):
    assert spread.tokens_per_second == pytest.approx(4 * 3 * 2 * TOKENS / spread.ms * 1e3)
    flops = 4 * 3 * 2 * TOKENS * 4 * 2 * WIDTH * HIDDEN * 2 * 3  # of all replicas and blocks, forward and backward
    assert spread.mfu == pytest.approx(flops / 16 / (spread.ms / 1e3) / spread.gpu.peak_flops["float32"], rel=1e-3)
    assert sum(spread.by_phase().values()) == pytest.approx(spread.ms)
    assert spread.by_phase()["communication"] > 0 < spread.by_phase()["bubble"]
    assert "16 x h100" in spread.table() and "pipeline's bubble" in spread.table()
    assert spread.report.params == 100 * WIDTH + 4 * 2 * WIDTH * HIDDEN
    assert not torch.distributed.is_initialized()


@needs_dtensor
def test_such_an_estimate_is_saved(spread, tmp_path):
    for extension in ("json", "csv", "html", "md", "tex"):
        spread.save(tmp_path / f"e.{extension}")
    assert Estimate.load(tmp_path / "e.json") == spread == pickle.loads(pickle.dumps(spread))


def test_stages_take_turns_in_inference():
    said = estimate(Stack(), ids(), gpu="h100", parallel=Parallel(pipeline=2)).table()
    assert "The stages run in turn" in said and "bubble" not in said


def test_a_stored_estimate_for_many_gpus_still_opens():
    stored = Estimate.load(Path(__file__).parent / "files/samples/estimate-v1-many-gpus.json")
    assert stored.parallel == Parallel(data=4, shard="full", tensor=2, pipeline=2)
    assert stored.tokens_per_second == pytest.approx(4 * 3 * TOKENS / stored.ms * 1e3)
    assert stored.report.total("comm_bytes", phase="forward") == 2 * TOKENS * WIDTH * 4  # an all-reduce for each block
    assert stored.by_phase()["bubble"] > 0


def test_one_gpu_is_one_gpu_however_it_is_said():
    plain = estimate(Stack(), ids(), gpu="h100", training=Training())
    assert estimate(Stack(), ids(), gpu="h100", training=Training(), parallel=Parallel(shard="full")) == plain


@pytest.mark.parametrize(
    ("parallel", "said"),
    [
        (8, "takes a Parallel"),
        (Parallel(pipeline=5), "the model has 4"),
        (Parallel(data=2, shard="optimizer"), "train with one"),
        pytest.param(Parallel(tensor=2), "plan", marks=needs_dtensor),
    ],
)
def test_an_estimate_that_makes_no_sense(parallel, said):
    with pytest.raises(AnalysisError, match=said):
        estimate(Stack(), ids(), gpu="h100", parallel=parallel)


def test_spellings_of_a_parallel():
    usual = Parallel(data=2, shard="optimizer", network=50e9)
    assert usual == Parallel(data=2, shard=" ZeRO-1 ", network="400 Gbps") == replace(usual, network="50GB/s")


@pytest.mark.parametrize(
    "fields",
    [{"data": 0}, {"tensor": True}, {"shard": "zero2"}, {"network": 400}, {"network": "400G"}, {"tensor_plan": []}],
)
def test_a_parallel_that_cannot_be_read(fields):
    with pytest.raises(AnalysisError, match=r"whole number|sharding|network|tensor_plan"):
        Parallel(**fields)
