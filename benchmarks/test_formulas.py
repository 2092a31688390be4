"""Large models on meta, against counts worked out from their shapes."""

import pytest
import torch

from analyzer import analyze
from benchmarks import zoo

pytestmark = pytest.mark.filterwarnings("ignore")
LENGTH = 4096


def decoder_macs(hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, vocabulary=128256, router=0):
    key_width = 8 * hidden_size // num_attention_heads
    per_token = hidden_size * (2 * hidden_size + 2 * key_width + 3 * intermediate_size + router + 2 * LENGTH)
    return LENGTH * (num_hidden_layers * per_token + hidden_size * vocabulary)


def count(model, **options):
    report = analyze(model, kwargs=zoo.tokens(LENGTH), **options)
    assert report.unknown_ops == {}
    return report


def llama_8b():
    return zoo.llama(zoo.LLAMA_8B, dtype=torch.bfloat16).train()


def test_llama():
    assert count(llama_8b()).macs == decoder_macs(**zoo.LLAMA_8B) == 35_137_127_448_576
    assert count(zoo.llama(zoo.LLAMA_70B)).macs == decoder_macs(**zoo.LLAMA_70B) == 306_669_254_868_992


def test_mixtral():
    two_experts = decoder_macs(4096, 2 * 14336, 32, 32, vocabulary=32000, router=8)
    assert count(zoo.causal_lm("mixtral")[0]).macs == two_experts == 56_616_258_895_872


def test_one_token_reads_only_its_own_experts():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)  # Qwen3-30B-A3B
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    report = analyze(model, kwargs=zoo.tokens(1))
    weights_read = 48 * 2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768) + 2048 * 151936
    assert report.total("bytes") == pytest.approx(2 * weights_read, rel=0.01)
    assert (round(report.total("bytes") / 1e9, 1), round(report.memory.params / 1e9)) == (6.1, 61)


def test_full_training_step():
    forward = decoder_macs(**zoo.LLAMA_8B)
    assert count(llama_8b(), backward=True).by_phase() == {"forward": forward, "backward": 2 * forward}


def test_lora_step():
    # A frozen product has one gradient product, attention and the adapters two. The first layer skips a few.
    attention = 32 * LENGTH * LENGTH * 2 * 4096
    adapters = 32 * LENGTH * 16 * (4096 + 4096 + 4096 + 1024)
    estimate = 2 * decoder_macs(**zoo.LLAMA_8B) + attention + 3 * adapters
    report = count(zoo.with_lora(llama_8b()), backward=True)
    assert report.macs == pytest.approx(estimate, rel=0.002)
    assert report.macs == pytest.approx(74_652_437_184_512, rel=0.002)
    assert report.trainable_params == adapters // LENGTH


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_step(reentrant):
    model, forward = llama_8b(), decoder_macs(**zoo.LLAMA_8B)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    layers = forward - LENGTH * 4096 * 128256
    last_products = 0 if reentrant else 32 * LENGTH * 14336 * 4096  # it stops once it has all that was saved
    expected = {"forward": forward, "backward": 2 * forward, "recompute": layers - last_products}
    assert count(model, backward=True).by_phase() == expected


@pytest.mark.parametrize(("name", "stem"), [("mobilenet_v2", 112**2 * 32 * 27), ("convnext_tiny", 56**2 * 96 * 48)])
def test_grouped_convolutions_come_to_three_forwards_less_the_stem(name, stem):
    model, args, _ = zoo.torchvision_model(name)
    report = analyze(model.train(), args, backward=True)
    assert report.macs == 3 * report.total(phase="forward") - stem
