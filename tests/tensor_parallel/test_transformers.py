"""The plans that transformers' models carry."""

import pytest
import torch

from analyzer import AnalysisError
from tests.decoders import decoder
from tests.tensor_parallel.ranks import IDS, TOKENS, needs_dtensor, rank_of

transformers = pytest.importorskip("transformers")
pytestmark = needs_dtensor

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 120, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STREAM, LOGITS = TOKENS * 64 * 2, TOKENS * 120 * 2  # bytes


def model_of(kind, **fields):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def divided_macs(model, *names, **options):
    """Of these modules on one of four ranks, and of them whole."""
    ranks = (rank_of(model, ranks, **options).report.by_module("macs") for ranks in (4, 1))
    return [[macs[name] for name in names] for macs in ranks]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "mixtral"])
def test_every_layer_is_divided(kind):
    model = model_of(kind, **{"num_local_experts": 4} if kind == "mixtral" else {})
    names = [name for name, _ in model.named_modules() if name.endswith(("self_attn", "lm_head", "mlp", "experts"))]
    names = [name for name in names if not (kind == "mixtral" and name.endswith("mlp"))]  # its router may stay whole
    share, whole = divided_macs(model, *names, trains=True)
    assert len(names) == 3 and [4 * macs for macs in share] == whole


def test_llamas_collectives():
    sent = rank_of(model_of("llama", tie_word_embeddings=True), 4, trains=True).sent
    assert sent == {
        ("forward", "all_reduce", STREAM): 1 + 2,  # the embedding's, and the block's
        ("forward", "all_gather", LOGITS): 1,
        ("backward", "all_reduce", STREAM): 5 + 1,  # one for each colwise layer
    }


def test_a_norm_of_each_head_has_its_gradient_summed():
    plan = {"[qkv]_proj": "colwise", "o_proj": "rowwise", "[qk]_norm": "replicated_with_grad_allreduce"}
    assert rank_of(model_of("qwen3"), 4, plan, trains=True).sent["backward", "all_reduce", 8 * 2] == 2


def test_packed_projections_are_gathered():
    sent = rank_of(model_of("phi3"), 4).sent
    gathered = {nbytes for _, kind, nbytes in sent if kind == "all_gather"}
    assert gathered == {TOKENS * (8 + 2 * 4) * 8 * 2, TOKENS * 2 * 96 * 2, LOGITS}


def test_stacked_experts_by_their_parameters():
    model = model_of("mixtral", num_local_experts=4)
    if not hasattr(model.model.layers[0], "mlp"):
        pytest.skip("these experts are not stacked")
    spelled = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise", "experts": "moe_tp_experts"}
    first, second = (rank_of(model, 4, plan, trains=True) for plan in (spelled, {"experts": "experts"}))
    assert (first.sent, first.report.memory) == (second.sent, second.report.memory)
    assert first.sent["forward", "all_reduce", STREAM] == 1
    assert "every expert is divided by its width" in rank_of(model, 4).notes[0]
    with pytest.raises(AnalysisError, match="96 slices of gate_up_proj in each half of"):
        rank_of(model, 64, spelled)


def test_active_parameters_are_the_whole_models():
    model = model_of("mixtral", num_local_experts=4, num_experts_per_tok=1)
    if not hasattr(model.model.layers[0], "mlp"):
        pytest.skip("these experts are not stacked")
    report = rank_of(model, 4).report
    assert report.params - report.active_params == (4 - 1) * 3 * 64 * 96


def test_lora():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model_of("llama"), peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"]))
    layer = "base_model.model.model.layers.0"
    share, _ = divided_macs(model, f"{layer}.self_attn.q_proj", f"{layer}.mlp.down_proj")
    assert share == [TOKENS * (64 * 16 + 64 * 3 + 3 * 16), TOKENS * (24 * 64 + 24 * 3 + 3 * 64)]


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}])
@pytest.mark.filterwarnings("error:You are calling .generate")
def test_generation(options):
    model, steps = model_of("llama", tie_word_embeddings=True).eval(), 100
    kwargs = {"max_new_tokens": steps, "do_sample": False, **options}
    report = rank_of(model, 4, None, IDS[:1], kwargs, method="generate").report
    tokens = IDS.shape[1] + steps - 1
    assert report.memory.cache == 2 * 1 * tokens * 8 * 2  # keys and values of one head
    assert report.total("comm_bytes") == 3 * tokens * 64 * 2 + steps * 120 * 2
    assert any("steps of decoding were traced" in note for note in report.notes)


def test_a_model_without_a_plan_is_refused():
    with pytest.raises(AnalysisError, match="GPT2LMHeadModel carries no tensor-parallel plan"):
        rank_of(decoder("gpt2"), 2)
