"""One rank's work and traffic, against hand arithmetic; and what is left of the user's model and process."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from analyzer import AnalysisError, Training
from analyzer.estimator import job_for
from analyzer.predict.parallel import Parallel
from analyzer.tensor_parallel import split_across, tensor_sizes
from analyzer.trace import trace
from analyzer.trace.weights.quantized import mark_packed
from handles.packing import Packing
from tests.tensor_parallel.ranks import (
    BATCH,
    BY_SEQUENCE,
    GPU,
    HEAD,
    HEADS,
    IDS,
    INNER,
    KEY_HEADS,
    LAYERS,
    LENGTH,
    PLAIN,
    TOKENS,
    VOCABULARY,
    WIDTH,
    Decoder,
    needs_dtensor,
    rank_of,
)

pytestmark = needs_dtensor

STREAM = TOKENS * WIDTH * 2  # bytes
MATRICES = WIDTH * (2 * HEADS + 2 * KEY_HEADS) * HEAD + 2 * WIDTH * INNER  # of one block
BLOCK_MACS = TOKENS * MATRICES + 2 * BATCH * HEADS * LENGTH * LENGTH * HEAD
HEAD_MACS = TOKENS * WIDTH * VOCABULARY


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, "meta")])
def test_inference(ranks, device):
    model = Decoder().to(device)
    report, sent, _ = rank_of(model, ranks, PLAIN)
    assert report.total("macs") == LAYERS * BLOCK_MACS // ranks + HEAD_MACS
    assert sent == {("forward", "all_reduce", STREAM): 2 * LAYERS}
    assert report.params == sum(weight.numel() for weight in model.parameters())
    whole = 2 * VOCABULARY * WIDTH + LAYERS * 3 * WIDTH  # the embedding, the head, the norms and down's bias
    assert report.memory.params == 2 * (whole + LAYERS * (MATRICES + INNER) // ranks)


def test_each_colwise_layer_sums_its_inputs_gradient():
    report, sent, _ = rank_of(Decoder(), 4, PLAIN, trains=True)
    assert report.total("macs") == 3 * (LAYERS * BLOCK_MACS // 4 + HEAD_MACS)
    assert sent == {("forward", "all_reduce", STREAM): 2 * LAYERS, ("backward", "all_reduce", STREAM): 4 * LAYERS}


def test_sequence_and_loss_parallelism():
    report, sent, _ = rank_of(Decoder(), 4, BY_SEQUENCE, trains=True)
    assert report.total("macs") == 3 * (LAYERS * BLOCK_MACS + HEAD_MACS) // 4
    each_way = [(phase, kind, STREAM) for phase in ("forward", "backward") for kind in ("all_gather", "reduce_scatter")]
    # The loss agrees on each token's largest logit, its sum and its target's.
    assert sent == {**dict.fromkeys(each_way, 2 * LAYERS + 1), ("forward", "all_reduce", TOKENS * 4): 3}


def test_checkpoints_under_autocast():
    sent = rank_of(Decoder().float(), 2, PLAIN, trains=Training(checkpoint=True), autocast="bf16").sent
    # The block's last product is not computed again. The gradients are of float32 inputs.
    assert sent == {
        ("forward", "all_reduce", STREAM): 2 * LAYERS,
        ("recompute", "all_reduce", STREAM): LAYERS,
        ("backward", "all_reduce", 2 * STREAM): 4 * LAYERS,
    }


def test_torchs_styles_and_other_spellings_agree_with_the_names():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    styles = {"colwise": ColwiseParallel(), "rowwise": RowwiseParallel()}
    before = {name: dict(vars(style)) for name, style in styles.items()}
    objects = {pattern: styles[name] for pattern, name in PLAIN.items()}
    short = {pattern.rpartition(".")[2]: f" {name.upper()}" for pattern, name in PLAIN.items()}
    figures = [rank_of(Decoder(), 2, plan) for plan in (PLAIN, objects, short)]
    assert len({(rank.report.total("flops"), rank.report.memory.peak, *rank.sent.items()) for rank in figures}) == 1
    assert {name: vars(style) for name, style in styles.items()} == before


def test_the_first_rank_has_the_larger_part_of_an_odd_vocabulary():
    report = rank_of(Decoder(vocabulary=201), 4, PLAIN | {"head": "colwise_gather_output"}).report
    assert report.total("macs") == LAYERS * BLOCK_MACS // 4 + TOKENS * WIDTH * 51


def test_a_layers_output_may_be_changed_in_place():
    model = nn.Sequential(nn.Linear(6, 20), nn.ReLU(inplace=True), nn.Linear(20, 6), nn.ReLU(inplace=True))
    report = rank_of(model, 4, {"0": "colwise", "2": "rowwise"}, torch.ones(3, 6), trains=True).report
    assert report.total("macs") == (2 + 3) * 3 * 6 * 20 // 4  # the input needs no gradient


def test_a_tied_weight_stays_one():
    report, _, notes = rank_of(Decoder(tied=True), 4, PLAIN | {"head": "colwise_gather_output"})
    assert report.memory.params == 2 * (LAYERS * 3 * WIDTH + (VOCABULARY * WIDTH + LAYERS * (MATRICES + INNER)) // 4)
    assert "embedding is divided too, since it shares its weight with head." in notes


def test_frozen_weights_stay_frozen():
    model = Decoder().requires_grad_(False)
    model.head.requires_grad_()
    assert rank_of(model, 4, BY_SEQUENCE, trains=True).report.memory.gradients == 2 * VOCABULARY * WIDTH // 4


def test_a_quantized_weights_bytes_are_divided():
    layers = nn.Sequential(nn.Linear(64, 256, bias=False), nn.Linear(256, 64, bias=False))
    for layer in layers:
        mark_packed(layer.weight, Packing(nbytes=64 * 256 // 2, numel=64 * 256))
    report = rank_of(layers, 4, {"0": "colwise", "1": "rowwise"}, torch.ones(5, 64)).report
    assert report.memory.params == 2 * 64 * 256 // 2 // 4


def test_a_function_that_reaches_the_model():
    model = Decoder()
    report, sent, _ = rank_of(lambda ids: model(ids) + model(ids), 2, PLAIN)
    assert report.total("macs") == 2 * (LAYERS * BLOCK_MACS // 2 + HEAD_MACS)
    assert sent.total() == 2 * 2 * LAYERS


class Flat(nn.Module):
    """Attention and the feed-forward layers in one module, which finds a head's width from the number of heads."""

    def __init__(self):
        super().__init__()
        self.heads, self.width = 6, 48
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(*sizes) for sizes in ((48, 144), (48, 48), (48, 64), (64, 48))
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3, self.width // self.heads)).permute(3, 0, 2, 1, 4)
        return self.down(self.up(self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))))


def test_heads_matter_only_where_attention_is_divided():
    mlp, attention = {"up": "colwise", "down": "rowwise"}, {"qkv": "colwise", "out": "rowwise"}
    job = job_for(Flat(), x := torch.ones(1, 5, 48), gpu=GPU)
    assert [tensor_sizes(job, plan, 8) for plan in (mlp, attention, mlp | attention)] == [
        [1, 2, 4, 8],
        [1, 2, 3, 6],
        [1, 2],
    ]
    whole, third = (rank_of(Flat(), ranks, attention, x).report.by_operator("flops") for ranks in (1, 3))
    assert 3 * third["softmax"] == whole["softmax"]


def test_what_was_changed_or_left_whole_is_noted():
    notes = rank_of(Decoder(vocabulary=5000), 2, PLAIN).notes
    assert [note.split()[0] for note in notes[:2]] == ["layers.*.attention.n_heads", "layers.*.attention.n_kv_heads"]
    assert "leaves 90% of the parameters whole on every GPU, the largest part in embedding" in notes[2]


def test_inputs_that_are_taken_for_a_part_of_the_sequence_are_noted():
    layers = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6))
    rank = rank_of(layers, 2, {"0": "sequence_parallel", "1": "colwise", "2": "rowwise"}, torch.ones(1, 5, 6))
    assert rank.report.total("macs") == 2 * (2 * 5) * 6 * 4
    assert "one GPU's part of a sequence" in rank.notes[0]
    assert not any("part of a sequence" in note for note in rank_of(Decoder(), 2, BY_SEQUENCE).notes)


def test_an_all_to_all_needs_no_default_group():
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel

    sent = rank_of(nn.Linear(6, 8), 2, {"": ColwiseParallel(output_layouts=Shard(1))}, torch.ones(1, 4, 6)).sent
    assert [kind for _, kind, _ in sent] == ["all_to_all"]


def test_one_split_serves_for_other_inputs():
    with split_across(job_for(Decoder(), IDS, gpu=GPU), Parallel(tensor=2, tensor_plan=PLAIN)) as job:
        graphs = [trace(replace(job, args=(ids,))) for ids in (IDS, IDS[:1], IDS)]
    first, _, again = ([(node.op.name, node.op.outputs) for node in graph.nodes] for graph in graphs)
    assert first == again
    assert [graph.nodes[0].op.outputs[0].shape[0] for graph in graphs] == [BATCH, 1, BATCH]


def state_of(model):
    from torch.distributed.tensor import DTensor

    members = [
        (dict(vars(module)), len(module._forward_pre_hooks), len(module._forward_hooks)) for module in model.modules()
    ]
    weights = [(id(weight), type(weight), weight.sum().item()) for weight in model.parameters()]
    return members, weights, dist.is_initialized(), dict(DTensor._op_dispatcher._custom_op_handlers)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_left_behind(error):
    before = state_of(model := Decoder())
    with (
        pytest.raises(error),
        split_across(job_for(model, IDS, gpu=GPU), Parallel(tensor=2, tensor_plan=BY_SEQUENCE)) as job,
    ):
        name = job.model.head.weight.device_mesh.get_group().group_name
        assert all(weight.is_meta for weight in job.model.parameters())
        trace(job)
        raise error
    assert state_of(model) == before
    with pytest.raises(RuntimeError, match="resolve"):
        dist.distributed_c10d._resolve_process_group(name)


def test_a_live_job_is_neither_used_nor_disturbed():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    alone = rank_of(Decoder(), 4, BY_SEQUENCE, trains=True)
    dist.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    try:
        mesh, world = init_device_mesh("cpu", (4,)), dist.distributed_c10d._world
        layer = parallelize_module(nn.Linear(6, 8), mesh, ColwiseParallel(use_local_output=False), src_data_rank=None)
        with loss_parallel():
            before = state_of(nn.Identity())[2:], world.group_count, dict(world.pg_names)
            inside = rank_of(Decoder(), 4, BY_SEQUENCE, trains=True)
            assert (state_of(nn.Identity())[2:], world.group_count, dict(world.pg_names)) == before
        assert layer(torch.ones(2, 6)).device_mesh.get_local_rank() == 3
    finally:
        dist.destroy_process_group()
    assert (inside.sent, inside.report.memory) == (alone.sent, alone.report.memory)


@pytest.mark.parametrize(
    ("ranks", "plan", "message"),
    [
        (2, None, "Decoder carries no tensor-parallel plan"),
        (8, PLAIN, r"the 12 heads of layers.\*.attention do not divide among 8 GPUs; tensor= can be 2, 4$"),
        (3, PLAIN, "the 4 key-value heads of"),
        (3, {"up": "colwise", "down": "rowwise"}, r"the 160 outputs of layers.\*.mlp.up do not divide"),
        (2, {"layers.*.mlp.upp": "colwise"}, r"matches no module; the nearest are 'layers.\*.mlp.up'"),
        (2, {"up": "colwize"}, "colwize.*colwise"),
        (2, {"up": 1}, "not 'up' to 1"),
        (2, {}, "divides no weight"),
        (2, {"norm1": "sequence_parallel"}, "divides no weight"),
        (2, {"mlp": "colwise"}, "layers.0.mlp cannot be colwise: .* it is a Sequential"),
        (2, {"up": "colwise", "u?": "rowwise"}, "two styles"),
        (2, {"mlp": "grouped_gemm"}, "expert parallelism"),
        (2, {"embedding": "embedding_colwise", "head": "colwise"}, "share a weight"),
        (2, {"up": "colwise"}, "(?s)mlp.down.*one of 2 tensor-parallel ranks"),
        (2, {"down": "rowwise"}, "(?s)mlp.down.*one of 2 tensor-parallel ranks"),
    ],
)
def test_refusals(ranks, plan, message):
    with pytest.raises(AnalysisError, match=message):
        rank_of(Decoder(tied=True), ranks, plan)


def test_sizes():
    job = job_for(Decoder(), IDS, gpu=GPU)
    assert [tensor_sizes(job, *given) for given in ((None, 8), (PLAIN, 8), (PLAIN, 3))] == [[1], [1, 2, 4], [1, 2]]
    with pytest.raises(AnalysisError, match="matches no module"):
        tensor_sizes(job, {"absent": "colwise"}, 8)


def test_a_torch_without_distributed(monkeypatch):
    monkeypatch.setattr(dist, "is_available", lambda: False)
    assert tensor_sizes(job_for(Decoder(), IDS, gpu=GPU), None, 8) == [1]
    with pytest.raises(AnalysisError, match=r"has no torch\.distributed"):
        rank_of(Decoder(), 2, PLAIN)
