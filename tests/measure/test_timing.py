import itertools
import time
import warnings

import pytest
import torch
import torchvision
import transformers
from torch import nn

from analyzer import AnalysisError, analyze, filter_modules, profile
from tests.measure.virtual import ROOF, Timed, spend, virtual_profile
from tests.nets import torchscript

QUICK = {"warmup": 0, "repeats": 1, **ROOF}


def by_name(result, field, **options):
    return {layer.name: getattr(layer, field) for layer in result.layers(**options)}


def test_own_and_inclusive_times():
    result = virtual_profile()
    assert by_name(result, "ms", own=True) == {"": 0, "stem": 10, "block": 2 + 1, "block.twice": 2 * 3, "head": 1}
    assert by_name(result, "ms") == {"": 20, "stem": 10, "block": 9, "block.twice": 6, "head": 1}
    assert by_name(result, "calls") == {"": 1, "stem": 1, "block": 1, "block.twice": 2, "head": 1}
    assert by_name(result, "share")["block"] == 9 / 20
    assert (result.timings.plain_ms, result.timings.total_ms, result.timings.notes) == (20, 20, ())


def test_counts_are_those_of_analyze():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval(), torch.ones(2, 3, 9, 8)
    assert profile(model, x, **QUICK).report == analyze(model, x)


DURATIONS = []


def test_median_and_spread_leave_out_the_warm_up():
    class Uneven(nn.Module):
        def forward(self, x):
            spend(DURATIONS.pop(0))
            return x

    # The rehearsal and the count, then rounds of two passes.
    DURATIONS[:] = [0, 0, *itertools.chain.from_iterable((ms, ms) for ms in (500, 4, 1, 100, 3, 2))]
    result = virtual_profile(nn.Sequential(Uneven()), warmup=1, repeats=5)
    assert [(layer.ms, layer.spread_ms) for layer in result.layers()] == [(3, 4 - 2), (3, 4 - 2)]
    assert [layer.spread_ms for layer in result.layers(own=True)] == [0, 4 - 2]
    assert (result.timings.plain_ms, result.timings.plain_spread_ms) == (3, 4 - 2)


def test_a_shared_module_is_listed_once_under_its_owner():
    shared = Timed(7, 7, 4)
    result = virtual_profile(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)))
    assert by_name(result, "ms") == {"": 8, "0": 8, "0.0": 8, "1": 0}
    assert by_name(result, "macs") == {"": 2 * 3 * 7 * 7, "0": 2 * 3 * 7 * 7, "0.0": 2 * 3 * 7 * 7, "1": 0}


def test_recursion_and_lists_of_modules():
    class Recursive(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = nn.ModuleList([Timed(7, 7, 5)])

        def forward(self, x, depth=2):
            spend(1)
            return self(x, depth - 1) if depth else self.items[0](x)

    assert by_name(virtual_profile(Recursive()), "ms") == {"": 3 + 5, "items": 5, "items.0": 5}


def test_resnet18_has_twenty_convolutions_with_their_tops():
    model = torchvision.models.resnet18().eval()
    res = filter_modules(profile(model, torch.ones(1, 3, 64, 64), **QUICK), target_modules=["Conv2d"])
    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    assert len(convolutions) == 20
    assert dict(zip(res["layer_name_list"], res["module_list"])) == convolutions
    assert res["flops_list"][0] == 64 * 3 * 7 * 7 * 32 * 32
    for tops, flops, ms in zip(res["tops_list"], res["flops_list"], res["latency_list"], strict=True):
        assert tops == pytest.approx(flops / (ms / 1e3) / 1e12)


def test_a_planted_slow_layer_is_ranked_first():
    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(0.1)
            return super().forward(x)

    model = nn.Sequential(nn.Linear(7, 90), nn.Sequential(nn.Linear(90, 3), Slow(3, 2)), nn.Linear(2, 80))
    result = profile(model, torch.ones(3, 7), warmup=0, repeats=3, **ROOF)
    assert result.table(sort="time").split("---\n")[1].split()[:2] == ["1.1", "Slow"]
    assert by_name(result, "ms")["1.1"] >= 100


def test_an_encoder_that_could_fuse_has_times_where_its_counts_are():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2).eval()
    padding = torch.tensor([[False] * 5, [False] * 2 + [True] * 3])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*nested tensors")
        result = profile(model, torch.ones(2, 5, 8), {"src_key_padding_mask": padding}, **QUICK)
    macs = by_name(result, "macs", own=True)
    assert macs["layers.1.linear1"] == 2 * 5 * 8 * 12
    assert macs["layers.1.self_attn"] == 2 * 5 * (4 * 8 * 8 + 2 * 5 * 8)
    assert macs["layers.1"] == 0
    assert result["read_counts_list"][result["layer_name_list"].index("layers.1.linear1")] == 2 * 5 * 8
    assert ["unfused" in note for note in result.timings.notes] == [True]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_pass_decodes_over_the_same_cache():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes)).eval()
    with torch.no_grad():
        cache = model(torch.ones(1, 6, dtype=torch.long)).past_key_values
    result = profile(model, (), {"input_ids": torch.ones(1, 1, dtype=torch.long), "past_key_values": cache}, **QUICK)
    assert cache.get_seq_length() == 6
    assert by_name(result, "macs", own=True)["model.layers.0.self_attn"] == 2 * (6 + 1) * 16
    assert result.timings.notes == ()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_work_goes_where_its_time_went():
    inner = torchscript("script")(nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 2)))
    result = profile(nn.Sequential(inner), torch.ones(3, 7), **QUICK)
    assert by_name(result, "macs", own=True) == {"": 0, "0": 3 * 7 * 5 + 3 * 5 * 2}
    assert ["TorchScript" in note for note in result.timings.notes] == [True]


def test_an_exported_program_is_timed_whole_on_its_own_example():
    program = torch.export.export(nn.Sequential(nn.Linear(7, 5)), (torch.ones(3, 7),))
    result = profile(program, **QUICK)
    assert by_name(result, "macs", own=True)[""] == 3 * 7 * 5
    assert ["exported graph" in note for note in result.timings.notes] == [True]


def test_a_compiled_model_runs_eagerly_and_says_so():
    compiled = []
    model = torch.compile(nn.Sequential(Timed(7, 5, 4)), backend=lambda graph, _: compiled.append(graph) or graph)
    result = virtual_profile(model)
    assert (result["layer_name_list"], result["latency_list"], compiled) == (["_orig_mod.0"], [4], [])
    assert ["torch.compile" in note for note in result.timings.notes] == [True]


def test_a_lazy_module_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(5))
    result = profile(model, torch.ones(3, 7), **QUICK)
    assert model[0].has_uninitialized_params()
    assert result["params_list"] == [7 * 5 + 5]
    assert ["Lazy" in note for note in result.timings.notes] == [True]


TURNS = itertools.count()


def test_passes_that_differ_are_noted():
    class Fickle(nn.Sequential):
        def forward(self, x):
            return self[0](x) if next(TURNS) % 3 else x

    assert "changed from pass to pass" in virtual_profile(Fickle(Timed(7, 5, 1))).table()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_the_roof_is_for_the_dtype_of_the_products(dtype):
    model, x = nn.Linear(7, 5), torch.ones(3, 7)
    cast = getattr(torch, dtype)
    assert profile(nn.Linear(7, 5).to(cast), x.to(cast), **QUICK).timings.roof.dtype == dtype
    with torch.autocast("cpu", torch.bfloat16):
        assert profile(model, x, **QUICK).timings.roof.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 0}, "repeats must be a whole number of at least 1"),
        ({"repeats": 2.5}, "repeats must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"peak_flops": 0}, "peak_flops must be a number per second"),
        ({"bandwidth": float("nan")}, "bandwidth must be a number per second"),
        ({"bandwidth": "fast"}, "bandwidth must be a number per second"),
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"device": "meta"}, "not on 'meta'"),
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"device": 99}, "'cuda:99' is not available"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(AnalysisError, match=message):
        profile(nn.Linear(7, 5), torch.ones(3, 7), **options)


def test_bad_models_and_inputs():
    with pytest.raises(AnalysisError, match=r"'0\.weight' is on the meta device"):
        profile(nn.Sequential(nn.Linear(7, 5, device="meta")), torch.ones(3, 7))
    with pytest.raises(AnalysisError, match="an input is on the meta device"):
        profile(nn.Linear(7, 5), torch.ones(3, 7, device="meta"))
    with pytest.raises(AnalysisError, match=r"module '0' \(Linear\) on inputs float32\[3, 8\]"):
        profile(nn.Sequential(nn.Linear(7, 5)), torch.ones(3, 8))
    with pytest.raises(AnalysisError, match="not the class Linear"):
        profile(nn.Linear, torch.ones(3, 7))


@pytest.mark.real_gpu
def test_cuda_time_goes_to_the_layer_that_queued_the_work():
    model = nn.Sequential(nn.Linear(4096, 8192), nn.Identity(), nn.Linear(8192, 1))
    result = profile(model, torch.ones(8192, 4096), device="cuda", repeats=3)
    assert max(result.layers(own=True), key=lambda layer: layer.ms).name == "0"
    assert result.timings.device.startswith("cuda:")
    assert model[0].weight.device.type == "cpu"
    assert result["module_list"][0] is model[0]


@pytest.mark.gpu
def test_a_model_on_a_gpu_is_timed_there():
    model, x = nn.Sequential(nn.Linear(7, 5), nn.Dropout()).cuda(), torch.ones(3, 7, device="cuda")
    state = torch.cuda.get_rng_state()
    assert profile(model, x, **QUICK).timings.device == str(x.device)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_handles_count_as_in_analyze():
    result = profile(nn.ReLU(), torch.ones(3, 7), handles={"relu": lambda op: 5 * op.outputs[0].numel}, **QUICK)
    assert result.macs == 5 * 3 * 7
