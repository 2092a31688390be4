import pytest
import torch
import torch.nn.functional as F
from torch import nn

from handles import Op, TensorSpec
from handles.registry import HandleSet
from tests.handles.tables import backward_test, case, counts, table_test


def ints(*shape, dtype=torch.int64):
    return torch.ones(shape, dtype=dtype)


def fused(function, *inputs, macs, outputs, passes):
    return case(function, *inputs, macs=macs, flops=2 * macs + passes * outputs, activations=outputs)


test_forward = table_test(
    {
        "mm": case(torch.mm, (5, 7), (7, 3), macs=5 * 7 * 3, activations=5 * 3),
        "bmm": case(torch.bmm, (2, 5, 7), (2, 7, 3), macs=2 * 5 * 7 * 3, activations=2 * 5 * 3),
        "mv": case(torch.mv, (5, 7), (7,), macs=5 * 7, activations=5),
        "dot": case(torch.dot, (7,), (7,), macs=7, activations=1),
        "vdot": case(torch.vdot, (7,), (7,), macs=7, activations=1),
        "vecdot": case(torch.linalg.vecdot, (5, 1, 7), (3, 7), macs=5 * 3 * 7, activations=5 * 3),
        "vector_vector": case(torch.matmul, (7,), (7,), macs=7, activations=1),
        "vector_batch": case(torch.matmul, (7,), (2, 7, 3), macs=2 * 7 * 3, activations=2 * 3),
        "batch_vector": case(torch.linalg.matmul, (2, 5, 7), (7,), macs=2 * 5 * 7, activations=2 * 5),
        "broadcast": case(torch.matmul, (3, 1, 5, 7), (4, 7, 2), macs=3 * 4 * 5 * 7 * 2, activations=3 * 4 * 5 * 2),
        "empty": case(torch.matmul, (0, 5, 7), (1, 7, 2)),
        "integers": case(torch.mm, ints(5, 7), ints(7, 3), macs=5 * 7 * 3, activations=5 * 3),
        "complex": case(
            torch.mm,
            ints(5, 7, dtype=torch.cfloat),
            ints(7, 3, dtype=torch.cfloat),
            macs=4 * 5 * 7 * 3,
            activations=5 * 3,
        ),
        "linear": case(nn.Linear(7, 5, bias=False), (2, 3, 7), macs=2 * 3 * 7 * 5, activations=2 * 3 * 5),
        "linear_bias": fused(nn.Linear(7, 5), (7,), macs=7 * 5, outputs=5, passes=1),
        "linear_vector_weight": case(F.linear, (3, 7), (7,), macs=3 * 7, activations=3),
        "addmm": fused(torch.addmm, (3,), (5, 7), (7, 3), macs=5 * 7 * 3, outputs=5 * 3, passes=1),
        "addmm_in_place": fused(
            lambda c, a, b: c.clone().addmm_(a, b), (5, 3), (5, 7), (7, 3), macs=5 * 7 * 3, outputs=5 * 3, passes=1
        ),
        "addmm_scaled": fused(
            lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2),
            (3,),
            (5, 7),
            (7, 3),
            macs=5 * 7 * 3,
            outputs=5 * 3,
            passes=3,
        ),
        "baddbmm_no_sum": fused(
            lambda c, a, b: torch.baddbmm(c, a, b, beta=0),
            (3,),
            (2, 5, 7),
            (2, 7, 3),
            macs=2 * 5 * 7 * 3,
            outputs=2 * 5 * 3,
            passes=0,
        ),
        "addbmm": fused(torch.addbmm, (3,), (2, 5, 7), (2, 7, 3), macs=2 * 5 * 7 * 3, outputs=5 * 3, passes=1),
        "addmv": fused(torch.addmv, (5,), (5, 7), (7,), macs=5 * 7, outputs=5, passes=1),
        "addr": fused(torch.addr, (5, 7), (5,), (7,), macs=5 * 7, outputs=5 * 7, passes=1),
        "chain": case(
            lambda *m: torch.linalg.multi_dot(m),
            (9, 7),
            (7, 5),
            (5, 2),
            macs=7 * 5 * 2 + 9 * 7 * 2,
            activations=7 * 2 + 9 * 2,
        ),
    },
    category="matmul",
)

test_backward = backward_test(
    {
        "linear": case(nn.Linear(7, 5), (3, 7), macs=2 * 3 * 7 * 5, flops=4 * 3 * 7 * 5 + (3 - 1) * 5),
        "frozen": case(nn.Linear(7, 5).requires_grad_(False), (3, 7), macs=3 * 7 * 5),
        "batched": case(torch.matmul, (2, 5, 7), (2, 7, 3), macs=2 * (2 * 5 * 7 * 3)),
    }
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("multiply", [torch.sparse.mm, torch.mm, torch.matmul])
def test_a_sparse_operand_costs_its_stored_entries(layout, multiply):
    assert counts(multiply, torch.eye(5, 7).to_sparse(layout=layout), (7, 3))["macs"] == 5 * 3


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_layer_costs_what_a_float_one_does():
    model = nn.Sequential(nn.Linear(7, 5, bias=False))
    assert counts(torch.ao.quantization.quantize_dynamic(model), (2, 3, 7)) == counts(model, (2, 3, 7))


def cost(name, out, **args):
    args = {key: TensorSpec(value) if isinstance(value, tuple) else value for key, value in args.items()}
    inputs = tuple(value for value in args.values() if isinstance(value, TensorSpec))
    return HandleSet().cost(Op(name, inputs, (TensorSpec(out),), args))


def nested(shape, *parts):
    return TensorSpec(shape, stored=sum(rows * columns for rows, columns in parts), parts=parts)


@pytest.mark.parametrize(
    ("name", "a", "b", "out", "macs"),
    [
        ("_grouped_mm", (24, 16), (3, 16, 8), (24, 8), 24 * 16 * 8),
        ("_grouped_mm", (3, 5, 16), (3, 16, 8), (3, 5, 8), 3 * 5 * 16 * 8),
        ("_grouped_mm", (3, 5, 16), (16, 24), (5, 24), 5 * 16 * 24),
        ("_grouped_mm", (5, 48), (48, 8), (3, 5, 8), 5 * 48 * 8),
        ("_scaled_mm", (5, 32), (32, 16), (5, 16), 5 * 32 * 16),
        ("_scaled_mm", TensorSpec((5, 32), "float4_e2m1fn_x2"), (32, 16), (5, 16), 5 * 64 * 16),
        ("_int_mm", (24, 16), (16, 8), (24, 8), 24 * 16 * 8),
        ("_weight_int8pack_mm", (5, 32), (16, 32), (5, 16), 5 * 32 * 16),
        ("_weight_int4pack_mm", (5, 128), (2, 1, 32, 4), (5, 16), 5 * 128 * 16),
        ("mm", (3, 5), TensorSpec((5, 7), stored=4), (3, 7), 3 * 4),
        ("bmm", nested((2, 5, 7), (5, 7), (2, 7)), (2, 7, 3), (2, 5, 3), (5 + 2) * 7 * 3),
        ("bmm", nested((2, 5, 7), (5, 7), (2, 7)), nested((2, 7, 4), (7, 3), (7, 4)), (2, 5, 4), 5 * 7 * 3 + 2 * 7 * 4),
    ],
)
def test_kernels_by_their_shapes(name, a, b, out, macs):
    assert cost(f"aten::{name}", out, self=a, mat2=b).macs == macs


def test_a_scaled_addmm_costs_what_a_float_one_does():
    operands = {"self": (5, 16), "mat1": TensorSpec((5, 32), "float8_e4m3fn"), "mat2": (32, 16)}
    found = cost("aten::_scaled_addmm_", (5, 16), **operands, beta=1, alpha=2)
    assert (found.macs, found.flops) == (5 * 32 * 16, 2 * 5 * 32 * 16 + 2 * 5 * 16)


def test_two_sparse_operands_are_unknown():
    assert cost("aten::mm", (5, 3), self=TensorSpec((5, 7), stored=4), mat2=TensorSpec((7, 3), stored=2)) is None
