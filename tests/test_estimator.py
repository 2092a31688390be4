"""``estimate`` and ``largest_batch``. The figures are held to torch's allocator in benchmarks/test_gpu_memory.py."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from analyzer import AnalysisError, Estimate, Gpu, Training, analyze, estimate, largest_batch
from analyzer.errors import AnalysisWarning
from analyzer.trace import Job
from analyzer.trace.scopes.blocks import chosen_blocks, repeated_blocks
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu
from tests.nets import Net, dense

MIB = 2**20
WIDTH, LAYERS = 2048, 6
WEIGHTS = LAYERS * 2 * WIDTH * WIDTH * 4  # bytes
WORKSPACE = 8 * MIB + 128 * 1024  # cuBLAS's, in each thread


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = dense(WIDTH, WIDTH), dense(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def stack(device="meta"):
    with torch.device(device):
        return nn.Sequential(*(Block() for _ in range(LAYERS)))


def rows(batch, length=1024, device="meta"):
    return torch.empty(batch, length, WIDTH, device=device)


def card(mib):
    return Gpu("card", mib * MIB, context=0)


def test_inference_holds_the_weights_the_input_and_a_blocks_activations():
    found = estimate(stack(), rows(2), gpu="a100-40gb")
    # The input, the block's own input, and two results inside the block.
    assert found.memory.peak == WEIGHTS + 4 * 16 * MIB + WORKSPACE
    assert (found.fits, found.remedies, found.notes, found.training) == (True, (), (), None)
    assert found.report == analyze(stack(), rows(2), device="cuda")


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd-momentum", 3), ("adamw-fused", 4), ("adamw", 5)])
def test_a_small_batch_peaks_with_the_weights_their_gradients_and_the_optimizer(optimizer, copies):
    memory = estimate(stack(), rows(1, 1), gpu="a100-40gb", training=Training(optimizer)).memory
    assert memory.peak == pytest.approx(copies * WEIGHTS + 2 * WORKSPACE, abs=MIB)


def test_accumulation_holds_the_gradients_through_the_forward_pass():
    once, twice = (estimate(stack(), rows(16), gpu="h100", training=Training(None, accumulate=n)) for n in (1, 2))
    assert twice.memory.peak - once.memory.peak == pytest.approx(WEIGHTS, abs=2 * WIDTH * WIDTH * 4)


@pytest.mark.parametrize("chosen", [True, Block, "Block", [str(index) for index in range(LAYERS)]])
def test_checkpointing_keeps_only_the_blocks_inputs(chosen):
    model = stack()
    found = estimate(model, rows(4), gpu="h100", training=Training(checkpoint=chosen))
    assert (found.memory.saved, found.training.checkpoint) == ((LAYERS - 1) * 32 * MIB, ("Block",))
    assert found.report.total(phase="recompute") == LAYERS * 4 * 1024 * WIDTH * WIDTH  # the last product is not needed
    assert "forward" not in vars(model[0])


def test_checkpointing_turns_a_language_models_cache_off_in_the_copy_alone():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config), torch.ones(2, 8, dtype=torch.int64)
    found = estimate(model, ids, {"labels": ids, "use_cache": True}, gpu="l4", training=Training(checkpoint=True))
    assert (found.training.checkpoint, config.use_cache) == (("GPT2Block",), True)
    assert found.report.total(phase="recompute") > 0


@pytest.mark.parametrize(
    ("name", "kinds", "count"),
    [
        ("resnet18", {"BasicBlock"}, 8),
        ("convnext_tiny", {"CNBlock"}, 18),
        ("vit_b_16", {"EncoderBlock"}, 12),
        ("efficientnet_b0", {"MBConv"}, 16),
    ],
)
def test_repeated_blocks(name, kinds, count):
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        tree = Job(torchvision.models.get_model(name), (), {}).tree
    blocks = [tree.objects[index] for index in repeated_blocks(tree)]
    assert ({type(block).__name__ for block in blocks}, len(blocks)) == (kinds, count)


def test_a_checkpoint_keeps_a_list_as_it_was_given():
    def grow(m, x):
        features = [x]
        for block in m.blocks:
            features.append(block(features))
        return features[-1]

    def block(width):
        return Net(lambda m, features: m.layer(torch.cat(features, 1)).tanh(), layer=dense(width, 3))

    model = Net(grow, blocks=nn.ModuleList([block(3), block(6)]))
    found = estimate(model, torch.ones(2, 3), gpu="t4", training=Training(checkpoint=True))
    assert found.report.total(phase="recompute") == 2 * (3 + 6) * 3


def test_experts_are_no_blocks_and_a_list_stands_for_its_members():
    def layer():
        return Net(None, experts=nn.ModuleList(Block() for _ in range(3)))

    with torch.device("meta"):
        tree = Job(nn.ModuleDict({"layers": nn.ModuleList([layer(), layer()])}), (), {}).tree
    assert [tree.names[index] for index in repeated_blocks(tree)] == ["layers.0", "layers.1"]
    assert chosen_blocks(tree, ["layers"]) == repeated_blocks(tree)


@pytest.mark.parametrize("spelling", [torch.bfloat16, "bfloat16", "BF16"])
def test_autocast_keeps_a_half_copy_of_the_weights(spelling):
    found = estimate(stack(), rows(1, 1), gpu="a100-40gb", autocast=spelling)
    assert found.memory.peak == pytest.approx(1.5 * WEIGHTS + WORKSPACE, abs=MIB)
    assert found.autocast == "bfloat16"


def test_the_gpu_decides_whether_attention_is_fused():
    model = Net(lambda m, x: nn.functional.scaled_dot_product_attention(x, x, x))
    x = torch.empty(1, 8, 4096, 64, dtype=torch.bfloat16, device="meta")
    scores = 8 * 4096 * 4096 * 4
    old, new = (estimate(model, x, gpu=name) for name in ("t4", "l4"))
    assert new.memory.peak < scores < old.memory.peak
    assert (len(old.notes), new.notes) == (2, ())


def test_each_remedy_has_the_figure_of_the_run_with_it():
    gpu, model = card(2600), stack()
    found = estimate(model, rows(16), gpu=gpu, training=Training())
    applied = {
        "activation checkpointing": estimate(model, rows(16), gpu=gpu, training=Training(checkpoint=True)),
        "micro-batches of 1 (1x1024x2048)": estimate(model, rows(1), gpu=gpu, training=Training(accumulate=16)),
        "bfloat16 autocast": estimate(model, rows(16), gpu=gpu, training=Training(), autocast=torch.bfloat16),
    }
    assert not found.fits
    assert {remedy.change: remedy[1:] for remedy in found.remedies if remedy.change in applied} == {
        change: (run.memory.peak, run.memory.reserved, run.fits) for change, run in applied.items()
    }
    assert any(remedy.fits for remedy in found.remedies)


def test_remedies_for_inference():
    found = estimate(stack(), rows(2), gpu=card(180))
    halved = estimate(stack().bfloat16(), rows(2).bfloat16(), gpu=card(180))
    assert found.remedies == (("bfloat16 weights", halved.memory.peak, halved.memory.reserved, True),)


def test_where_no_remedy_is_enough_the_nearest_is_shown():
    [remedy] = estimate(stack(), rows(2), gpu=card(100), training=Training()).remedies
    assert remedy.change == "activation checkpointing + micro-batches of 1 (1x1024x2048) + bfloat16 weights + Adafactor"
    assert not remedy.fits


def test_a_remedy_that_the_model_does_not_take_is_left_out():
    target = rows(16)
    training = Training(loss=lambda output: (output.view(target.shape) - target).sum())
    changes = [remedy.change for remedy in estimate(stack(), rows(16), gpu=card(2600), training=training).remedies]
    assert "activation checkpointing" in changes
    assert not any("micro-batch" in change for change in changes)


def test_time_is_not_taken_for_the_batch():
    layer = nn.TransformerEncoderLayer(WIDTH, 8, device="meta")
    remedies = estimate(layer, rows(512, 64), gpu=card(1000), training=Training()).remedies
    assert remedies
    assert not any("batch" in remedy.change for remedy in remedies)


def test_an_estimate_is_plain_data(tmp_path):
    found = estimate(stack(), rows(16), gpu=card(2600), training=Training(loss=lambda y: y.mean(), checkpoint=Block))
    found.save(tmp_path / "run.json")
    assert Estimate.load(tmp_path / "run.json") == pickle.loads(pickle.dumps(found)) == found


def test_notes_on_the_loop():
    notes = estimate(stack().eval(), rows(1), gpu="h100", training=Training(master_weights=True)).notes
    assert ["eval mode" in notes[0], "No master weights" in notes[1]] == [True, True]
    assert "rule of thumb" in estimate(nn.GRU(3, 5), torch.ones(4, 3), gpu="h100").notes[0]


def test_an_unknown_operator_is_warned_of_at_the_callers_line():
    with torch.library._scoped_library("estimated", "DEF") as library:
        library.define("mystery(Tensor x) -> Tensor")
        library.impl("mystery", torch.empty_like, "Meta")
        with pytest.warns(AnalysisWarning, match="estimated::mystery") as caught:
            estimate(Net(lambda m, x: torch.ops.estimated.mystery(x)), rows(1), gpu="t4")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "h10"}, "h100"),
        ({"autocast": torch.float32}, "autocast= takes"),
        ({"autocast": True}, "autocast= takes"),
        ({"training": "adamw"}, "training= takes a Training"),
        ({"training": Training(checkpoint=True)}, "no repeated blocks"),
        ({"training": Training(checkpoint="Linaer")}, "Linear"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(AnalysisError, match=message):
        estimate(dense(6, 5), torch.ones(4, 6), **{"gpu": "t4", **options})


def test_the_cpus_memory_never_passes_for_a_gpus():
    with pytest.raises(AnalysisError, match="cannot be traced as on CUDA"):
        estimate(Net(lambda m, x: x.data_ptr()), torch.ones(3), gpu="t4")


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(20, 3000), st.sampled_from([1, 64, 1024]))
def test_the_largest_batch_fits_and_the_next_does_not(mib, length):
    def run(batch):
        tried.append(batch)
        return estimate(layer, rows(batch, length), gpu=card(mib))

    layer, tried = dense(WIDTH, WIDTH, device="meta"), []
    batch = largest_batch(run)
    assert len(tried) <= 8 + batch.bit_length()
    assert (batch == 0 or run(batch).fits, run(batch + 1).fits) == (True, False)


def test_the_search_passes_over_a_batch_of_one_that_a_batch_norm_refuses():
    model, gpu = nn.BatchNorm1d(WIDTH, device="meta"), card(64)
    assert largest_batch(lambda n: estimate(model, rows(n, 1)[:, 0], gpu=gpu, training=Training())) > 1


def test_a_search_that_cannot_end_is_stopped():
    with pytest.raises(AnalysisError, match="make its inputs for that batch"):
        largest_batch(lambda _: estimate(dense(6, 5), torch.ones(4, 6), gpu="t4"))
    with pytest.raises(AnalysisError, match="must return an Estimate"):
        largest_batch(lambda _: True)


def trains(batches):
    """Whether two real steps run, for each batch."""

    def attempt(batch):
        model, x = stack("cuda"), rows(batch, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    outcomes = []
    for batch in batches:
        try:
            outcomes.append(attempt(batch) is None)
        except torch.OutOfMemoryError:
            outcomes.append(False)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    return outcomes


@needs_mock_gpu
def test_the_largest_batch_is_the_largest_that_torch_can_run():
    batch = largest_batch(lambda n: estimate(stack(), rows(n), gpu=card(4000), training=Training()))
    assert on_mock_gpu(trains, [batch, batch + 1], sm=80, memory=4000 * MIB) == [True, False]
