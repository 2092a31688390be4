"""``python -m benchmarks.prediction.tensor_decoding``: gpt-fast's tensor-parallel rates, which are in no fit."""

import json
import tempfile
from pathlib import Path

import torch

from analyzer import Parallel, estimate
from analyzer.cli.models.builder import Builder
from analyzer.cli.models.hf import Transformers
from analyzer.cli.options import Request
from benchmarks.prediction.decoding import CONFIGS, GPU, NEW_TOKENS, PROMPT

# gpt-fast divides the blocks, and leaves the embedding and the head whole.
PLAN = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "colwise"),
    **dict.fromkeys(("o_proj", "down_proj"), "rowwise"),
}
# Tokens/s by the number of GPUs. Measured by its authors: github.com/pytorch-labs/gpt-fast, README.md, commit 32971d31.
PUBLISHED = {
    ("Llama-2-7B", "none"): {2: 168.84, 4: 254.02, 8: 328.43},
    ("Llama-2-70B", "none"): {2: 21.32, 4: 38.01, 8: 62.50},
    ("Llama-2-70B", "int8"): {8: 80.44},
    ("Llama-2-70B", "int4:32"): {8: 90.77},
}


def main():
    for (name, scheme), rates in PUBLISHED.items():
        model = _model(name, scheme)
        for ranks, measured in rates.items():
            rate = 1e3 * NEW_TOKENS / _estimate(model, ranks).ms
            print(f"| {name} | {scheme} | {ranks} | {measured:.1f} | {rate:.1f} | {rate / measured - 1:+.1%} |")


def _model(name, scheme):
    request = Request(quantize=scheme)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]), encoding="utf-8")
        return Builder(Transformers(name, folder, request)).built(request, real=False).model


def _estimate(model, ranks):
    prompt, parallel = torch.ones(1, PROMPT, dtype=torch.int64), Parallel(tensor=ranks, tensor_plan=PLAN)
    options = {"gpu": GPU, "compiled": True, "method": "generate", "parallel": parallel}
    return estimate(model, prompt, {"max_new_tokens": NEW_TOKENS}, **options)


if __name__ == "__main__":
    main()
