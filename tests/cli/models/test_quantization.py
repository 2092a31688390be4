"""Quantized weights from a config or ``--quantize``: their bytes by each library's layout, and the plain counts."""

import json

import pytest
import torch

from analyzer import Estimate
from benchmarks import pipelines

library = pytest.importorskip("transformers")

D, INNER, VOCABULARY = 256, 384, 50
LLAMA = {"model_type": "llama", "hidden_size": D, "intermediate_size": INNER, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "torch_dtype": "bfloat16"}
LLAMA |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}
GPT2 = {"model_type": "gpt2", "n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 50, "torch_dtype": "bfloat16"}
VISION = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LLAVA = {"model_type": "llava", "text_config": LLAMA, "vision_config": {**VISION, "num_attention_heads": 4}}
# (outputs, inputs)
ATTENTION, MLP = [(D, D), (D // 2, D), (D // 2, D), (D, D)], [(INNER, D), (INNER, D), (D, INNER)]
BLOCKS, HEAD = 2 * (ATTENTION + MLP), [(VOCABULARY, D)]
AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_compute_dtype": "bfloat16"}

stacks_experts = pytest.mark.skipif(
    not hasattr(library.models.mixtral.modeling_mixtral, "MixtralExperts"), reason="this release routes in a loop"
)


@pytest.fixture
def count(cli):
    def run(config, quantization=None, options=""):
        cli.write("config.json", {**config, "quantization_config": quantization} if quantization else config)
        return cli.report(f"config.json --seq 5 {options}")

    return run


@pytest.fixture
def estimate(cli):
    def run(config, options):
        cli.write("config.json", config)
        status, _, err = cli(f"estimate config.json {options} -o estimate.json")
        assert status == 0, err
        return Estimate.load("estimate.json")

    return run


def saved(matrices, nbytes):
    return sum(2 * n * k - nbytes(n, k) for n, k in matrices)


def saving(report):
    return 2 * report.params - report.memory.params


def awq(n, k, group=128):
    """qweight and qzeros in int32, and scales in float16, as AutoAWQ's layer has them."""
    return 4 * k * (n // 8) + 4 * (k // group) * (n // 8) + 2 * (k // group) * n


def gptq(n, k, bits=4, group=128):
    """The same in AutoGPTQ's layer, and g_idx."""
    groups = k // (group or k)
    return 4 * (k // 32 * bits) * n + groups * n * bits // 8 + 2 * groups * n + 4 * k


def compressed(weights, ignore=("lm_head",), **group):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **group}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantization", "matrices", "nbytes"),
    [
        ({**AWQ, "bits": 4, "group_size": 64, "version": "GEMM"}, BLOCKS, lambda n, k: awq(n, k, 64)),
        ({**AWQ, "quant_method": " AWQ", "modules_to_not_convert": ["mlp", "gate"]}, 2 * ATTENTION, awq),
        ({**AWQ, "modules_to_not_convert": ["model.layers.0.", "*.self_attn"]}, MLP, awq),
        ({**GPTQ, "bits": 3, "group_size": 32}, BLOCKS, lambda n, k: gptq(n, k, 3, 32)),
        ({**GPTQ, "bits": 8, "group_size": -1}, BLOCKS, lambda n, k: gptq(n, k, 8, None)),
        ({**GPTQ, "lm_head": True}, BLOCKS + HEAD, gptq),
        ({**GPTQ, "modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, 2 * MLP[1:], gptq),
        (
            {**GPTQ, "dynamic": {"-:.*attn.*": {}, r"+:.*\.mlp\..*": {"bits": 8}}},
            2 * MLP,
            lambda n, k: gptq(n, k, 8),
        ),
        ({"quant_method": "fbgemm_fp8"}, BLOCKS, lambda n, k: n * k + 4 * n + 4),
        ({"quant_method": "fp8", "dequantize": True}, [], None),
        (
            compressed({"num_bits": 4, "strategy": "group", "group_size": 64}),
            BLOCKS,
            lambda n, k: n * k // 2 + 2 * n * k // 64,
        ),
        (
            compressed({"num_bits": 8, "type": "float", "strategy": "channel"}, ["re:.*mlp.*"]),
            2 * ATTENTION + HEAD,
            lambda n, k: n * k + 2 * n,
        ),
        (
            compressed({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
            BLOCKS,
            lambda n, k: n * k // 2 + n * k // 16 + 4,
        ),
    ],
)
def test_the_layout_of_a_config(count, quantization, matrices, nbytes):
    assert saving(count(LLAMA, quantization)) == saved(matrices, nbytes)


@pytest.mark.parametrize(
    ("scheme", "nbytes"),
    [
        ("int8", lambda n, k: n * k + 2 * n),
        ("INT4:32", lambda n, k: n * k // 2 + 4 * n * k // 32),
        ("awq", awq),
        ("gptq:64", lambda n, k: gptq(n, k, 4, 64)),
        ("nf4", lambda n, k: n * k // 2 + 4 * n * k // 64 + 16 * 4),
        ("llm_int8", lambda n, k: n * k + 4 * n),
        ("fp8", lambda n, k: n * k + 4 * (n // 128) * (k // 128)),
        ("mxfp4", lambda n, k: n * k // 32 * 17),
        ("none", lambda n, k: 2 * n * k),
    ],
)
def test_a_scheme_takes_the_place_of_the_configs_own(count, scheme, nbytes):
    assert saving(count(LLAMA, {**GPTQ, "bits": 2}, f"--quantize {scheme}")) == saved(BLOCKS, nbytes)


@pytest.mark.parametrize("options", ["", "--device cuda", "--real-weights"])
def test_only_the_bytes_change(count, options):
    plain, packed = count(LLAMA, None, options), count(LLAMA, AWQ, options)
    assert (packed.params, packed.macs, packed.flops) == (plain.params, plain.macs, plain.flops)
    assert plain.total("bytes") - packed.total("bytes") == plain.memory.peak - packed.memory.peak == saved(BLOCKS, awq)


def test_each_step_of_a_generation_reads_the_stored_bytes(count):
    plain, packed = (count(LLAMA, quantization, "--generate 40") for quantization in (None, AWQ))
    assert plain.total("bytes") - packed.total("bytes") == 40 * saved(BLOCKS, awq)


def stored_by_bitsandbytes(model):
    total = 0
    for weight in model.parameters():
        parts, state = [weight, getattr(weight, "SCB", None)], getattr(weight, "quant_state", None)
        while state is not None:
            parts, state = [*parts, state.absmax, state.code, state.offset], state.state2
        total += sum(part.nbytes for part in parts if part is not None)
    return total


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        (LLAMA, {"load_in_4bit": True, "llm_int8_skip_modules": ["down_proj"]}),
        (LLAMA, {"load_in_8bit": True}),
        (GPT2, {"load_in_8bit": True}),
        pytest.param(MIXTRAL, {"load_in_4bit": True}, marks=stacks_experts),
    ],
)
def test_beside_a_model_that_bitsandbytes_has_loaded(count, config, options):
    pytest.importorskip("bitsandbytes")
    build = library.AutoModelForCausalLM
    build.from_config(library.AutoConfig.for_model(**config)).save_pretrained("saved")
    quantization = library.BitsAndBytesConfig(**options)
    real = build.from_pretrained("saved", quantization_config=quantization, device_map="cpu", dtype=torch.bfloat16)
    assert count(config, quantization.to_dict()).memory.params == stored_by_bitsandbytes(real)


@stacks_experts
@pytest.mark.parametrize("config", [LLAMA, MIXTRAL])
@pytest.mark.parametrize("options", [{}, {"weight_block_size": (64, 32), "activation_scheme": "static"}])
def test_beside_the_fp8_layers_of_transformers(count, config, options):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    quantization = library.FineGrainedFP8Config(**options)
    with torch.device("meta"):
        real = library.AutoModelForCausalLM.from_config(library.AutoConfig.for_model(**config))
    replace_with_fp8_linear(real, ["lm_head"], quantization)
    assert count(config, quantization.to_dict()).memory.params == sum(weight.nbytes for weight in real.parameters())


@stacks_experts
def test_mxfp4_takes_only_the_experts(count):
    config = {**MIXTRAL, "model_type": "gpt_oss", "head_dim": 64}
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    report = count(config, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    assert saving(report) == saved(2 * 6 * MLP, lambda n, k: n * k // 32 * 17)
    by_row = count(config, None, "--quantize int8")  # this class has the inputs first
    assert saving(by_row) == saved(2 * (ATTENTION + 6 * MLP), lambda n, k: n * k + 2 * n)


@stacks_experts
@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
def test_one_token_reads_its_own_experts_once(count, experts):
    config = {**MIXTRAL, "experts_implementation": experts}
    plain, packed = (count(config, None, f"--seq 1 {options}") for options in ("", "--quantize awq"))
    assert saving(packed) == saved(2 * (ATTENTION + 6 * MLP), awq)
    copied = 2 * 2 * 2 * 2 * 3 * INNER * D * (experts == "batched_mm")  # the plain model reads and writes them first
    assert plain.total("bytes") - packed.total("bytes") == saved(2 * (ATTENTION + 2 * MLP), awq) + copied
    assert packed.active_params == plain.active_params == plain.params - 2 * 4 * 3 * INNER * D


@stacks_experts
def test_experts_are_listed_by_their_names_in_the_checkpoint(count):
    listed = [[f"block_sparse_moe.experts.{number}.{layer}" for number in range(6) for layer in ("w1", "w2", "w3")]]
    expert = [(2 * INNER, D), (D, INNER)]  # transformers joins w1 and w3, which then share their g_idx
    assert saving(count(MIXTRAL, {**GPTQ, "modules_in_block_to_quantize": listed})) == saved(2 * 6 * expert, gptq)


@pytest.mark.parametrize(
    ("quantization", "options", "dtype", "matrices"),
    [
        (AWQ, "", "float16", BLOCKS),
        ({"quant_method": "mxfp4"}, "--quantize none", "bfloat16", []),
    ],
)
def test_a_quantized_config_without_a_dtype_has_16_bits(count, quantization, options, dtype, matrices):
    report = count({**LLAMA, "torch_dtype": None}, quantization, options)
    assert saving(report) == saved(matrices, awq) and f"built in {dtype}" in " ".join(report.notes)


def test_the_older_name_of_a_compressed_config(count):
    config = {**LLAMA, "compression_config": compressed({"num_bits": 8, "strategy": "channel"})}
    assert saving(count(config)) == saved(BLOCKS, lambda n, k: n * k + 2 * n)


@stacks_experts
def test_bitsandbytes_is_said_to_leave_stacked_experts(count):
    assert any("stacked experts unquantized" in note for note in count(MIXTRAL, NF4).notes)


def test_awq_leaves_a_vision_tower_and_fp8_only_if_it_is_listed(count):
    assert saving(count(LLAVA, AWQ)) == saved(BLOCKS, awq)
    skipped = ["vision_tower", "multi_modal_projector", "language_model.model.layers.1"]  # as older releases named them
    fp8 = {"quant_method": "fp8", "weight_block_size": None}
    assert saving(count(LLAVA, {**fp8, "ignored_layers": skipped})) == saved(ATTENTION + MLP, lambda n, k: n * k + 4)
    assert saving(count(LLAVA, fp8)) > saved(BLOCKS, lambda n, k: n * k + 4)


def test_any_model_with_linear_layers(cli):
    report = cli.report("models.py:mlp --input 2x7 --quantize int8")
    assert report.memory.params == (5 * 7 + 2 * 5) + (3 * 5 + 2 * 3) + 4 * (5 + 3)
    assert "no plain Linear layer" in cli.error("models.py:conv --input 1x3x8x8 --quantize int8")


def test_a_pipeline_whole_or_by_the_config_of_one_part(cli):
    pytest.importorskip("diffusers.pipelines.pipeline_utils", exc_type=ImportError)  # it needs a recent hub client
    folder, line = pipelines.write(cli.folder, "flux", small=True), "flux --steps 2 --resolution 16 --seq 4"
    plain, whole = cli.report(line), cli.report(f"{line} --quantize llm-int8")
    file = folder / "transformer" / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "quantization_config": {"load_in_8bit": True}}))
    part = cli.report(line)
    assert plain.macs == whole.macs == part.macs and whole.memory.params < part.memory.params < plain.memory.params
    saved_in_memory = plain.memory.params - part.memory.params
    assert plain.total("bytes") - part.total("bytes") == 2 * saved_in_memory  # each step reads each weight once


def test_a_model_that_runs_for_real(cli):
    cli.write(
        "branching.py",
        """
        from torch import nn

        class Model(nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y if y.sum().item() < 1e9 else -y

        def build():
            return Model(64, 32, bias=False)
        """,
    )
    plain, packed = (cli.report(f"branching.py:build --input 2x64 --quantize {name}") for name in ("none", "int8"))
    assert packed.memory.params == 64 * 32 + 2 * 32
    assert plain.total("bytes") - packed.total("bytes") == 4 * 64 * 32 - packed.memory.params


@pytest.mark.parametrize("options", ["", "--dtype float32 --autocast bfloat16"])
def test_adapters_on_quantized_weights(estimate, options):
    pytest.importorskip("peft")
    line = "--gpu a100-80gb --seq 8 --train --lora 4"
    plain, packed = estimate(LLAMA, f"{line} {options}"), estimate(LLAMA, f"{line} {options} --quantize nf4")
    assert (packed.report.macs, packed.memory.gradients) == (plain.report.macs, plain.memory.gradients)
    assert packed.memory.params < plain.memory.params / 3
    if options:  # autocast keeps a copy of each plain weight for the backward pass, and none of a quantized one
        assert plain.memory.saved - packed.memory.saved == 2 * sum(n * k for n, k in BLOCKS[3:])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--gpu h100 --seq 8 --quantize fp8", "multiplied in float8"),
        ("--gpu a100-80gb --seq 8 --quantize fp8", "this GPU has no float8 products"),
        ("--gpu h100 --seq 8 --quantize nf4", "unpacked inside each product"),
        ("--gpu h100 --seq 64 --quantize nf4", "into a temporary before each product of over 32 rows"),
    ],
)
def test_a_note_names_the_kernel(estimate, options, said):
    found = estimate(LLAMA, options)
    assert said in " ".join(found.notes) and any("quantized" in reason for reason in found.time.extrapolated)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("config.json --seq 2 --train", "cannot be trained"),
        ("config.json --seq 2 --tracer jit", "jit tracer"),
        ("profile config.json --seq 2 --repeats 1 --peak-flops 1T --bandwidth 1G", "runs the plain layers"),
    ],
)
def test_what_needs_plain_weights_refuses_the_option_and_notes_the_config(cli, line, why):
    cli.write("config.json", {**GPT2, "quantization_config": AWQ})
    assert "--quantize does not apply" in cli.error(f"{line} --quantize int8")
    if "jit" not in line:
        status, _, err = cli(line)
        assert status == 0 and "built unquantized" in err and why in err


@pytest.mark.parametrize(
    ("quantization", "said"),
    [
        ({"quant_method": "hqq"}, "layout of hqq weights is not known"),
        ({**compressed({}), "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "mxfp4"}, "takes none of its layers"),
    ],
)
def test_what_is_not_modelled_gets_a_note(count, quantization, said):
    report = count(LLAMA, quantization)
    assert saving(report) == 0 and said in " ".join(report.notes)


@pytest.mark.parametrize(
    ("quantization", "field"),
    [
        ("awq", "quantization_config"),
        ({"quant_method": 4}, "quant_method"),
        ({"quant_method": "gptq"}, "bits"),
        ({**AWQ, "bits": "four"}, "bits"),
        ({**AWQ, "group_size": 0}, "group_size"),
        ({**AWQ, "modules_to_not_convert": "lm_head"}, "modules_to_not_convert"),
        ({**GPTQ, "dynamic": {"-:(": {}}}, "dynamic"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "bitsandbytes"}, "load_in_4bit"),
        (compressed({"num_bits": 4, "strategy": "group"}), "group_0.weights.group_size"),
    ],
)
def test_a_damaged_config(cli, quantization, field):
    cli.write("config.json", {**LLAMA, "quantization_config": quantization})
    assert field in cli.error("config.json")
    assert saving(cli.report("config.json --seq 1 --quantize none")) == 0


@pytest.mark.parametrize("scheme", ["int3", "int4:0", "int4:", "int4:-1", "mxfp4:16", "int4:²"])
def test_a_wrong_scheme(cli, scheme):
    assert "--quantize" in cli.error(f"models.py:mlp --input 2x7 --quantize {scheme}")


def test_llama_3_8b_under_awq(count):
    config = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    assert round(count({**config, "torch_dtype": "float16"}, AWQ).memory.params / 2**30, 1) == 5.3
