"""Real models with inputs, by name. Each builder gives ``(model, args, kwargs)``, on meta where that is possible."""

import torch

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def tokens(length, batch=1):
    ids = torch.randint(5, 50, (batch, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def llama(shape, device="meta", dtype=torch.float32, **options):
    import transformers

    config = transformers.LlamaConfig(**{"num_key_value_heads": 8, "vocab_size": 128256, **shape, **options})
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))


def torchvision_names(family):
    import torchvision

    return torchvision.models.list_models(getattr(torchvision.models, family) if family else torchvision.models)


def torchvision_model(name, device="meta", weights=None):
    """Built and fed as torchvision did to get the ``_ops`` of ``weights``, by default the first."""
    import torchvision

    weights = weights or next(iter(torchvision.models.get_model_weights(name)))
    family = torchvision.models.get_model_builder(name).__module__.split(".")[2]
    size = [*getattr(weights.transforms(), "crop_size", [])] * 2
    options, shapes = {}, [(1, 3, *size[:2])]
    if family == "segmentation":
        options, shapes = {"weights_backbone": None}, [(1, 3, 520, 520)]
        options |= {} if name.startswith("lraspp") else {"aux_loss": True}
    elif family == "video":
        shapes = [(1, 3, 16, *size[:2])]
    elif family == "optical_flow":
        shapes = [(1, 3, 520, 960)] * 2
    elif family == "detection":
        options, device, shapes = {"weights_backbone": None}, "cpu", [(1, 3, 320, 320)]
        options |= {} if name.startswith("ssd") else {"min_size": 320, "max_size": 320}
    elif family == "quantization":
        options, device = {"quantize": True}, "cpu"
    elif name.startswith("vit"):
        options = {"image_size": size[0]}
    if name.endswith(("googlenet", "inception_v3")):
        options["init_weights"] = False
    torch.manual_seed(0)
    with torch.device("cpu" if name.startswith("regnet") else device):  # RegNet's builder computes with tensors
        model = torchvision.models.get_model(name, **options).eval()
    return model, tuple(torch.rand(shape) for shape in shapes), {}


def timm_names():
    """The first model of each family."""
    import timm

    families = (timm.list_models(module=family) for family in timm.list_modules())
    return [names[0] for names in families if names]


def timm_model(name):
    import timm

    try:
        with torch.device("meta"):
            model = timm.create_model(name)
    except (NotImplementedError, RuntimeError):  # its builder computes with tensors
        model = timm.create_model(name)
    return model.eval(), (torch.rand(1, *model.pretrained_cfg["input_size"]),), {}


def causal_lm_names():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def causal_lm(name, device="meta"):
    import transformers

    fields = {"num_hidden_layers": 1} if name == "jetmoe" else {}  # torch's counter needs its real weights
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **fields))
    return model.eval(), (), tokens(64)


def _transformer(name, config=None, device="meta", **inputs):
    import transformers

    cls = getattr(transformers, name)
    with torch.device(device):
        return cls(cls.config_class(**config or {})).eval(), (), inputs


def qwen2_vl(device, small=False):
    text = {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}}
    vision = {"hidden_size": 8192}
    if small:
        text |= {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2}
        text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        vision = {"hidden_size": 256, "embed_dim": 64, "depth": 2, "num_heads": 4}
    config = {"text_config": text, "vision_config": vision}
    model, _, _ = _transformer("Qwen2VLForConditionalGeneration", config, device)
    inputs = tokens(40)
    inputs["input_ids"][0, 3] = model.config.vision_start_token_id
    inputs["input_ids"][0, 4:28] = model.config.image_token_id  # 8 x 12 patches, merged two by two
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    return model, (), {**inputs, "pixel_values": torch.rand(96, 1176), "image_grid_thw": torch.tensor([[1, 8, 12]])}


def _diffuser(name, *args, **kwargs):
    import diffusers

    with torch.device("meta"):
        return getattr(diffusers, name)().eval(), args, kwargs


OTHERS = {
    "bert": lambda: _transformer("BertModel", **tokens(128)),
    "t5": lambda: _transformer("T5ForConditionalGeneration", **tokens(48), decoder_input_ids=tokens(20)["input_ids"]),
    "whisper": lambda: _transformer(
        "WhisperForConditionalGeneration",
        input_features=torch.rand(1, 80, 3000),
        decoder_input_ids=tokens(9)["input_ids"],
    ),
    "clip": lambda: _transformer("CLIPModel", **tokens(20, batch=3), pixel_values=torch.rand(2, 3, 224, 224)),
    "unet": lambda: _diffuser("UNet2DConditionModel", torch.rand(1, 4, 64, 64), 10, torch.rand(1, 77, 1280)),
    "dit": lambda: _diffuser(
        "DiTTransformer2DModel", torch.rand(1, 4, 32, 32), timestep=torch.tensor([10]), class_labels=torch.tensor([3])
    ),
}
