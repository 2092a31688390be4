"""What the command asks of the hub, as seen by a mock of it on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from analyzer import AnalysisError, Report
from analyzer.cli.models.hf_hub import parse_address

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
LLAMA = {**SMALL, "model_type": "llama"}
KERNEL = "kernels-community/flash-attn"
VISION = {**SMALL, "model_type": "clip_vision_model", "_attn_implementation": KERNEL}
LOCAL = {
    "flash": {**LLAMA, "attn_implementation": "flash_attention_2"},
    "named": {**LLAMA, "attn_implementation": KERNEL},
    "private": {**LLAMA, "_attn_implementation": KERNEL, "_attn_implementation_internal": KERNEL},
    "inner": {"model_type": "llava", "text_config": {**LLAMA, "attn_implementation": KERNEL}, "vision_config": VISION},
    "each": {
        "model_type": "llava",
        "text_config": LLAMA,
        "vision_config": VISION,
        "attn_implementation": {"text_config": KERNEL, "vision_config": "eager"},
    },
    "experts": {**LLAMA, "model_type": "mixtral", "num_key_value_heads": 4, "experts_implementation": "sonicmoe"},
    "rwkv": {**SMALL, "model_type": "rwkv"},
    "mamba": {**SMALL, "model_type": "mamba"},
}
RESNET = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "embedding_size": 8}
HOSTED = {
    ("org/tiny", "main"): LLAMA,
    ("org/tiny", "v2"): {**LLAMA, "vocab_size": 70},
    ("org/backbone", "main"): RESNET,
}
COMMITS = {hashlib.sha1(repr(key).encode()).hexdigest(): key for key in HOSTED}
LINES = {
    **{name: f"{name} --seq 4" for name in LOCAL},
    "timed": "profile rwkv --seq 4 --repeats 1 --peak-flops 1T --bandwidth 1G",
    "asks": "asks --seq 4",
    "main": "hf:org/tiny",
    "page": "https://huggingface.co/org/tiny/tree/main",
    "flag": "hf:org/tiny --revision v2",
    "at": "hf:org/tiny@v2",
    "tree": "hf:https://huggingface.co/org/tiny/tree/v2",
    "absent": "hf:org/tiny@v3",
    "backbone": "backbone --resolution 32",
}
# One process runs every line, since the client reads its address as it is imported.
SCRIPT = """
import json, os, sys, urllib.request
import huggingface_hub
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.rwkv import modeling_rwkv
from analyzer.cli import main

modeling_rwkv.is_torch_cuda_available = lambda: True  # it looks for its kernel only beside a GPU
modeling_gpt2.GPT2MLP.forward = lambda self, x: huggingface_hub.hf_hub_download("org/tiny", "weights.bin")
statuses = {}
for name, line in json.loads(sys.argv[1]).items():
    urllib.request.urlopen(f"{os.environ['HF_ENDPOINT']}/next/{name}").close()
    statuses[name] = main([*line.split(), "-o", f"{name}.json"])
print(json.dumps(statuses))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, seen = unquote(self.path.partition("?")[0]), self.server.seen
        if path.startswith("/next/"):
            seen[path.removeprefix("/next/")] = []
            return self.reply(200, {})
        seen[next(reversed(seen))].append(path)
        file = re.fullmatch(r"/(org/\w+)/resolve/(\w+)/config\.json", path)
        asked = file or re.fullmatch(r"/api/models/(org/\w+)(?:/revision/(\w+))?", path)
        key = asked and COMMITS.get(asked[2], (asked[1], asked[2] or "main"))
        if key not in HOSTED:
            return self.reply(404, {}, {"X-Error-Code": "RevisionNotFound" if asked else "RepoNotFound"})
        commit = next(commit for commit in COMMITS if COMMITS[commit] == key)
        self.reply(
            200, HOSTED[key] if file else {"id": key[0], "sha": commit}, {"X-Repo-Commit": commit, "ETag": commit}
        )

    do_HEAD = do_POST = do_GET

    def reply(self, status, data, headers=()):
        body = json.dumps(data).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """For each line: its exit status, the requests that it made, and its saved result. Then all of stderr."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("hub")
    upernet = {"model_type": "upernet", "architectures": ["UperNetForSemanticSegmentation"], "hidden_size": 8}
    upernet |= {"backbone": "org/backbone", "use_pretrained_backbone": True, "use_auxiliary_head": False}
    asks = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1}
    for name, config in {**LOCAL, "asks": asks, "backbone": upernet}.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    (folder / "ninja").write_text("#!/bin/sh\necho 1.11\n")  # RWKV looks for this too
    (folder / "ninja").chmod(0o755)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.seen = {"import": []}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not re.match("HF_|TRANSFORMERS_", name)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder / "home")}
        env |= {"PATH": f"{folder}{os.pathsep}{env['PATH']}", "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        words = [sys.executable, "-c", SCRIPT, json.dumps(LINES)]
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    statuses = json.loads(done.stdout.splitlines()[-1])
    return {name: (statuses[name], server.seen[name], Path(folder, f"{name}.json")) for name in LINES}, done.stderr


@pytest.mark.parametrize("name", [*LOCAL, "timed"])
def test_a_config_that_names_a_kernel_asks_the_hub_for_nothing(ran, name):
    results, err = ran
    assert results[name][:2] == (0, []), err


def test_a_request_from_inside_a_model_fails_unsent(ran):
    assert ran[0]["asks"][:2] == (2, [])


@pytest.mark.parametrize(("name", "vocabulary"), [("main", 50), ("page", 50), ("flag", 70), ("at", 70), ("tree", 70)])
def test_a_revision_is_fetched_and_only_its_config(ran, name, vocabulary):
    status, requests, file = ran[0][name]
    assert status == 0, ran[1]
    assert Report.load(file).total(module="lm_head") == 128 * 24 * vocabulary
    assert requests and all(re.search(r"^/api/models/org/tiny|/config\.json$", path) for path in requests)


def test_the_revision_is_in_the_name_and_a_wrong_one_is_named(ran):
    results, err = ran
    assert Report.load(results["flag"][2]).model_name == Report.load(results["at"][2]).model_name == "hf:org/tiny@v2"
    assert results["absent"][0] == 2 and "check the id, the revision" in err


def test_a_backbone_on_the_hub_gives_its_config_and_no_weights(ran):
    status, requests, _ = ran[0]["backbone"]
    assert status == 0, ran[1]
    assert requests and all(re.search(r"^/api/models/org/backbone|/config\.json$", path) for path in requests)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("gpt2", ("gpt2", None, "")),
        ("a/b.c@refs/pr/1", ("a/b.c", "refs/pr/1", "")),
        ("https://huggingface.co/a/b/", ("a/b", None, "")),
        ("https://huggingface.co/gpt2/tree/main", ("gpt2", "main", "")),
        ("hf.co/a/b/tree/v1.0/?library=transformers", ("a/b", "v1.0", "")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", ("a/b", "refs/pr/1", "")),
        ("https://huggingface.co/a/b/tree/main/text_encoder", ("a/b", "main", "text_encoder")),
        ("https://huggingface.co/a/b/blob/main/config.json", ("a/b", "main", "")),
    ],
)
def test_addresses(text, address):
    assert parse_address(text, None) == address


@pytest.mark.parametrize(
    ("text", "cause"), [("a/b@v1", "keep one"), ("a/b@", "lacks a branch"), ("hf.co/datasets/a/b", "model's page")]
)
def test_bad_addresses(text, cause):
    with pytest.raises(AnalysisError, match=cause):
        parse_address(text, "v2")
