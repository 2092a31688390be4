"""The time of whole loops. Its error against real GPUs is in benchmarks/prediction."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from analyzer import AnalysisError, Estimate, Gpu, Training, estimate
from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import PEAK_DTYPES
from analyzer.predict.speed.chip import chip_of
from tests.nets import Net, dense
from tests.predict.speed.cards import BANDWIDTH, PEAKS, card, floats, halves, ids

WIDTH, HIDDEN, ROWS = 512, 1536, 4096
LAYER = ROWS * WIDTH * HIDDEN  # MACs


def block():
    return nn.Sequential(dense(WIDTH, HIDDEN), nn.GELU(), dense(HIDDEN, WIDTH), nn.Tanh())


def mlp(rows=ROWS, *, gpu=None, **options):
    with torch.device("meta"):
        model = nn.Sequential(block(), block()).half()
    return estimate(model, halves(rows, WIDTH), gpu=gpu or card(), **options)


def summed(found, amount, **where):
    entries = (entry for entry in found.time.entries if all(getattr(entry, k) == v for k, v in where.items()))
    return sum(getattr(entry, amount) for entry in entries)


def test_inference():
    found = mlp()
    assert summed(found, "flops") == 2 * 4 * LAYER
    assert summed(found, "bytes", operator="gelu") == 2 * 2 * 2 * ROWS * HIDDEN
    assert summed(found, "launches") == 2 * 4
    assert found.mfu == found.hfu == pytest.approx(2 * 4 * LAYER / (found.ms / 1e3) / PEAKS["float16"])
    assert (found.samples_per_second, found.tokens_per_second) == (pytest.approx(ROWS / found.ms * 1e3), None)
    assert list(found.by_phase()) == ["forward"]


def test_large_products_are_bound_by_compute_and_activations_by_memory():
    found = mlp()
    assert found.by_bound(module="0.0")["compute"] > 0.9 * found.by_module()["0.0"]
    assert found.by_bound(module="0.1")["memory"] > 0.9 * found.by_module()["0.1"]


def test_one_row_through_a_large_layer_takes_the_time_of_its_weights():
    found = estimate(dense(8192, 16384, device="meta").half(), halves(1, 8192), gpu=card())
    assert 1 < found.ms / (1e3 * 2 * 8192 * 16384 / BANDWIDTH) < 2
    assert "compute" not in found.by_bound()


def test_a_batch_of_one_is_bound_by_the_host_and_says_so():
    one, two, slow = mlp(1, gpu="h100"), mlp(2, gpu="h100"), mlp(1, gpu=replace(GPUS["h100"], launch_us=1000))
    assert one.by_bound()["host"] > 0.5 * one.ms
    assert two.ms == pytest.approx(one.ms, rel=0.02)
    assert slow.ms > 2 * 4  # a millisecond for each operator
    assert "host" in " ".join(one.time.extrapolated)
    assert "host" not in " ".join(mlp().time.extrapolated)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_without_checkpoints_recomputes_nothing(compiled):
    found = mlp(training=Training("sgd"), compiled=compiled)
    assert set(found.by_phase()) == {"forward", "backward", "optimizer"}
    assert summed(found, "flops", phase="backward") == 2 * (2 * 4 - 1) * LAYER  # the input needs no gradient
    assert summed(found, "bytes", phase="optimizer") == summed(found, "bytes", operator="sgd", module=0)
    assert summed(found, "bytes", phase="optimizer") == 3 * 2 * 4 * WIDTH * HIDDEN
    assert found.mfu == found.hfu == pytest.approx(2 * (3 * 4 - 1) * LAYER / (found.ms / 1e3) / PEAKS["float16"])


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_seed_of_the_gradient_is_part_of_the_backward_pass(checkpoint):
    found = mlp(training=Training(None, checkpoint=checkpoint))
    assert [entry.phase for entry in found.time.entries if entry.operator == "ones_like"] == ["backward"]
    assert "optimizer" not in found.by_phase()


def test_a_checkpoint_repeats_the_forward_pass_which_only_hfu_counts():
    plain, found = (mlp(training=Training("sgd", checkpoint=flag)) for flag in (False, True))
    assert summed(found, "flops", phase="recompute") == 2 * 4 * LAYER
    for name in ("0.2", "1.0", "1"):
        assert found.by_phase(module=name)["recompute"] == pytest.approx(plain.by_module(phase="forward")[name])
    assert found.mfu == pytest.approx(2 * (3 * 4 - 1) * LAYER / (found.ms / 1e3) / PEAKS["float16"])
    assert found.hfu == pytest.approx(2 * (4 * 4 - 1) * LAYER / (found.ms / 1e3) / PEAKS["float16"])


@pytest.mark.parametrize("passes", [2, 5])
def test_accumulation_repeats_the_passes_adds_their_gradients_and_steps_once(passes):
    one, found = mlp(training=Training()), mlp(training=Training(accumulate=passes))
    assert found.by_phase()["forward"] == pytest.approx(passes * one.by_phase()["forward"])
    assert found.by_phase()["optimizer"] == pytest.approx(one.by_phase()["optimizer"])
    assert summed(found, "bytes", operator="add") == (passes - 1) * 3 * 2 * 4 * WIDTH * HIDDEN
    assert "add" in found.by_operator(module="1.2", phase="backward")
    assert found.samples_per_second == pytest.approx(passes * ROWS / found.ms * 1e3)
    assert found.mfu == pytest.approx(passes * 2 * (3 * 4 - 1) * LAYER / (found.ms / 1e3) / PEAKS["float16"])


def test_tokens_are_those_of_all_micro_batches():
    found = estimate(nn.Embedding(50, 8), ids(3, 7), gpu=card(), training=Training(accumulate=5))
    assert found.tokens_per_second == pytest.approx(5 * 3 * 7 / found.ms * 1e3)


def test_autocast_runs_at_the_peak_of_its_dtype_and_pays_for_its_casts():
    layer, x = dense(2048, 4096, device="meta"), floats(ROWS, 2048)
    full, mixed = (estimate(layer, x, gpu=card(), autocast=dtype) for dtype in (None, "bfloat16"))
    assert (full.time.peak_flops, mixed.time.peak_flops) == (PEAKS["float32"], PEAKS["bfloat16"])
    assert summed(mixed, "bytes") - summed(full, "bytes") / 2 == (4 + 2) * (ROWS * 2048 + 2048 * 4096)
    assert mixed.ms < full.ms / 4


def test_compiling_reads_and_writes_a_chain_once():
    model, x = Net(lambda m, x: (x * 2 + 1).relu()), floats(ROWS, HIDDEN)
    eager, compiled = (estimate(model, x, gpu=card(), compiled=flag) for flag in (False, True))
    assert [summed(found, "bytes") for found in (eager, compiled)] == [3 * 2 * x.nbytes, 2 * x.nbytes]
    assert (eager.compiled, compiled.compiled, list(compiled.by_operator())) == (False, True, ["fused"])
    assert compiled.ms < eager.ms / 2
    with pytest.raises(AnalysisError, match="compiled= must be True or False"):
        estimate(model, x, gpu=card(), compiled="max-autotune")


@torch.library.custom_op("loop_time::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("a kernel of its own")


mystery.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore::analyzer.errors.AnalysisWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_an_unknown_operator_is_named_and_is_not_free(compiled):
    x = floats(ROWS, HIDDEN)
    found = estimate(Net(lambda m, x: mystery(x)), x, gpu=card(), compiled=compiled)
    assert found.time.untimed == ("loop_time::mystery",)
    assert found.by_operator()["mystery"] > 1e3 * 2 * x.nbytes / BANDWIDTH
    assert "unknown operators" in " ".join(found.time.extrapolated)


def test_a_model_without_kernels_has_no_rates():
    found = estimate(nn.Identity(), floats(3, 5), gpu=card())
    assert (found.ms, found.ms_range, found.mfu, found.samples_per_second) == (0, (0, 0), None, None)


def test_a_gpu_without_rates_has_no_time():
    found = mlp(gpu=card(bandwidth=None))
    figures = found.ms, found.ms_range, found.mfu, found.hfu, found.samples_per_second, found.tokens_per_second
    assert figures == (None,) * 6
    with pytest.raises(AnalysisError, match="peak_flops and bandwidth of card"):
        found.by_module()


def test_a_wrong_name_gets_the_right_one():
    with pytest.raises(AnalysisError, match="backward"):
        mlp().by_operator(phase="backwards")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_time_survives_a_file(dtype, tmp_path):
    found = estimate(dense(5, 7, dtype=dtype), floats(3, 5, dtype=dtype), gpu=card())
    found.save(tmp_path / "estimate.json")
    assert Estimate.load(tmp_path / "estimate.json").time == found.time


def attend(m, tokens):
    x = m.embed(tokens)
    q, k, v = m.qkv(m.norm(x)).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
    return m.out(x + F.scaled_dot_product_attention(q, k, v, is_causal=m.is_causal).transpose(1, 2).flatten(2))


def transformer(is_causal):
    parts = {"embed": nn.Embedding(999, 128), "norm": nn.LayerNorm(128), "qkv": dense(128, 384), "out": dense(128, 999)}
    return Net(attend, is_causal=is_causal, **parts)


with torch.device("meta"):
    MODELS = {
        "conv": (
            nn.Sequential(
                nn.Sequential(nn.Conv2d(3, 48, 5, 2), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(2)),
                nn.Conv2d(48, 200, 3),
            ),
            lambda batch: floats(batch, 3, 72, 88),
        ),
        "depthwise": (
            nn.Sequential(
                nn.Conv2d(40, 40, 3, groups=40), nn.GroupNorm(5, 40), nn.SiLU(), nn.Conv2d(40, 96, 1, groups=2)
            ).to(memory_format=torch.channels_last),
            lambda batch: floats(batch, 40, 30, 34).contiguous(memory_format=torch.channels_last),
        ),
        "attention": (transformer(is_causal=False), lambda batch: ids(batch, 200)),
        "causal": (transformer(is_causal=True), lambda batch: ids(batch, 200)),
        "recurrent": (nn.LSTM(72, 264, 2, batch_first=True), lambda batch: floats(batch, 12, 72)),
        "embedding": (nn.Sequential(nn.Embedding(5000, 136), nn.Softmax(-1)), lambda batch: ids(batch, 50)),
        "dense": (nn.Sequential(block(), block()), lambda batch: floats(batch, 100, WIDTH)),
    }

OWN_GPUS = st.builds(
    lambda peak, **figures: Gpu("mine", "1TiB", peak_flops=dict([peak]), **figures),
    peak=st.tuples(st.sampled_from(PEAK_DTYPES), st.sampled_from([4e12, 90e12, 2e15])),
    capability=st.sampled_from([6.1, 7.0, 7.5, 8.0, 8.9, 9.0, 12.0]),
    bandwidth=st.sampled_from([50e9, 900e9, 8e12]),
    sms=st.sampled_from([None, 7, 150]),
    watts=st.sampled_from([None, 60, 900]),
    launch_us=st.sampled_from([None, 0.01]),  # so fast a host hides nothing that the GPU does
)
LOOPS = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from([replace(gpu, memory="1TiB") for gpu in GPUS.values()]) | OWN_GPUS,
        "autocast": st.sampled_from([None, "float16"]),
        "compiled": st.booleans(),
        "training": st.sampled_from([None, Training(), Training("sgd", accumulate=3, checkpoint="ReLU")]),
    }
)
BATCHES = st.sampled_from([1, 3, 16, 50, 257, 1024])
each_model = pytest.mark.parametrize("name", MODELS)
quickly = settings(max_examples=8, derandomize=True, deadline=None, database=None)


def run(name, batch, loop, **changes):
    model, inputs = MODELS[name]
    options = loop | changes
    if options["training"] and options["training"].checkpoint:
        options["training"] = replace(options["training"], checkpoint=[n for n, _ in model.named_children()] or False)
    return estimate(model, inputs(batch), **options)


@each_model
@quickly
@given(batch=BATCHES, loop=LOOPS)
def test_times_add_up(name, batch, loop):
    found = run(name, batch, loop)
    modules, rows = found.by_module(), found.report.modules
    assert modules[""] == pytest.approx(found.ms)
    for index, row in enumerate(rows):
        children = sum(modules[child.name] for child in rows if child.parent == index)
        assert modules[row.name] == pytest.approx(summed(found, "ms", module=index) + children)
        for split in (found.by_operator, found.by_phase, found.by_bound):
            assert sum(split(module=row.name).values()) == pytest.approx(modules[row.name])
    for phase, ms in found.by_phase().items():
        splits = found.by_operator(phase=phase), found.by_bound(phase=phase)
        assert [found.by_module(phase=phase)[""], *(sum(split.values()) for split in splits)] == pytest.approx([ms] * 3)


@each_model
@quickly
@given(batch=BATCHES, loop=LOOPS)
def test_the_range_holds_the_prediction_and_nothing_beats_the_datasheet(name, batch, loop):
    found, gpu = run(name, batch, loop), loop["gpu"]
    fastest = max(chip_of(gpu).peaks[dtype] for dtype in {"float32", "tf32", "float16"} & set(chip_of(gpu).peaks))
    least = [1e3 * max(entry.flops / fastest, entry.bytes / gpu.bandwidth) for entry in found.time.entries]
    assert all(entry.compute_ms + entry.memory_ms >= ms * 0.9999 for entry, ms in zip(found.time.entries, least))
    assert 0 < sum(least) * 0.9999 <= found.ms_range[0] <= found.ms < found.ms_range[1]
    assert 0 <= found.mfu <= found.hfu < 1


# Another tile may be chosen for its loads, and then cost a little more than the one before.
ROUNDING = 0.97


@each_model
@quickly
@given(batch=BATCHES, more=st.sampled_from([1, 5, 300]), loop=LOOPS)
def test_a_larger_batch_is_not_faster(name, batch, more, loop):
    assert run(name, batch + more, loop).ms >= ROUNDING * run(name, batch, loop).ms


SLOWER = {
    "peaks": lambda gpu, x: {"peak_flops": {dtype: peak / x for dtype, peak in gpu.peak_flops.items()}},
    "bandwidth": lambda gpu, x: {"bandwidth": gpu.bandwidth / x},
    "watts": lambda gpu, x: {"watts": (gpu.watts or 500) / x},
    "cache": lambda gpu, x: {"l2_cache": int(chip_of(gpu).l2_cache / x)},
    "host": lambda gpu, x: {"launch_us": (gpu.launch_us or 100) * x},
}


@each_model
@quickly
@given(batch=BATCHES, loop=LOOPS, figure=st.sampled_from(list(SLOWER)), factor=st.sampled_from([1.1, 2, 10]))
def test_a_slower_gpu_is_not_faster(name, batch, loop, figure, factor):
    gpu = replace(loop["gpu"], sms=chip_of(loop["gpu"]).sms)  # or lower peaks would imply other waves
    slower = replace(gpu, **SLOWER[figure](gpu, factor))
    assert run(name, batch, loop, gpu=slower).ms >= ROUNDING * run(name, batch, loop, gpu=gpu).ms
