"""Models that import flash_attn. Each has 6 heads of queries and 2 of keys, of width 8."""

import builtins
import importlib.util
import sys

import pytest
import torch

from analyzer.cli.models.flash import attention, padding
from analyzer.cli.models.flash.uses import collecting

pytestmark = pytest.mark.skipif(bool(importlib.util.find_spec("flash_attn")), reason="the real package would answer")

PAIR = 6 * (8 + 8)  # MACs for one query and one key
MODEL = """
import torch
from torch import nn
{imports}

def ends(*values):
    return torch.tensor(values, dtype=torch.int32)

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, q, k, extra=None):
        q, k = q * self.scale, k * self.scale
        {body}

def build(seq=5):
    return Attention(), (torch.ones(3, seq, 6, 8), torch.ones(3, seq, 2, 8), {extra})
"""


@pytest.fixture
def model(cli):
    def write(body, imports="from flash_attn import *", extra=None):
        cli.write("net.py", MODEL.format(imports=imports, body=body, extra=extra))
        return "net.py:build --dtype bfloat16"

    return write


PACKED = "q.flatten(0, 1), k.flatten(0, 1), k.flatten(0, 1)"


@pytest.mark.parametrize(
    ("call", "pairs"),
    [
        ("flash_attn_func(q, k, k, 0.1, causal=True, window_size=(2, 0))", 3 * 5 * 5),
        ("flash_attn_func(q[:, :2], k, k, causal=True)", 3 * 2 * 5),
        ("flash_attn_qkvpacked_func(torch.stack([q, q, q], 2), dropout_p=0.1)", 3 * 5 * 5),
        ("flash_attn_kvpacked_func(q, torch.stack([k, k], 2)[:, :4])", 3 * 5 * 4),
        (f"flash_attn_varlen_func({PACKED}, ends(0, 4, 15), ends(0, 9, 15), 11, 9)", 4 * 9 + 11 * 6),
        (f"flash_attn_varlen_func({PACKED}, ends(0, 4, 8), ends(0, 7, 14), 99, 99)", 2 * 4 * 7),
        ("flash_attn_varlen_qkvpacked_func(torch.stack([q[0]] * 3, 1), ends(0, 2, 5), 3)", 2 * 2 + 3 * 3),
        ("flash_attn_varlen_kvpacked_func(q[0], torch.stack([k[0]] * 2, 1), ends(0, 5), ends(0, 4), 5, 4)", 5 * 4),
    ],
)
def test_each_form_counts_the_pairs_of_its_sequences(cli, model, call, pairs):
    report = cli.report(model(f"return {call}") + " --train")
    assert (report.total(phase="forward"), report.total(phase="backward")) == (pairs * PAIR, 2 * pairs * PAIR)
    assert any("calls flash_attn, which is not installed" in note for note in report.notes)
    assert not any("longest" in note for note in report.notes) and not report.unknown
    assert any("a window" in note for note in report.notes) == ("window_size" in call)


@pytest.mark.parametrize(
    ("arguments", "pairs"),
    [("", 3 * 5), (", cache_seqlens=2", 3 * 2), (", k[:, :1], k[:, :1], cache_seqlens=ends(0, 4, 2)", 1 + 5 + 3)],
)
def test_a_decoding_step_reads_the_filled_part_of_its_cache(cli, model, arguments, pairs):
    body = f"return flash_attn_with_kvcache(q[:, :1], k.clone(), k.clone(){arguments})"
    assert cli.report(model(body)).macs == pairs * PAIR


@pytest.mark.parametrize("lengths", ["torch.empty(3, dtype=torch.int32, device='meta')", "ends(1, 1, 1)"])
def test_lengths_that_are_unknown_or_made_up_count_as_the_longest(cli, model, lengths):
    report = cli.report(model(f"return flash_attn_varlen_func({PACKED}, extra, extra, 11, 9)", extra=lengths))
    assert report.macs == 2 * 11 * 9 * PAIR and any("counts as the longest" in note for note in report.notes)


def test_padding_is_not_counted_once_it_is_taken_out(cli, model):
    body = (
        "x, at, cu, most, _ = unpad_input(q, extra); "
        "return pad_input(flash_attn_varlen_func(x, x, x, cu, cu, most, most), at, 3, 5)"
    )
    imports = "from flash_attn.flash_attn_interface import *; from flash_attn.bert_padding import *"
    report = cli.report(model(body, imports, extra="torch.arange(5) < torch.tensor([[5], [1], [3]])"))
    assert report.macs == (5 * 5 + 1 * 1 + 3 * 3) * PAIR and "real weights" not in cli.last.err


def test_values_are_those_of_attention_written_out():
    x, mask = torch.rand(2, 5, 6, 8), torch.arange(5) < torch.tensor([[2], [4]])
    q, places, ends, longest, _ = padding.unpad_input(x, mask)
    with collecting(set()):
        packed = attention.flash_attn_varlen_func(q, q[:, :2], q[:, 4:], ends, ends, longest, longest, causal=True)
    found = padding.pad_input(packed, places, 2, 5)
    query, key, value = x[1, :4, 3], x[1, :4, 1], x[1, :4, 5]  # head 3 is the first of the second group
    scores = (query @ key.T / 8**0.5).masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf)
    torch.testing.assert_close(found[1, :4, 3], scores.softmax(-1) @ value)
    assert found[0, 2:].count_nonzero() == 0


@pytest.mark.parametrize(
    "body",
    [
        "import flash_attn; assert flash_attn.__version__[0] == '2'; return flash_attn.flash_attn_func(q, k, k)",
        "import flash_attn.flash_attn_interface as fa; return fa.flash_attn_func(q, k, k)",
    ],
)
def test_an_import_inside_forward_leaves_no_trace(cli, model, body):
    before = builtins.__import__, list(sys.meta_path)
    assert cli.report(model(body, imports="")).macs == 3 * 5 * 5 * PAIR
    assert (builtins.__import__, sys.meta_path) == before and "flash_attn" not in sys.modules


def test_libraries_go_on_believing_it_absent(cli, model):
    probes = """
import flash_attn, importlib.util
assert importlib.util.find_spec("flash_attn") is None
try:
    exec("import flash_attn", {"__name__": "diffusers.models.attention"})
except ModuleNotFoundError:
    absent = True
"""
    assert not any("flash_attn" in note for note in cli.report(model("assert absent; return q", probes)).notes)


def test_a_package_that_can_be_imported_is_used(cli, model):
    cli.write("flash_attn/__init__.py", "def flash_attn_func(q, k, v): return q @ q.new_ones(8, 7)")
    report = cli.report(model("return flash_attn_func(q, k, k)"))
    assert report.macs == 3 * 5 * 6 * 8 * 7 and not any("flash_attn" in note for note in report.notes)


@pytest.mark.parametrize(
    ("imports", "body", "said"),
    [
        ("from flash_attn import flash_attn_magic", "pass", "stand-in has no flash_attn.flash_attn_magic"),
        ("from flash_attn.layers.rotary import RotaryEmbedding", "pass", "stand-in has no flash_attn.layers.rotary"),
        ("import flash_attn", "flash_attn.ops.norm(q)", "stand-in has no flash_attn.ops"),
        ("from flash_attn import *", "flash_attn_with_kvcache(q, k, k, block_table=q)", "a call with block_table"),
        ("from flash_attn import *", "flash_attn_func(k, q, q)", "the heads of k and v divide those of q"),
    ],
)
def test_what_it_cannot_count_is_an_error(cli, model, imports, body, said):
    assert said in cli.error(model(body, imports))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_memory_is_that_of_a_fused_kernel_on_cuda(cli, model, dtype):
    name = model("return flash_attn_func(q, k, k, 0.1, causal=True, window_size=(64, 0))")
    report = cli.report(f"{name} --train --seq 4096 --dtype {dtype}")
    one_heads_scores = 4096 * 4096 * getattr(torch, dtype).itemsize
    assert report.memory.device == "cuda" and report.memory.peak < one_heads_scores
    assert any("which the real package refuses" in note for note in report.notes) == (dtype == "float32")


def test_profile_does_not_time_the_stand_in(cli, model, request):
    name = model("return flash_attn_func(q, k, k)")
    assert "profile runs the model for real, and flash_attn is not installed" in cli.error(f"profile {name}")
    cli.write("installed/net.py", (cli.folder / "net.py").read_text())
    (cli.folder / "net.py").unlink()
    sys.path.append(str(cli.folder / "installed"))
    request.addfinalizer(lambda: sys.modules.pop("net"))
    cli.report("net:build")  # an installed module stays imported, with the stand-in's functions
    assert "its stand-in is only for counting" in cli.error("profile net:build")
