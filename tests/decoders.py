"""Small generating models of transformers, one of each kind of cache. They have real weights."""

import pytest
import torch

_DENSE = {"vocab_size": 53, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
_HEADS = {**_DENSE, "num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_STATE = {"vocab_size": 53, "hidden_size": 16, "num_hidden_layers": 2}
# The name of the config's class without "Config", and its fields.
CONFIGS = {
    "llama": ("Llama", _HEADS),
    "gpt2": ("GPT2", {"vocab_size": 53, "n_embd": 24, "n_layer": 2, "n_head": 4}),
    "sliding": ("Mistral", {**_HEADS, "sliding_window": 29}),
    "half sliding": ("Gemma2", {**_HEADS, "head_dim": 6, "sliding_window": 29}),
    "experts": ("Mixtral", {**_HEADS, "num_local_experts": 4}),
    "latent": (
        "DeepseekV3",
        {**_HEADS, **_EXPERTS, "num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 12}
        | {"kv_lora_rank": 20, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 10},
    ),
    "recurrent": ("Mamba", {**_STATE, "state_size": 3}),
    "hybrid": (
        "Qwen3Next",
        {**_HEADS, **_EXPERTS, "head_dim": 8, "num_experts": 4, "shared_expert_intermediate_size": 16}
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4, "linear_value_head_dim": 6}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    ),
    "t5": ("T5", {"vocab_size": 53, "d_model": 24, "d_kv": 5, "d_ff": 40, "num_layers": 2, "num_heads": 3}),
    "bart": (
        "Bart",
        {"vocab_size": 53, "d_model": 24, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 40}
        | {"decoder_ffn_dim": 32, "encoder_attention_heads": 4, "decoder_attention_heads": 2},
    ),
}


def config_of(kind, **fields):
    transformers = pytest.importorskip("transformers")
    name, usual = CONFIGS[kind]
    starts = {"decoder_start_token_id": 0} if kind == "t5" else {}
    return getattr(transformers, f"{name}Config")(**{**usual, **starts, "bos_token_id": 1, "eos_token_id": 2, **fields})


def decoder(kind, **fields):
    transformers, config = pytest.importorskip("transformers"), config_of(kind, **fields)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return auto.from_config(config).eval()


def without_weights(model):
    """The same model, changed in place. Its buffers keep their values, as those of the command's models do."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(weight.to("meta")))
    model.tie_weights()
    return model


def prompt(batch, length):
    return torch.arange(batch * length).view(batch, length) % 40 + 5
