"""Loops of inference and training, to estimate and to run. Running one takes a GPU, real or mock."""

import gc
from typing import NamedTuple

import torch
from torch import nn

from analyzer import Training, estimate

BF16, FP16 = torch.bfloat16, torch.float16


class Loop(NamedTuple):
    build: object  # gives the model, on meta, and its keyword inputs
    optimizer: str | None = None  # None for inference
    autocast: torch.dtype | None = None
    accumulate: int = 1
    checkpoint: bool = False
    master_weights: bool = False


def vision(name, batch, channels_last=False):
    def build():
        import timm
        import torchvision

        with torch.device("meta"):
            model = timm.create_model(name[5:]) if name.startswith("timm:") else torchvision.models.get_model(name)
        x = torch.empty(batch, 3, 224, 224, device="meta")
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return model.to(memory_format=layout), {"x": x.contiguous(memory_format=layout)}

    return build


def language(name, batch, length, dtype=torch.float32, lora=False, masked=False, attention="sdpa", **fields):
    def build():
        import transformers

        cls = getattr(transformers, name)
        config = cls.config_class(attn_implementation=attention, **fields)
        with torch.device("meta"):
            model = cls(config).to(dtype)
            if lora:
                import peft

                targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
                model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=targets))
        ids = torch.ones(batch, length, dtype=torch.int64)
        inputs = {"input_ids": ids, "labels": ids}
        if masked:  # with padding
            inputs["attention_mask"] = (torch.arange(length) < length - 7).long().repeat(batch, 1)
        return model, inputs

    return build


def llama(batch, length, dtype=BF16, **options):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 6, "num_key_value_heads": 8}
    return language("LlamaForCausalLM", batch, length, dtype, **{**shape, **options})


def experts(name, batch, length, **fields):
    shape = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4}
    return language(name, batch, length, BF16, **shape, **fields)


def unet(batch, dtype=torch.float32):
    def build():
        import diffusers

        with torch.device("meta"):
            model = diffusers.UNet2DConditionModel(cross_attention_dim=768, block_out_channels=(160, 320, 640, 640))
            sample, text = torch.empty(batch, 4, 64, 64, dtype=dtype), torch.empty(batch, 77, 768, dtype=dtype)
        steps = torch.ones(batch, dtype=torch.int64)
        return nn.Module.to(model, dtype), {"sample": sample, "timestep": steps, "encoder_hidden_states": text}

    return build


def whisper():
    import transformers

    with torch.device("meta"):
        model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    return model, {"input_features": torch.empty(8, 80, 3000, device="meta"), "labels": torch.ones(8, 96).long()}


def encoder():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
        return nn.TransformerEncoder(layer, 6, nn.RMSNorm(512)), {"src": torch.empty(32, 500, 512)}


LOOPS = {
    "resnet50, inference": Loop(vision("resnet50", 64)),
    "resnet50, float16 autocast, SGD": Loop(vision("resnet50", 64), "sgd-momentum", FP16),
    "resnet18, channels last, checkpoints": Loop(vision("resnet18", 64, True), "sgd", FP16, checkpoint=True),
    "mobilenet_v3_large, Adam": Loop(vision("mobilenet_v3_large", 64), "adam"),
    "efficientnet_b0, accumulation": Loop(vision("efficientnet_b0", 32), "adamw", BF16, accumulate=2),
    "convnext_tiny, autocast": Loop(vision("convnext_tiny", 32), "adamw", BF16),
    "densenet121, inference under autocast": Loop(vision("densenet121", 32), None, FP16),
    "vit_b_16, inference under autocast": Loop(vision("vit_b_16", 64), None, BF16),
    "timm's ViT-S, fused AdamW": Loop(vision("timm:vit_small_patch16_224", 64), "adamw-fused", BF16),
    "swin_t, autocast": Loop(vision("swin_t", 32), "adamw", FP16),
    "BERT, padded, autocast": Loop(language("BertForMaskedLM", 16, 384, masked=True), "adamw", BF16),
    "BERT, float32, Adafactor": Loop(language("BertForMaskedLM", 8, 512), "adafactor"),
    "GPT-2 with dropout, float32": Loop(language("GPT2LMHeadModel", 4, 1024), "adamw"),
    "GPT-2, eager attention, accumulation": Loop(
        language("GPT2LMHeadModel", 4, 1024, attention="eager"), "adamw", FP16, accumulate=4
    ),
    "T5, autocast": Loop(language("T5ForConditionalGeneration", 8, 256, decoder_start_token_id=0), "adamw", BF16),
    "Llama, inference": Loop(llama(2, 4096)),
    "Llama, accumulation": Loop(llama(1, 4096), "adamw", accumulate=2),
    "Llama, float32 with grouped heads": Loop(llama(1, 2048, torch.float32), "sgd"),
    "Llama, checkpoints, autocast": Loop(llama(4, 2048, torch.float32), "adamw-fused", BF16, checkpoint=True),
    "Llama, master weights": Loop(llama(1, 1024), "adamw", master_weights=True),
    "Llama, LoRA": Loop(llama(2, 2048, lora=True), "adamw"),
    "Llama, LoRA, checkpoints": Loop(llama(4, 4096, lora=True), "adamw", checkpoint=True),
    "Mixtral": Loop(experts("MixtralForCausalLM", 4, 2048, intermediate_size=3584), "adamw-fused"),
    "Qwen3 MoE, inference": Loop(experts("Qwen3MoeForCausalLM", 4, 2048, num_experts=32, vocab_size=8000)),
    "UNet, inference in float16": Loop(unet(8, FP16)),
    "UNet, autocast": Loop(unet(4), "adamw", BF16),
    "Whisper, autocast": Loop(whisper, "adamw", FP16),
    "nn.TransformerEncoder, autocast": Loop(encoder, "adam", BF16),
}

# No rule was written or changed with these in view.
LEFT_OUT = {
    "resnext50_32x4d, channels last": Loop(vision("resnext50_32x4d", 48, True), "sgd-momentum", FP16),
    "vgg16, Adam": Loop(vision("vgg16", 32), "adam"),
    "timm's MLP-Mixer, accumulation": Loop(vision("timm:mixer_b16_224", 32), "adamw", BF16, accumulate=3),
    "timm's EVA-02, inference": Loop(vision("timm:eva02_small_patch14_224", 64), None, FP16),
    "RoBERTa, checkpoints": Loop(language("RobertaForMaskedLM", 16, 256), "adamw", FP16, checkpoint=True),
    "OPT, Adafactor": Loop(language("OPTForCausalLM", 4, 1024, BF16), "adafactor"),
    "Gemma 2, LoRA": Loop(
        language("Gemma2ForCausalLM", 1, 2048, BF16, True, attention="eager", num_hidden_layers=4), "adamw"
    ),
    "Phi-3, master weights": Loop(
        language("Phi3ForCausalLM", 2, 2048, BF16, num_hidden_layers=4), "adamw-fused", master_weights=True
    ),
    "BART, autocast": Loop(language("BartForConditionalGeneration", 4, 512), "adamw", BF16),
    "OLMoE, accumulation": Loop(experts("OlmoeForCausalLM", 2, 2048, num_experts=16), "adamw", accumulate=2),
}
LOOPS |= LEFT_OUT


def _built(loop):
    model, inputs = loop.build()
    return model.train(loop.optimizer is not None), inputs


def _loss(output):
    if isinstance(output, torch.Tensor):
        return output.float().square().mean()
    return output.loss if "loss" in output else _loss(output.sample)


def estimated(loop, gpu):
    model, inputs = _built(loop)
    options = {"accumulate": loop.accumulate, "checkpoint": loop.checkpoint, "master_weights": loop.master_weights}
    training = loop.optimizer and Training(loop.optimizer, loss=_loss, **options)
    return estimate(model, (), inputs, gpu=gpu, autocast=loop.autocast, training=training)


def measured(loop):
    """The most bytes that torch's allocator had allocated, and had reserved, over two real steps."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    torch.cuda.reset_peak_memory_stats()
    step = on_gpu(loop)
    step()
    step()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def on_gpu(loop):
    """A function that runs one real step."""
    model, inputs = _built(loop)
    inputs = _to_gpu(model, inputs)

    def infer():
        with torch.no_grad(), _autocast(loop):
            model(**inputs)

    return infer if loop.optimizer is None else _training_step(loop, model, inputs)


def _autocast(loop):
    return torch.autocast("cuda", loop.autocast or FP16, enabled=loop.autocast is not None)


def _to_gpu(model, inputs):
    """As ``model.cuda()`` would, with random values where meta tensors have none: on zeros a GPU runs faster."""
    moved = {}

    def move(tensor):
        if id(tensor) not in moved:
            twin = torch.zeros_like(tensor, device="cuda") if tensor.is_meta else tensor.cuda()
            if tensor.is_meta and twin.is_floating_point():
                twin.uniform_(*((-0.03, 0.03) if twin.dim() > 1 else (0.5, 1)))  # a variance or a scale is a vector
            is_parameter = isinstance(tensor, nn.Parameter)
            moved[id(tensor)] = tensor, nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
        return moved[id(tensor)][1]

    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, move(tensor))
    return {name: move(tensor) for name, tensor in inputs.items()}


def _checkpoint(model):
    from torch.utils.checkpoint import checkpoint

    if hasattr(model, "gradient_checkpointing_enable"):
        return model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in (module for module in model.modules() if type(module).__name__ == "BasicBlock"):
        block.forward = lambda x, forward=block.forward: checkpoint(forward, x, use_reentrant=False)


def _training_step(loop, model, inputs):
    if loop.checkpoint:
        _checkpoint(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights] if loop.master_weights else []
    name, _, variant = loop.optimizer.partition("-")
    make = next(getattr(torch.optim, key) for key in dir(torch.optim) if key.lower() == name and key != name)
    optimizer = make(
        masters or weights, lr=1e-5, **{"momentum": {"momentum": 0.9}, "fused": {"fused": True}}.get(variant, {})
    )

    def step():
        for _ in range(loop.accumulate):
            with _autocast(loop):
                loss = _loss(model(**inputs))
            loss.backward()
            del loss
        for weight, master in zip(weights, masters):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for weight, master in zip(weights, masters):
            weight.data.copy_(master)
        optimizer.zero_grad()

    return step
