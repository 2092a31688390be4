"""The model of torch.compile beside Inductor itself, which runs on the mock GPU with its Triton kernels left out.

Inductor partitions, fuses, allocates and frees as it does on a GPU. So its kernels, the bytes that it reckons they
move, and the allocator's peak are the real ones. Compiling takes up to a few minutes for each loop.
"""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer import Gpu, Training
from analyzer.predict.fusion import FUSED, compiled_pass
from analyzer.predict.loop import loop_memory
from analyzer.trace import AssumedGpu, Job, trace
from benchmarks import loops
from benchmarks.loops import BF16, FP16, Loop, language, vision
from tests.mock_gpu import needs_mock_gpu, needs_modelled_torch, on_mock_gpu

pytestmark = [pytest.mark.filterwarnings("ignore"), needs_mock_gpu, needs_modelled_torch]
MOCK = Gpu("mock", "80GiB", capability=9.0, context=0, sms=132)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    """It takes the same path whether it is compiled or not, which transformers' models do not."""

    def __init__(self, checkpoints, width=1024, words=8000):
        super().__init__()
        self.checkpoints = checkpoints
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(4))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), ids.flatten())


def decoder(checkpoints, dtype):
    def build():
        with torch.device("meta"):
            return Decoder(checkpoints).to(dtype), {"ids": torch.ones(8, 1024, dtype=torch.int64)}

    return build


def timm(name, optimizer=None):
    return Loop(vision(f"timm:{name}", 64), optimizer, FP16)


SMALL_T5 = {"num_layers": 2, "use_cache": False, "decoder_start_token_id": 0}
SMALL_BART = {"encoder_layers": 2, "decoder_layers": 2}
# The rules were written beside the first of these, and the others were run only afterwards.
STUDIED = {
    "resnet18, inference": timm("resnet18"),
    "efficientnet_b0, inference": timm("efficientnet_b0"),
    "ViT-Ti, inference": timm("vit_tiny_patch16_224"),
    "resnet18, training": timm("resnet18", "sgd"),
    "a decoder, training": Loop(decoder(False, BF16), "sgd"),
    "a decoder, checkpoints": Loop(decoder(True, BF16), "sgd"),
    "T5, training": Loop(language("T5ForConditionalGeneration", 16, 256, **SMALL_T5), "sgd", BF16),
    "BART, training": Loop(language("BartForConditionalGeneration", 8, 256, **SMALL_BART), "sgd", BF16),
}
LEFT_OUT = {
    "vgg11, inference": timm("vgg11"),
    "mobilenetv2_100, inference": timm("mobilenetv2_100"),
    "resnext26ts, inference": timm("resnext26ts"),
    "mixer_s32_224, inference": timm("mixer_s32_224"),
    "pvt_v2_b0, inference": timm("pvt_v2_b0"),
    "ghostnet_050, inference": timm("ghostnet_050"),
    "dla34, inference": timm("dla34"),
    "seresnet18, training": timm("seresnet18", "sgd"),
    "pit_ti_224, training": timm("pit_ti_224", "sgd"),
    "DistilBERT, training": Loop(language("DistilBertForMaskedLM", 16, 256, n_layers=3), "sgd", BF16),
    "OPT, training": Loop(language("OPTForCausalLM", 8, 512, num_hidden_layers=3), "sgd", BF16),
}
LOOPS = {**STUDIED, **LEFT_OUT}


def inductors(name):
    """The number of generated kernels, their bytes, and the loop's peak."""
    from torch._inductor import async_compile, config, scheduler
    from torch.utils import _triton

    sizes, generate = [], scheduler.Scheduler.codegen

    def note_kernels(self):
        others = (scheduler.ExternKernelSchedulerNode, scheduler.NopKernelSchedulerNode)
        sizes.extend(int(node.get_read_write_buffers_sizes()) for node in self.nodes if not isinstance(node, others))
        return generate(self)

    def build():
        model, inputs = LOOPS[name].build()
        model.compile()
        return model, inputs

    idle = SimpleNamespace(run=lambda *args, **kwargs: None)
    with (
        # Whether to pad a product is decided by timing it.
        config.patch(compile_threads=1, force_disable_caches=True, shape_padding=False, size_asserts=False),
        mock.patch.object(async_compile.AsyncCompile, "triton", return_value=idle),
        mock.patch.object(_triton, "triton_hash_with_backend", return_value="mock"),
        mock.patch.object(scheduler.Scheduler, "codegen", note_kernels),
    ):
        peak, _ = loops.measured(LOOPS[name]._replace(build=build))
    return len(sizes), sum(sizes), peak


def ours(name):
    """The same three, and the peak without compiling."""
    loop = LOOPS[name]
    model, inputs = loop.build()
    training = Training(loop.optimizer) if loop.optimizer else None
    job = Job(model.train(bool(training)), (), inputs, detail=True, device="cuda", autocast=loop.autocast)
    job.gpu, job.backward, job.loss = AssumedGpu.of(MOCK), bool(training), loops._loss if training else None
    graph = trace(job)
    compiled = replace(graph, lifetimes=compiled_pass(graph.lifetimes))
    fused = [kernel.op for node in compiled.lifetimes.nodes for kernel in node.kernels if kernel.op.name == FUSED]
    moved = sum(spec.nbytes for op in fused for spec in (*op.inputs, *op.outputs))
    return len(fused), moved, *(loop_memory(each, MOCK, training).peak for each in (compiled, graph))


@pytest.mark.parametrize("name", LOOPS)
def test_beside_inductor(name, request, show):
    if not request.config.getoption("zoo"):
        pytest.skip("pass --zoo")
    (kernels, moved, peak, eager), (real_kernels, real_moved, real_peak) = ours(name), on_mock_gpu(inductors, name)
    show(
        f"{name}{' (left out)' * (name in LEFT_OUT)}: {kernels} generated kernels for Inductor's {real_kernels}, "
        f"their bytes {moved / real_moved - 1:+.1%}; peak {peak / real_peak - 1:+.1%} of {real_peak / 2**20:,.0f} MiB, "
        f"where the eager one is {eager / real_peak - 1:+.0%}"
    )
    assert moved == pytest.approx(real_moved, rel=0.25)
    assert peak == pytest.approx(real_peak, rel=0.2)
    if name.startswith("mixer"):
        request.applymarker(pytest.mark.xfail(reason="Inductor has 40% more kernels here", strict=True))
    assert kernels == pytest.approx(real_kernels, rel=0.25)
