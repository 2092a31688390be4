"""A long generation and a long context: a full-size model's counts, and the command's time beside a short one's."""

import subprocess
import sys

import pytest

from analyzer import analyze
from benchmarks import zoo
from benchmarks.timing import beside, medians

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(("new", "expected"), [(256, 5_599_127_404_544), (4096, 37_122_341_863_424)])
def test_llama_8b_by_formula(new, expected):
    layer, head = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 4096 * 128256
    pairs = 512 * 512 + sum(range(513, 512 + new))
    assert 32 * ((511 + new) * layer + 2 * 4096 * pairs) + new * head == expected
    given = zoo.tokens(512)["input_ids"]
    assert analyze(zoo.llama(zoo.LLAMA_8B), given, {"max_new_tokens": new}, method="generate").macs == expected


def ratio(config, short, long, folder, show):
    """Of the whole command's times, imports included."""
    config.save_pretrained(folder)

    def command(options):
        line = [sys.executable, "-m", "analyzer", str(folder), *options.split()]
        return lambda: subprocess.run(line, check=True, capture_output=True)

    seconds = medians({short: command(short), long: command(long)}, repeats=3, warmups=0)
    show(f"{config.model_type}: {beside(seconds)}")
    return seconds[long] / seconds[short]


@pytest.mark.timing
@pytest.mark.parametrize("name", ["Llama", "Mistral"])  # Mistral's window ends at 4,096
def test_a_long_answer_takes_little_longer(name, tmp_path, show):
    config = getattr(transformers, f"{name}Config")(**zoo.LLAMA_8B, num_key_value_heads=8, vocab_size=128256)
    assert ratio(config, "--seq 512 --generate 16", "--seq 512 --generate 4096", tmp_path, show) <= 1.5


@pytest.mark.timing
@pytest.mark.parametrize("name", ["Qwen3Next", "Jamba", "Mamba"])
def test_a_long_context_takes_little_longer(name, tmp_path, show):
    assert ratio(getattr(transformers, f"{name}Config")(), "--past 128", "--past 131072", tmp_path, show) <= 2
