import logging

import pytest

from analyzer.estimates import Estimate

pytest.importorskip("peft")

LLAMA = {"model_type": "llama", "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 50}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "torch_dtype": "bfloat16"}


@pytest.fixture
def predict(cli):
    cli.write("llama/config.json", LLAMA)

    def predict(line):
        cli.last = cli(f"estimate {line} --gpu h100 --lora 3 -o last.json")
        assert cli.last.status == 0, cli.last.err
        return Estimate.load("last.json")

    return predict


@pytest.mark.parametrize(
    ("line", "widths", "layers"),
    [
        ("llama", 2 * ((24 + 24) + (24 + 12)), "4 of its layers: q_proj, v_proj"),
        ("llama --lora-targets k_proj,up_proj", 2 * ((24 + 12) + (24 + 40)), "4 of its layers: k_proj, up_proj"),
        ("llama --lora-targets all-linear", 2 * (2 * (24 + 24) + 2 * (24 + 12) + 3 * (24 + 40)), "14 of its layers"),
        ("models.py:mlp --dtype float16", (7 + 5) + (5 + 3), "2 of its layers: 0, 2"),
        ("models.py:attention --input 1x4x8", 2 * (8 + 16), "2 of its layers: linear1, linear2"),
    ],
)
def test_only_adapters_are_trained_and_in_float32(cli, predict, line, widths, layers):
    found = predict(line)
    assert found.report.trainable_params == 3 * widths and found.report.memory.gradients == 4 * 3 * widths
    assert any(layers in note for note in found.notes) and "real weights" not in cli.last.err


def test_dropout_and_checkpointing(predict):
    plain, dropping = (predict(f"llama --seq 9 {more}").report for more in ("", "--lora-dropout 0.1"))
    # Each adapter keeps a mask of booleans, but for the first layer's two, whose input needs no gradient.
    assert dropping.memory.saved - plain.memory.saved == 2 * 9 * 24
    recomputing = predict("llama --seq 9 --checkpoint").report
    assert recomputing.memory.gradients == plain.memory.gradients and recomputing.total(phase="recompute") > 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llama --lora-targets q_proj,vproj", "'v_proj'"),
        ("llama --lora-targets mlp", "peft cannot adapt llama"),
        ("models.py:conv", "has no Linear layer"),
        ("tuned.py:build", "it has adapters already"),
    ],
)
def test_what_cannot_be_adapted(cli, predict, line, said):
    adapted = "peft.get_peft_model(nn.Sequential(nn.Linear(7, 5)), peft.LoraConfig(target_modules=['0']))"
    cli.write("tuned.py", f"import peft\nfrom torch import nn\nbuild = lambda: {adapted}")
    assert said in cli.error(f"estimate {line} --gpu h100 --lora 3")


@pytest.mark.parametrize(
    ("options", "is_said"),
    [("--quantize nf4", True), ("--quantize nf4 --dtype float32", False), ("--quantize gptq", False), ("", False)],
)
def test_a_note_says_that_peft_may_cast_the_other_weights(predict, options, is_said):
    assert ("--dtype float32 --autocast bfloat16" in " ".join(predict(f"llama --seq 4 {options}").notes)) == is_said


def test_warnings_of_what_peft_imports_are_not_shown(predict, monkeypatch, caplog):
    """They come with the first import alone, so they are given again here."""
    import peft

    loggers = [logging.getLogger(name) for name in ("bitsandbytes.backends.cpu.ops", "kernels.hf_hub")]
    adapt = peft.get_peft_model

    def warn():
        for logger in loggers:
            logger.warning("no kernel")

    monkeypatch.setattr(peft, "get_peft_model", lambda *args: warn() or adapt(*args))
    predict("models.py:mlp")
    assert "no kernel" not in caplog.text
    warn()
    assert caplog.text.count("no kernel") == 2
