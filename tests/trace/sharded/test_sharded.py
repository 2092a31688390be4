import csv
import gc
import inspect
import json
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from analyzer import AnalysisError, Report, Training, analyze, estimate, trace
from analyzer.trace.torch_internals import dtensor
from handles import Op, TensorSpec
from handles.collectives import collective_of
from tests.mock_gpu import needs_modelled_torch
from tests.trace.sharded.models import (
    BLOCK_PARAMS,
    END_PARAMS,
    IDS,
    LAYERS,
    MACS,
    PARAMS,
    TOKENS,
    VOCABULARY,
    WIDTH,
    Decoder,
    divided,
    fake_job,
    sharded,
)

STREAM = 4 * TOKENS * WIDTH  # the bytes of the residual stream
runs_on_a_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="in this torch, FSDP2 itself runs only on a GPU"
)


@pytest.fixture
def mesh():
    with fake_job() as made:
        yield made


def on_meta(**options):
    with torch.device("meta"):
        return Decoder(**options)


def divided_and_sharded(mesh):
    model = divided(on_meta(), mesh["inner"])
    try:
        return sharded(model, mesh["outer"])
    except NotImplementedError as error:  # an older torch's, for rows that do not divide among all the ranks
        pytest.skip(str(error))


def sent(report, phase=None, module=""):
    return report.by_operator("comm_bytes", phase=phase, module=module)


@pytest.mark.parametrize(("make", "device"), [(Decoder, None), (on_meta, "cuda")])
def test_tensor_parallelism(mesh, make, device):
    report = analyze(divided(make(), mesh["inner"]), IDS, backward=True, optimizer="adamw", device=device)
    assert (report.rank, report.world_size, report.params, report.active_params) == (5, 8, PARAMS, PARAMS)
    assert report.by_phase() == {"forward": MACS // 4, "backward": 2 * MACS // 4}
    assert sent(report, "forward") == {"all_reduce": (1 + 2 * LAYERS) * STREAM, "all_gather": 4 * TOKENS * VOCABULARY}
    assert sent(report, "backward") == {"all_reduce": (1 + 2 * LAYERS) * STREAM}
    assert sent(report, module="blocks.1.down") == {"all_reduce": STREAM}
    assert {exchange.group_size for exchange in report.collectives} == {4}
    norms = 2 * LAYERS * WIDTH
    assert report.memory.params == report.memory.optimizer // 2 == 4 * ((PARAMS - norms) // 4 + norms)
    assert (report.unknown_ops, report.notes) == ({}, ())


def test_a_mesh_of_gpus_is_analysed_as_on_cuda_with_its_fused_kernels(monkeypatch):
    # An older torch starts the GPUs' random state as it divides a weight.
    monkeypatch.setattr("torch.distributed.tensor._api.is_rng_supported_mesh", lambda mesh: False, raising=False)
    with fake_job("cuda") as mesh, loss_parallel():
        model = divided(on_meta(), mesh["inner"], sequence=True, loss=True, local_heads=False)
        report = analyze(model, IDS, backward=True)
    assert report.memory.device == "cuda"
    assert report.by_phase() == {"forward": MACS // 4, "backward": 2 * MACS // 4}
    both_ways = dict.fromkeys(("all_gather", "reduce_scatter"), (1 + 2 * LAYERS) * STREAM)
    assert sent(report, "forward") == {**both_ways, "all_reduce": 3 * 4 * TOKENS}  # the loss's maximum and two sums


def test_dropout_leaves_the_shared_random_state_alone():
    from torch.distributed.tensor import _random

    before = _random._rng_tracker
    with fake_job("cuda") as mesh:
        model = nn.Sequential(nn.LayerNorm(6, device="meta"), nn.Dropout())
        parallelize_module(model, mesh["inner"], {"0": SequenceParallel(), "1": SequenceParallel()})
        assert analyze(model, torch.ones(3, 2, 6), backward=True).collectives == ()
    assert _random._rng_tracker is before


def test_an_input_may_be_a_dtensor(mesh):
    class Product(nn.Module):
        def forward(self, a, b):
            return (a @ b).full_tensor()

    a, b = (
        distribute_tensor(torch.ones(size), mesh["inner"], [Shard(dim)]) for size, dim in (((3, 8), 1), ((8, 5), 0))
    )
    report = analyze(Product(), (a, b))
    assert (report.macs, sent(report), report.memory.inputs) == (3 * 2 * 5, {"all_reduce": 4 * 3 * 5}, 4 * (6 + 10))


@pytest.mark.parametrize(("reshards", "gathered_again"), [(False, 0), (True, PARAMS), (None, LAYERS * BLOCK_PARAMS)])
def test_fully_shard(mesh, reshards, gathered_again):
    if inspect.signature(fully_shard).parameters["reshard_after_forward"].default is True:
        if reshards:
            pytest.skip("in this torch, the root never reshards")
        reshards = reshards is None  # which is what True means there
    model = sharded(on_meta(), mesh["inner"], reshard_after_forward=reshards)
    report = analyze(model, IDS, backward=True)
    assert (report.params, report.active_params) == (PARAMS, PARAMS)
    assert report.by_phase() == {"forward": MACS, "backward": 2 * MACS}
    assert sent(report, "forward") == {"all_gather": 4 * PARAMS}
    assert sent(report, "backward").get("all_gather", 0) == 4 * gathered_again
    assert sent(report, module="blocks.0")["reduce_scatter"] == 4 * BLOCK_PARAMS
    assert (report.memory.params, report.memory.gradients, report.memory.buffers) == (PARAMS, PARAMS, 0)
    assert report.unknown_ops == {}


def test_a_prefetch_counts_toward_the_module_that_it_is_for(mesh):
    report = analyze(sharded(on_meta(), mesh["inner"]), IDS, backward=True)
    gathers = {item.module: item.comm_bytes for item in report.collectives if item[1:3] == ("backward", "all_gather")}
    assert gathers == {"blocks.0": 4 * BLOCK_PARAMS, "blocks.1": 4 * BLOCK_PARAMS}


def test_resharding_frees_the_gathered_weights(mesh):
    def peak(layers, reshards):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False, device="meta") for _ in range(layers)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh["inner"], reshard_after_forward=reshards)
        return analyze(model, torch.ones(1, 64)).memory.peak

    assert peak(5, True) - peak(4, True) == 4 * 64 * 64 // 4
    assert peak(5, False) - peak(4, False) == 4 * 64 * 64 // 4 + 4 * 64 * 64


def test_hybrid_sharding_in_mixed_precision(mesh):
    model = sharded(Decoder(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    sums = {}
    for item in analyze(model, IDS, backward=True).collectives:
        sums[item.operator, item.group_size] = sums.get((item.operator, item.group_size), 0) + item.comm_bytes
    gathered = 2 * (2 * PARAMS - END_PARAMS)
    assert sums == {("all_gather", 4): gathered, ("reduce_scatter", 4): 4 * PARAMS, ("all_reduce", 2): 4 * PARAMS // 4}


def test_a_rank_with_fewer_rows_holds_as_much_as_the_others():
    with fake_job(rank=7) as mesh:
        report = analyze(fully_shard(nn.Linear(3, 5, bias=False), mesh=mesh["inner"]), torch.ones(2, 3))
    assert (report.params, report.memory.params, sent(report)) == (5 * 3, 4 * 2 * 3, {"all_gather": 4 * 8 * 3})


def test_both_together_under_an_estimate(mesh):
    model = divided_and_sharded(mesh)
    found = estimate(model, IDS, gpu="h100", training=Training("adamw", checkpoint=True))
    held = 4 * ((PARAMS - 2 * LAYERS * WIDTH) // 4 + 2 * LAYERS * WIDTH) // 2
    held += 4 * WIDTH  # the embedding and the head have 7 rows on two ranks, so each is padded by half a row
    assert (found.report.params, found.report.total(phase="forward")) == (PARAMS, MACS // 4)
    assert (found.memory.params, found.memory.gradients) == (held, held)
    assert sent(found.report, "recompute") == {"all_reduce": LAYERS * STREAM}  # it stops before the last product


@pytest.mark.parametrize(("tensor", "shards", "groups"), [(1, True, 1), (4, True, 2), (4, False, 2)])
def test_an_estimate_is_of_one_replica_and_has_room_for_nccl(mesh, tensor, shards, groups):
    if tensor == 1:
        model = sharded(on_meta(), mesh["outer"])
    else:
        model = divided_and_sharded(mesh) if shards else divided(on_meta(), mesh["inner"])
    found = estimate(model, IDS, gpu="h100")
    assert (found.time.tokens, found.time.gpus) == (TOKENS, tensor)  # which the GPU-hours go by
    assert found.memory.context == found.gpu.context + groups * 2**29
    assert f"{tensor} of the 8 GPUs" in found.notes[-1]


def test_a_generation_asks_the_other_ranks_at_each_step_whether_they_go_on(mesh):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))
    for module in (model.model.layers[0], model):
        fully_shard(module, mesh=mesh["inner"])
    report = analyze(model.generate, IDS[:1], {"max_new_tokens": 40, "do_sample": False})
    assert report.generation.new_tokens == 40
    assert sent(report)["all_reduce"] == 4 * (40 + 1)  # before each token, and after the last
    assert report.by_module("macs")["lm_head"] == 40 * 16 * 40


@pytest.mark.parametrize(("divides", "shards"), [(True, False), (False, True), (True, True)])
def test_active_parameters_are_the_whole_models(mesh, divides, shards):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, stack = nn.Linear(6, 4, bias=False), torch.ones(4, 6, 20)
            self.stack = nn.Parameter(distribute_tensor(stack, mesh["inner"], [Shard(2)]) if divides else stack)

        def forward(self, x):
            stack = self.stack.to_local() if divides else self.stack
            return x.unsqueeze(1) @ stack[self.router(x).topk(1).indices[:, 0]]

    model = fully_shard(Experts(), mesh=mesh["outer"]) if shards else Experts()
    assert analyze(model, torch.ones(3, 6)).active_params == 6 * 4 + 6 * 20


@runs_on_a_cpu
def test_a_function_of_a_sharded_model_and_a_block_of_one(mesh):
    model = sharded(Decoder(), mesh["inner"])
    model(IDS)  # the root keeps its weights gathered after this
    assert analyze(lambda ids: model(ids), IDS).total("comm_bytes") == 4 * PARAMS
    block = analyze(model.blocks[1], torch.ones(1, 2, WIDTH))
    assert (block.params, block.memory.params, block.memory.buffers) == (BLOCK_PARAMS, BLOCK_PARAMS, 0)


def test_distributed_data_parallel(mesh):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5)))
    report, weights, buffers = analyze(model, torch.ones(3, 7), backward=True), 4 * (7 * 5 + 3 * 5), 4 * 2 * 5 + 8
    assert (sent(report, "forward"), sent(report, "backward")) == ({"broadcast": buffers}, {"all_reduce": weights})
    assert (report.rank, report.memory.buffers, report.notes) == (5, buffers + weights, ())
    with model.no_sync():
        assert analyze(model, torch.ones(3, 7), backward=True) == report


def test_ddp_sends_a_flag_for_each_parameter_to_find_the_unused(mesh):
    model = DistributedDataParallel(nn.Linear(7, 5), find_unused_parameters=True)
    assert sent(analyze(model, torch.ones(3, 7), backward=True)) == {"all_reduce": 4 * (7 * 5 + 5) + 4 * 2}


def test_a_synchronised_batch_norm_is_a_batch_norm_with_two_collectives(mesh):
    model, x = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5)), torch.ones(3, 7)
    plain = analyze(model, x, backward=True)
    report = analyze(DistributedDataParallel(model).apply(synchronise), x, backward=True)
    assert report.by_phase("flops") == plain.by_phase("flops")
    assert sent(report, module="module.1") == {"all_gather": 4 * 8 * (2 * 5 + 1), "all_reduce": 4 * 2 * 5}


def synchronise(module):
    """After wrapping, since DDP refuses this layer on the CPU."""
    if isinstance(module, nn.Sequential):
        module[1] = nn.SyncBatchNorm(5)


def test_gradients_that_are_views_of_the_buckets_take_no_room_of_their_own(mesh):
    def peak(**options):
        model = DistributedDataParallel(nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(5))), **options)
        return analyze(model, torch.ones(1, 64), backward=True).memory.peak // (4 * 64 * 64)

    assert (peak(), peak(gradient_as_bucket_view=True)) == (5 + 5 + 5, 5 + 5 + 1)


@runs_on_a_cpu
def test_a_step_between_two_micro_batches_is_a_whole_one(mesh):
    model = sharded(Decoder(), mesh["inner"])
    before = analyze(model, IDS, backward=True, optimizer="adamw")
    model.set_requires_gradient_sync(False)
    model(IDS).backward()
    assert analyze(model, IDS, backward=True, optimizer="adamw") == before


@pytest.mark.parametrize("branches", [False, True])
def test_a_models_own_collectives_are_not_run(mesh, branches):
    class Gathering(nn.Linear):
        def forward(self, x):
            parts = [torch.empty(3, 5) for _ in range(8)]
            dist.all_gather(parts, super().forward(x))
            dist.barrier()
            return torch.cat(parts) if not branches or parts[2].isfinite().all() else x

    report = analyze(Gathering(7, 5), torch.ones(3, 7))
    assert (sent(report), report.modules[0].output_shapes) == ({"all_gather": 4 * 8 * 3 * 5}, ((8 * 3, 5),))
    assert "params counts only this rank's part" in report.table(width=None)
    assert any("Nothing was sent" in note for note in report.notes) == branches


@pytest.mark.parametrize("spread", [sharded, divided, lambda model, mesh: DistributedDataParallel(model)])
def test_an_analysis_keeps_nothing_of_the_model_alive(mesh, spread):
    model = spread(Decoder(), mesh["inner"])
    model.register_buffer("table", torch.ones(3))
    analyze(model, IDS, backward=True, device="cuda")
    alive = weakref.ref(model.table.untyped_storage())
    del model
    gc.collect()
    assert alive() is None


def test_a_gradient_that_is_a_view_is_not_added_to_in_place():
    """So a weight that is tied has three gradients for a moment, which under FSDP is often the peak."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model[1].weight = model[0].weight
    assert analyze(model, torch.ones(1, 64), backward=True, device="cuda").memory.peak // (4 * 64 * 64) == 1 + 3


def test_what_is_refused(mesh):
    class Branching(nn.Linear):
        def forward(self, x):
            return x if super().forward(x).sum() > 0 else x @ x.T

    with pytest.raises(AnalysisError, match="one rank of a sharded model cannot have them"):
        analyze(fully_shard(Branching(4, 4), mesh=mesh["inner"]), torch.ones(3, 4))
    with pytest.raises(AnalysisError, match=r"FullyShardedDataParallel.*Only fully_shard"):
        analyze(FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu")), torch.ones(3, 4))
    offloaded = fully_shard(nn.Linear(4, 4), mesh=mesh["inner"], offload_policy=CPUOffloadPolicy(pin_memory=False))
    with pytest.raises(AnalysisError, match="CPUOffloadPolicy"):
        estimate(offloaded, torch.ones(3, 4), gpu="h100")
    assert analyze(offloaded, torch.ones(3, 4), backward=True, device="cpu").total(phase="forward") == 3 * 4 * 4


def test_every_rendering_and_the_file(mesh, tmp_path):
    report = analyze(sharded(on_meta(), mesh["inner"]), IDS, backward=True)
    for extension in ("csv", "md", "tex", "html", "json"):
        report.save(path := tmp_path / f"report.{extension}")
        text = path.read_text(encoding="utf-8")
        assert extension == "json" or ("rank 5 of 8" in text and "among 4 ranks" in text)
    first = next(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    assert (int(first["forward_comm_bytes"]), int(first["comm_bytes"])) == (4 * PARAMS, 4 * (3 * PARAMS - END_PARAMS))
    assert "reduce_scatter" in report.table(by="operator").split("MACs =")[0]
    for copy in (Report.load(path), pickle.loads(pickle.dumps(report))):
        assert (copy, copy.table(), copy.collectives) == (report, report.table(), report.collectives)
    data = json.loads(path.read_text())
    next(item for item in data["operators"] if "comm_bytes" in item)["comm_bytes"] += 1
    path.write_text(json.dumps(data))
    with pytest.raises(AnalysisError, match="comm_bytes"):
        Report.load(path)


def test_a_plain_model_in_a_job_has_no_rank(mesh):
    report = analyze(nn.Linear(7, 5), torch.ones(3, 7))
    assert (report.rank, report.total("comm_bytes"), "rank" in report.table()) == (None, 0, False)


PART, WHOLE = TensorSpec((2, 3), "float16"), TensorSpec((8, 3), "float16")


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("c10d::_allgather_base_", {"output_tensor": WHOLE, "input_tensor": PART}, "all_gather"),
        ("c10d::reduce_scatter_", {"output_tensors": (PART,), "input_tensors": ((PART,) * 4,)}, "reduce_scatter"),
        ("c10d::gather_", {"output_tensors": (), "input_tensors": (PART,)}, "all_gather"),
        ("_c10d_functional::all_reduce_", {"input": WHOLE}, "all_reduce"),
        ("_dtensor::shard_dim_alltoall", {"input": WHOLE}, "all_to_all"),
    ],
)
def test_a_collectives_bytes_are_its_whole_tensors(name, arguments, kind):
    assert collective_of(Op(name, args={**arguments, "group_size": 4})) == (kind, 2 * 8 * 3, 4)


@needs_modelled_torch
def test_each_function_that_is_replaced_is_there():
    """One that is absent is passed over, as it must be for another torch."""
    places = [*dtensor.planning_functions(), *dtensor.shared_randomness(), *dtensor.mesh_device_types()]
    assert len(places) == 12
    assert [name for owner, name in places if not hasattr(owner, name)] == []


def test_the_tracer_imports_none_of_torchs_packages_for_sharding():
    """They take a second to load, which a plain analysis must not pay."""
    sources = (path.read_text(encoding="utf-8") for path in Path(trace.__file__).parent.rglob("*.py"))
    assert not [text for text in sources if re.search(r"^(from|import) torch\.distributed\.", text, re.MULTILINE)]


def test_a_shard_that_is_a_slice_of_the_whole_weight_costs_its_own_rows(mesh):
    layer = divided(Decoder(), mesh["inner"]).head
    layer.weight = nn.Parameter(DTensor.from_local(torch.ones(VOCABULARY, WIDTH)[7:14], mesh["inner"], [Shard(0)]))
    assert analyze(layer, torch.ones(2, WIDTH)).memory.params == 4 * 7 * WIDTH
