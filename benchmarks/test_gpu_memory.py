"""Estimates of GPU memory, made with no GPU and no weights, beside torch's allocator and beside published runs."""

import pytest
import torch

from analyzer import Gpu, Training, analyze, estimate
from benchmarks import loops, zoo
from benchmarks.timing import beside, medians
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu

pytestmark = pytest.mark.filterwarnings("ignore")
# The mock's memory and its number of multiprocessors.
MOCK = Gpu("mock", "80GiB", capability=9.0, context=0, sms=132)
SAMPLE = [
    "resnet18, channels last, checkpoints",
    "BERT, padded, autocast",
    "Llama, LoRA, checkpoints",
    "Mixtral",
]


def measure(names):
    return [loops.measured(loops.LOOPS[name]) for name in names]


@needs_mock_gpu
def test_beside_torchs_allocator(request, show):
    names = list(loops.LOOPS) if request.config.getoption("zoo") else SAMPLE
    errors = {}
    for name, (allocated, reserved) in zip(names, on_mock_gpu(measure, names)):
        memory = loops.estimated(loops.LOOPS[name], MOCK).memory
        errors[name] = peak, held = memory.peak / allocated - 1, memory.reserved / reserved - 1
        show(f"{name}: {allocated / 2**20:,.0f} MiB on the mock GPU; peak {peak:+.2%}, reserved {held:+.2%}")
    assert {name: pair for name, pair in errors.items() if abs(pair[0]) > 0.03 or abs(pair[1]) > 0.08} == {}


SANTACODER = {"n_embd": 2048, "n_layer": 24, "n_head": 16, "n_positions": 2048, "vocab_size": 49280}
MODELS = {
    "SantaCoder": ("GPTBigCodeForCausalLM", 2048, SANTACODER),
    "Mistral-7B": ("MistralForCausalLM", 4096, {}),
    "Mixtral-8x7B": ("MixtralForCausalLM", 4096, {}),
    "Llama-2-70B": ("LlamaForCausalLM", 4096, {**zoo.LLAMA_70B, "num_key_value_heads": 8}),
}
# Peak allocated bytes on one A100 80GB, or None for out of memory, as the authors of fms-acceleration measured them:
# github.com/foundation-model-stack/fms-acceleration, scripts/benchmarks/refs, commit 876e2ed6.
PUBLISHED = [
    ("SantaCoder", False, 4, 11_267_745_280),
    ("SantaCoder", False, 8, 15_193_274_880),
    ("Mistral-7B", False, 4, 72_434_837_504),
    ("Mistral-7B", False, 8, 72_435_230_720),
    ("Mistral-7B", True, 4, 26_704_571_904),
    ("Mistral-7B", True, 8, 38_742_912_512),
    *(
        (name, lora, batch, None)
        for name in ("Mixtral-8x7B", "Llama-2-70B")
        for lora in (False, True)
        for batch in (4, 8)
    ),
]


def santacoders_loss(labels):
    """The loss as those runs had it. In transformers 4.48 this model took it in bfloat16, where today's casts the
    logits to float32 first; and the logits were held until the backward pass ended."""

    def loss(output):
        held = [output.logits]
        value = torch.nn.functional.cross_entropy(held[0][:, :-1].flatten(0, 1), labels[:, 1:].flatten().cuda())
        if value.requires_grad:
            value.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(held.clear))
        return value

    return loss


@pytest.mark.parametrize(("name", "lora", "batch", "published"), PUBLISHED)
def test_beside_published_runs(name, lora, batch, published, request, show):
    if (batch == 8 or (lora and published is None)) and not request.config.getoption("zoo"):
        pytest.skip("pass --zoo")
    cls, length, fields = MODELS[name]
    model, inputs = loops.language(cls, batch, length, torch.bfloat16, lora, **fields)()
    loss = santacoders_loss(inputs.pop("labels")) if name == "SantaCoder" else None
    training = Training("adamw", loss=loss, checkpoint=True)
    found = estimate(model.train(), (), inputs, gpu="a100-80gb", training=training)
    peak, beside = found.memory.peak, "out of memory" if published is None else f"{published / 1e9:.2f} GB"
    show(f"{name}, {'LoRA' if lora else 'full'}, batch {batch}: {peak / 1e9:.2f} GB, published {beside}")
    assert found.fits == (published is not None)
    assert published is None or peak == pytest.approx(published, rel=0.07 if lora else 0.03)


@pytest.mark.timing
def test_time_beside_analyze(show):
    model, ids = zoo.llama(zoo.LLAMA_8B, dtype=torch.bfloat16).train(), torch.ones(1, 4096, dtype=torch.int64)
    call = model, (), {"input_ids": ids, "labels": ids}
    seconds = medians(
        {
            "analyze": lambda: analyze(*call, backward=True, optimizer="adamw"),
            "estimate that fits": lambda: estimate(*call, gpu="h100", training=Training()),
            "with remedies that fit": lambda: estimate(*call, gpu="h100", training=Training(accumulate=2)),
            "with none that fits": lambda: estimate(*call, gpu="rtx4090", training=Training()),
        }
    )
    show(f"Llama-3-8B's training step: {beside(seconds)}")
