"""The predicted peak beside the allocations of a real run."""

import copy

import pytest
import torch

from analyzer import analyze
from benchmarks import zoo
from benchmarks.oracle import allocated

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL_LLAMA = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 8}
CASES = [(name, mode) for name in ("resnet50", "vit_b_16", "llama") for mode in ("inference", "training")]
CASES += [("llama", "lora"), ("llama", "checkpointing")]


def build(name, mode):
    if name != "llama":
        model, _, _ = zoo.torchvision_model(name, "cpu")
        return model.train(mode != "inference"), {"x": torch.rand(8 if name == "resnet50" else 4, 3, 224, 224)}
    model = zoo.llama(SMALL_LLAMA, "cpu", vocab_size=4000, num_key_value_heads=4)
    inputs = zoo.tokens(2048)
    if mode == "inference":
        return model, inputs
    if mode == "checkpointing":
        model.gradient_checkpointing_enable()
    model = zoo.with_lora(model) if mode == "lora" else model
    return model.train(), {**inputs, "labels": inputs["input_ids"], "use_cache": False}


def run(model, inputs, training):
    with torch.set_grad_enabled(training):
        output = model(**inputs)
        if training:
            loss = output.sum() if isinstance(output, torch.Tensor) else output.loss
            del output
            loss.backward()


def predicted(model, inputs, training):
    memory = analyze(model, kwargs=inputs, backward=training).memory
    return memory.peak - memory.params - memory.buffers - memory.inputs


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_peak_beside_the_cpu_profiler(name, mode, show):
    (model, inputs), training = build(name, mode), mode != "inference"
    ours = predicted(model, inputs, training)
    assert predicted(copy.deepcopy(model).to("meta"), inputs, training) == ours
    real = allocated(lambda: run(model, inputs, training))
    show(f"peak above weights, {name} {mode}: {ours / 2**20:.1f} MiB, real {real / 2**20:.1f} ({ours / real - 1:+.1%})")
    assert ours == pytest.approx(real, rel=0.05)


# Llama chooses its attention by the values of its positions, which the mock GPU does not compute.
CUDA_CASES = [pytest.param(*case, marks=pytest.mark.real_gpu if "llama" in case else pytest.mark.gpu) for case in CASES]


@pytest.mark.parametrize(("name", "mode"), CUDA_CASES)
def test_peak_beside_the_cuda_allocator(name, mode, show):
    (model, inputs), training = build(name, mode), mode != "inference"
    model, inputs = model.cuda(), {key: item.cuda() if torch.is_tensor(item) else item for key, item in inputs.items()}
    ours = predicted(model, inputs, training)
    run(model, inputs, training)  # libraries take their workspaces once
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(model, inputs, training)
    real = torch.cuda.max_memory_allocated() - before
    show(f"peak above the weights on CUDA, {name} {mode}: {ours / 2**20:.1f} MiB, real {real / 2**20:.1f}")
    assert ours <= 1.05 * real  # cuDNN's workspace comes on top
