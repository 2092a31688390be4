"""One rank's loop among many, to predict and to run. Running one takes a GPU, real or mock; the others are fake."""

import gc
import time
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.utils.checkpoint import checkpoint

from analyzer import Training
from analyzer.estimator import job_for
from analyzer.predict.parallel import Parallel
from analyzer.spreading import one_rank_of, traced_replica
from benchmarks import loops
from benchmarks.loops import BF16, Loop, experts, language, llama, vision

FP32 = torch.float32
LLAMA_PLAN = {
    **{f"model.layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
    **{f"model.layers.*.mlp.{name}_proj": "colwise" for name in ("gate", "up")},
    **{f"model.layers.*.{name}_proj": "rowwise" for name in ("self_attn.o", "mlp.down")},
}


class Spread(NamedTuple):
    loop: Loop
    data: int = 1
    shard: str | None = None
    tensor: int = 1
    pipeline: int = 1

    @property
    def parallel(self):
        plan = LLAMA_PLAN if self.tensor > 1 else None
        return Parallel(data=self.data, shard=self.shard, tensor=self.tensor, pipeline=self.pipeline, tensor_plan=plan)

    @property
    def training(self):
        loop = self.loop
        options = {"accumulate": loop.accumulate, "checkpoint": loop.checkpoint, "master_weights": loop.master_weights}
        return loop.optimizer and Training(loop.optimizer, loss=loops._loss, **options)


def _t5(batch, length, **fields):
    return language("T5ForConditionalGeneration", batch, length, decoder_start_token_id=0, **fields)


def _decoder(name, batch, length, dtype=BF16, **fields):
    shape = {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    return language(name, batch, length, dtype, **{**shape, "num_hidden_layers": 6, "head_dim": 96, **fields})


_VIT, _TIED = vision("timm:vit_base_patch16_224", 16), {"tie_word_embeddings": True}
SPREADS = {
    "Llama, FSDP 8": Spread(Loop(llama(1, 2048), "adamw"), 8, "full"),
    "Llama, FSDP 64, checkpoints": Spread(Loop(llama(1, 1024), "adamw", checkpoint=True), 64, "full"),
    "Llama, FSDP 8, mixed, accumulation": Spread(Loop(llama(1, 1024, FP32), "adamw", BF16, 3), 8, "full"),
    "Llama, FSDP 64, mixed, checkpoints": Spread(Loop(llama(2, 4096, FP32), "adamw", BF16, 1, True), 64, "full"),
    "Llama, tied, FSDP 8, masters": Spread(Loop(llama(1, 256, **_TIED), "adamw", master_weights=True), 8, "full"),
    "Llama, LoRA, FSDP 8": Spread(Loop(llama(1, 512, lora=True), "adamw", BF16, checkpoint=True), 8, "full"),
    "Llama, inference, FSDP 8": Spread(Loop(llama(1, 1024)), 8, "full"),
    "Llama, FSDP 4 x tensor 2": Spread(Loop(llama(1, 2048), "adamw"), 4, "full", 2),
    "Llama, FSDP 8 x tensor 8, mixed": Spread(Loop(llama(1, 1024, FP32), "adamw", BF16, 2, True), 8, "full", 8),
    "ViT-B, FSDP 64, mixed": Spread(Loop(_VIT, "adamw", BF16), 64, "full"),
    "resnet50, FSDP 8": Spread(Loop(vision("resnet50", 8), "sgd-momentum"), 8, "full"),
    "T5, FSDP 8": Spread(Loop(_t5(2, 128), "adamw"), 8, "full"),
    "alexnet, FSDP 8 with no blocks": Spread(Loop(vision("alexnet", 32), "adamw"), 8, "full"),
    "resnet50, DDP 8": Spread(Loop(vision("resnet50", 8), "sgd-momentum", BF16), 8),
    "Llama, DDP 64, accumulation": Spread(Loop(llama(1, 2048), "adamw-fused", accumulate=3), 64),
    "Llama, ZeRO-1 8": Spread(Loop(llama(1, 512, FP32), "adamw", BF16), 8, "optimizer"),
    "Llama, 3 stages": Spread(Loop(llama(1, 4096), "adamw", accumulate=6), pipeline=3),
    "Llama, tied, 2 stages, DDP": Spread(Loop(llama(1, 2048, **_TIED), "adamw-fused", None, 4, True), 4, pipeline=2),
    "Llama, 2 stages, FSDP 4, mixed": Spread(Loop(llama(1, 2048, FP32), "adamw", BF16, 4), 4, "full", pipeline=2),
    "Llama, 2 stages, FSDP 8 x tensor 4": Spread(Loop(llama(1, 2048), "adamw", None, 4, True), 8, "full", 4, 2),
    "Llama, inference, 2 stages": Spread(Loop(llama(2, 2048)), pipeline=2),
    "ViT-B, 4 stages, ZeRO-1": Spread(Loop(_VIT, "adamw", BF16, 6), 2, "optimizer", pipeline=4),
    "Mistral, FSDP 16 x tensor 4": Spread(Loop(_decoder("MistralForCausalLM", 2, 1024), "adamw"), 16, "full", 4),
    "BART, FSDP 8, mixed": Spread(Loop(language("BartForConditionalGeneration", 2, 128), "adamw", BF16), 8, "full"),
    "GPT-2, FSDP 64, checkpoints": Spread(
        Loop(language("GPT2LMHeadModel", 1, 256), "adamw", None, 2, True), 64, "full"
    ),
}

# No rule was written or changed with these in view.
LEFT_OUT = {
    "Qwen3, FSDP 64, mixed": Spread(Loop(_decoder("Qwen3ForCausalLM", 1, 512, FP32), "adamw", BF16, 2), 64, "full"),
    "Mixtral, FSDP 8": Spread(Loop(experts("MixtralForCausalLM", 1, 1024, intermediate_size=3584), "adamw"), 8, "full"),
    "Granite, tied, FSDP 16 x tensor 4": Spread(
        Loop(_decoder("GraniteForCausalLM", 1, 1024, FP32, **_TIED), "adamw", BF16, 2, True), 16, "full", 4
    ),
    "Whisper, FSDP 8, mixed": Spread(Loop(loops.whisper, "adamw", BF16), 8, "full"),
    "GPT-NeoX, FSDP 64": Spread(Loop(_decoder("GPTNeoXForCausalLM", 1, 512), "adamw", None, 3), 64, "full"),
    "convnext_tiny, FSDP 64": Spread(Loop(vision("convnext_tiny", 4), "adamw", accumulate=2), 64, "full"),
    "swin_t, FSDP 8, mixed": Spread(Loop(vision("swin_t", 8), "adamw-fused", BF16), 8, "full"),
    "OPT, inference, FSDP 64": Spread(Loop(language("OPTForCausalLM", 2, 512, BF16)), 64, "full"),
    "RoBERTa, ZeRO-1 64": Spread(Loop(language("RobertaForMaskedLM", 4, 128), "adamw", BF16), 64, "optimizer"),
    "vgg16, DDP 8": Spread(Loop(vision("vgg16", 8), "adam"), 8),
    "Qwen2, tied, 3 stages, ZeRO-1": Spread(
        Loop(_decoder("Qwen2ForCausalLM", 1, 2048, vocab_size=16000, **_TIED), "adamw", None, 5), 4, "optimizer", 1, 3
    ),
    "timm's MLP-Mixer, 3 stages, FSDP 8": Spread(
        Loop(vision("timm:mixer_b16_224", 8), "adamw", None, 4, True), 8, "full", pipeline=3
    ),
}
SPREADS |= LEFT_OUT


def replica_for(spread, gpu):
    model, inputs = loops._built(spread.loop)
    whole = job_for(model, (), inputs, gpu=gpu, autocast=spread.loop.autocast, training=spread.training)
    with one_rank_of(whole, spread.parallel) as job:
        return traced_replica(job, gpu, compiled=False)[0]


def layout_of(spread, replica):
    """The names of each stage's blocks, which ``measured`` takes."""
    names = ["", *(replica.graph.modules[block].name for block in replica.called_blocks), ""]
    return [[names[unit] for unit in units if names[unit]] for units in replica.stages(spread.pipeline)]


def measured(spread, layout):
    """For each stage, the most bytes that torch's allocator had allocated, and had reserved, over two real steps."""
    figures = []
    for stage in range(spread.pipeline):
        allocated, reserved = _after_release()
        torch.cuda.reset_peak_memory_stats()
        with fake_mesh(spread.data, spread.tensor) as mesh:
            step = on_gpu(spread, mesh, layout, stage)
            step()
            step()
            del step
        figures.append((torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved))
    return figures


def _after_release():
    """What is still allocated and reserved. One collection does not always free all that the last loop held."""
    for _ in range(5):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        if not torch.cuda.memory_reserved():
            break
        time.sleep(0.2)
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@contextmanager
def fake_mesh(data, tensor):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=data * tensor, store=FakeStore())
    try:
        yield init_device_mesh("cuda", (data, tensor), mesh_dim_names=("data", "tensor"))
    finally:
        dist.destroy_process_group()


def on_gpu(spread, mesh, layout, stage=0):
    """A function that runs one real step of that stage."""
    loop, (model, inputs) = spread.loop, loops._built(spread.loop)
    blocks = [model.get_submodule(name) for name in layout[stage]]
    if loop.checkpoint:
        _checkpoint(model, blocks)
    if spread.tensor > 1:
        _divide_layers(model, mesh["tensor"])
    root = _Stage(model, blocks, stage, spread.pipeline) if spread.pipeline > 1 else model
    if spread.shard == "full":
        _fully_shard(root, blocks, loop, mesh["data"])
    inputs = _to_gpu(root, inputs)
    if loop.optimizer is None:

        def infer():
            with torch.no_grad(), loops._autocast(loop):
                root(**inputs)

        return infer
    optimizer = _optimizer(spread, [weight for weight in root.parameters() if weight.requires_grad], mesh["data"])
    if spread.shard != "full" and spread.data > 1:
        root = nn.parallel.DistributedDataParallel(root, process_group=mesh["data"].get_group(), init_sync=False)
        root.register_comm_hook(None, noop_hook)  # the fake group's all-reduce gives no result

    def step():
        if spread.pipeline > 1:
            _one_forward_one_backward(spread, root, inputs, spread.pipeline - stage)
        for number in range(loop.accumulate if spread.pipeline == 1 else 0):
            with _no_sync(root) if number < loop.accumulate - 1 else nullcontext():
                with loops._autocast(loop):
                    loss = loops._loss(root(**inputs))
                loss.backward()
                del loss
        optimizer.step()
        root.zero_grad()

    return step


def _no_sync(root):
    return root.no_sync() if hasattr(root, "no_sync") else nullcontext()


def _checkpoint(model, blocks):
    if hasattr(model, "gradient_checkpointing_enable"):
        return model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in blocks:
        block.forward = lambda x, forward=block.forward: checkpoint(forward, x, use_reentrant=False)


def _divide_layers(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    parallelize_module(model, mesh, {name: styles[style]() for name, style in LLAMA_PLAN.items()}, src_data_rank=None)


def _fully_shard(root, blocks, loop, mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if loop.master_weights:
        root.float()
    is_mixed = loop.autocast or loop.master_weights
    policy = MixedPrecisionPolicy(*((loop.autocast or BF16, FP32) if is_mixed else ()))
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _to_gpu(root, inputs):
    if any(hasattr(weight, "to_local") for weight in root.parameters()):
        root.to_empty(device="cuda")
        root = nn.Module()
    return loops._to_gpu(root, inputs)


def _optimizer(spread, weights, mesh):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    name, _, variant = spread.loop.optimizer.partition("-")
    make = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    options = {"lr": 1e-5, **{"momentum": {"momentum": 0.9}, "fused": {"fused": True}}.get(variant, {})}
    if spread.shard == "optimizer":  # the first rank gets the largest weight, and nearly always the largest share
        return ZeroRedundancyOptimizer(weights, make, mesh.get_group(), **options)
    return make(weights, **options)


class _Stage(nn.Module):
    """Of a decoder of transformers, or of a model of timm with ``blocks``. What it would receive, it makes itself."""

    def __init__(self, model, blocks, number, count):
        super().__init__()
        self.is_first, self.is_last = number == 0, number == count - 1
        self.training = model.training
        self.is_decoder = hasattr(model, "lm_head")
        if self.is_decoder:
            self.width = model.config.hidden_size
            for index, block in enumerate(blocks):
                block.self_attn.layer_idx = index
            model.model.layers = nn.ModuleList(blocks)
            model.model.embed_tokens = model.model.embed_tokens if self.is_first else None
            model.model.norm = model.model.norm if self.is_last else nn.Identity()
            self.model = model if self.is_last else model.model
            return
        stem = model.stem if hasattr(model, "stem") else model.patch_embed
        self.shape = stem.num_patches + getattr(model, "num_prefix_tokens", 0), model.num_features
        model.blocks = nn.Sequential(*blocks)
        if not self.is_first:
            model.stem = model.patch_embed = nn.Identity()
            model.cls_token, model.pos_embed, model._pos_embed = None, None, lambda x: x
        if not self.is_last:
            model.norm = model.head = nn.Identity()
        self.model = model

    def forward(self, x=None, input_ids=None, labels=None):
        if not self.is_first:
            shape = (*input_ids.shape, self.width) if self.is_decoder else (len(x), *self.shape)
            x = torch.empty(shape, dtype=next(self.parameters()).dtype, device="cuda", requires_grad=self.training)
        if not self.is_decoder:
            return self.model(x) if self.is_last else self.model.forward_features(x)
        given = {"input_ids": input_ids} if self.is_first else {"inputs_embeds": x}
        return self.model(**given, labels=labels) if self.is_last else self.model(**given).last_hidden_state


def _one_forward_one_backward(spread, root, inputs, depth):
    """As torch's Schedule1F1B, except that it has a buffer to receive into only for each micro-batch in flight."""
    count, is_sharded, in_flight = spread.loop.accumulate, spread.shard == "full", []

    def set_last_backward(is_last):
        root.set_is_last_backward(is_last)
        root.set_reshard_after_backward(is_last)
        root.set_requires_gradient_sync(is_last)

    for number in range(count + depth - 1):
        if number < count:
            with _no_sync(root), loops._autocast(spread.loop):
                in_flight.append(loops._loss(root(**inputs)) if depth == 1 else root(**inputs))
        if number >= depth - 1:
            if is_sharded:
                set_last_backward(False)
            in_flight[0].backward(torch.empty_like(in_flight[0]))
            del in_flight[0]
    if is_sharded:
        set_last_backward(True)
        state = root._get_fsdp_state()
        for group in (group for each in state._state_ctx.all_states for group in each._fsdp_param_groups):
            group.post_backward()
        state._root_post_backward_final_callback()
