from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from handles import Op, TensorSpec
from handles.registry import HandleSet
from tests.handles.tables import backward_test, case, counts, numbers, table_test

sdpa = F.scaled_dot_product_attention


def dense(rows, keys, d_qk, d_v, dropout=0):
    macs = rows * keys * (d_qk + d_v)
    return {
        "macs": macs,
        "flops": 2 * macs + (1 + dropout) * rows * keys + rows * (5 * keys - 2),
        "fvcore": macs,
        "thop": macs + rows * (2 * keys - 1),
        "activations": rows * (keys + d_v),
    }


QKV = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)

test_forward = table_test(
    {
        "unequal_widths": case(sdpa, *QKV, **dense(2 * 3 * 5, 7, 8, 4)),
        "causal": case(partial(sdpa, is_causal=True), *QKV, **dense(2 * 3 * 5, 7, 8, 4)),
        "masked": case(sdpa, *QKV, torch.ones(5, 7, dtype=torch.bool), **dense(2 * 3 * 5, 7, 8, 4)),
        "dropout": case(partial(sdpa, dropout_p=0.1), *QKV, **dense(2 * 3 * 5, 7, 8, 4, dropout=1)),
        "grouped_query": case(partial(sdpa, enable_gqa=True), (2, 6, 5, 8), *QKV[1:], **dense(2 * 6 * 5, 7, 8, 4)),
        "broadcast_query": case(sdpa, (1, 3, 5, 8), *QKV[1:], **dense(2 * 3 * 5, 7, 8, 4)),
        "unbatched": case(sdpa, (5, 8), (7, 8), (7, 4), **dense(5, 7, 8, 4)),
    },
    category="attention",
)

test_backward = backward_test(
    {
        "fused": case(sdpa, (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), macs=2 * (2 * 3 * 5 * 7 * (8 + 8))),
        "unfused": case(sdpa, *QKV, macs=2 * (2 * 3 * 5 * 7 * (8 + 4))),
        "grouped_query": case(
            partial(sdpa, enable_gqa=True), (2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), macs=2 * (2 * 6 * 5 * 7 * 16)
        ),
    }
)

SIZE = st.integers(1, 6)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(heads=SIZE, share=SIZE, queries=SIZE, keys=SIZE, d_qk=SIZE, d_v=SIZE)
def test_equals_its_unfused_form(heads, share, queries, keys, d_qk, d_v):
    def unfused(q, k, v):
        k, v = k.repeat_interleave(share, 1), v.repeat_interleave(share, 1)
        return (q @ k.mT * 0.3).softmax(-1) @ v

    shapes = (2, heads * share, queries, d_qk), (2, heads, keys, d_qk), (2, heads, keys, d_v)
    assert counts(partial(sdpa, enable_gqa=True), *shapes) == counts(unfused, *shapes)


def cost(name, query, key, value, **args):
    q, k, v = (spec if isinstance(spec, TensorSpec) else TensorSpec(spec) for spec in (query, key, value))
    return HandleSet().cost(Op(name, (q, k, v), (), {"query": q, "key": k, "value": v, "dropout_p": 0.0, **args}))


LENGTH_FIRST = (2, 5, 3, 8), (2, 7, 3, 8), (2, 7, 3, 4)


@pytest.mark.parametrize(
    ("forward", "backward", "shapes"),
    [
        *(
            (f"aten::_scaled_dot_product_{kernel}", f"aten::_scaled_dot_product_{kernel}_backward", QKV)
            for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
        ),
        ("higher_order::flex_attention", "higher_order::flex_attention_backward", QKV),
        ("aten::_cudnn_attention_forward", "aten::_cudnn_attention_backward", QKV),
        ("aten::_flash_attention_forward", "aten::_flash_attention_backward", LENGTH_FIRST),
        ("aten::_efficient_attention_forward", "aten::_efficient_attention_backward", LENGTH_FIRST),
    ],
)
def test_every_kernel_costs_the_same(forward, backward, shapes):
    expected = dense(2 * 3 * 5, 7, 8, 4)
    assert numbers(cost(forward, *shapes)) == expected
    assert cost(backward, *shapes).macs == 2 * expected["macs"]


def test_a_nested_batch_sums_its_items():
    x = TensorSpec((2, 3, 5, 8), stored=3 * (5 + 2) * 8, parts=((3, 5, 8), (3, 2, 8)))
    assert cost("aten::scaled_dot_product_attention", x, x, x).macs == 3 * (5 * 5 + 2 * 2) * (8 + 8)


def test_a_paged_cache_is_unknown():
    paged = partial(cost, "aten::_flash_attention_forward", (5, 3, 8), (9, 16, 3, 8), (9, 16, 3, 8))
    lengths = {"cum_seq_q": TensorSpec((2,), "int32"), "seqused_k": TensorSpec((1,), "int32")}
    assert paged(**lengths, block_table=TensorSpec((1, 4), "int32")) is None


@pytest.mark.parametrize("kernel", ["_flash_attention_forward", "_cudnn_attention_forward_no_dropout_inplace"])
def test_packed_sequences_are_unknown_unless_there_is_one(kernel):
    packed = partial(cost, f"aten::{kernel}", (5, 3, 8), (7, 3, 8), (7, 3, 8))
    assert packed(cum_seq_q=TensorSpec((2,), "int32")).macs == 3 * 5 * 7 * (8 + 8)
    assert packed(cum_seq_q=TensorSpec((3,), "int32")) is None


def test_fused_multi_head_attention_equals_the_layer():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)
    weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias

    def fused(x, *weights):
        return torch._native_multi_head_attention(x, x, x, 8, 2, *weights, need_weights=False)[0]

    x = torch.rand(3, 5, 8)
    assert counts(fused, x, *weights) == counts(layer, x, x, x, None, False)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_fused_encoder_layer_equals_the_layer(activation):
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation=activation, batch_first=True).eval().requires_grad_(False)
    weights = [*layer.self_attn.parameters()]
    weights += [p for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in part.parameters()]

    def fused(x, *w):
        return torch._transformer_encoder_layer_fwd(x, 8, 2, *w[:4], activation == "gelu", False, 1e-5, *w[4:])

    assert counts(fused, (3, 5, 8), *weights) == counts(layer, (3, 5, 8))
