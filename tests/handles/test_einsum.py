from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from handles import Op, TensorSpec
from handles.registry import HandleSet
from tests.handles.tables import backward_test, case, counts, table_test


def einsum(equation, *shapes, **expected):
    return case(partial(torch.einsum, equation), *shapes, **expected)


test_forward = table_test(
    {
        "scores": einsum(
            "bhid,bhjd->bhij", (2, 3, 5, 7), (2, 3, 4, 7), macs=2 * 3 * 5 * 4 * 7, activations=2 * 3 * 5 * 4
        ),
        "implicit": einsum("ij, jk", (5, 7), (7, 3), macs=5 * 7 * 3, activations=5 * 3),
        "capitals": einsum("aA,Ab->ab", (5, 7), (7, 3), macs=5 * 7 * 3, activations=5 * 3),
        "ellipsis": einsum(
            "...ij,...jk->...ik", (2, 1, 5, 7), (4, 7, 3), macs=2 * 4 * 5 * 7 * 3, activations=2 * 4 * 5 * 3
        ),
        "ellipsis_implicit": einsum("i...j,j", (5, 2, 7), (7,), macs=5 * 2 * 7, activations=5 * 2),
        "ellipsis_summed": einsum("...i,...j->ij", (2, 4, 5), (2, 4, 3), macs=2 * 4 * 5 * 3, activations=5 * 3),
        "diagonal": einsum("iij,jk->ik", (5, 5, 7), (7, 3), macs=5 * 7 * 3, activations=5 * 3),
        "lone_label": einsum(
            "aij,jk->ik", (4, 5, 7), (7, 3), macs=5 * 7 * 3, flops=2 * 5 * 7 * 3 + (4 - 1) * 5 * 7, activations=5 * 3
        ),
        "contracted_one": einsum("ij,jk->ik", (5, 1), (1, 3), macs=5 * 1 * 3, activations=5 * 3),
        "broadcast_sum": einsum("ij,jk->ik", (5, 1), (7, 3), flops=(7 - 1) * 3 + 5 * 3, category="other"),
        "hadamard": einsum("ij,ij->ij", (5, 7), (5, 7), flops=5 * 7, category="other"),
        "outer_einsum": einsum("i,j->ij", (5,), (7,), flops=5 * 7, category="other"),
        "outer": case(torch.outer, (5,), (7,), flops=5 * 7, category="other"),
        "transpose": einsum("ij->ji", (5, 7)),
        "trace": einsum("ii", (5, 5), flops=5 - 1, category="other"),
        "chain": einsum("ij,jk,kl->il", (2, 7), (7, 5), (5, 9), macs=2 * 7 * 5 + 2 * 5 * 9, activations=2 * 5 + 2 * 9),
        "tensordot": case(
            partial(torch.tensordot, dims=([0, -1], [2, 0])),
            (4, 5, 7),
            (7, 3, 4),
            macs=5 * 3 * 4 * 7,
            activations=5 * 3,
        ),
        "inner": case(torch.inner, (2, 5, 7), (3, 7), macs=2 * 5 * 3 * 7, activations=2 * 5 * 3),
        "bilinear": case(
            nn.Bilinear(5, 7, 6),
            (3, 5),
            (3, 7),
            macs=3 * 6 * (5 * 7 + 7),
            flops=2 * 3 * 6 * (5 * 7 + 7) + 3 * 6,
            activations=3 * 6 * (7 + 1),
        ),
    },
    category="matmul",
)

test_backward = backward_test(
    {
        "einsum": einsum("bij,bkj->bik", (2, 5, 7), (2, 3, 7), macs=2 * (2 * 5 * 3 * 7)),
        # Each of the three gradients meets the weight once; those of the inputs then contract once more.
        "bilinear": case(nn.Bilinear(5, 7, 6), (3, 5), (3, 7), macs=3 * (3 * 6 * 5 * 7) + 3 * 5 * 7 + 3 * 6 * 7),
    }
)


@pytest.mark.parametrize(
    ("path", "macs"),
    [(None, 9 * 7 * 5 + 9 * 5 * 2), ((1, 2, 0, 1), 7 * 5 * 2 + 9 * 7 * 2), ((2, 0, 1, 0), 9 * 7 * 5 * 2)],
)
def test_the_path_sets_the_order(path, macs):
    operands = tuple(map(TensorSpec, [(9, 7), (7, 5), (5, 2)]))
    args = {"equation": "ij,jk,kl->il", "tensors": operands, "path": path}
    assert HandleSet().cost(Op("aten::einsum", operands, (TensorSpec((9, 2)),), args)).macs == macs


SIZES = dict(zip("abcde", (2, 3, 5, 7, 4)))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    terms=st.lists(st.text("abcde", min_size=1, max_size=3), min_size=2, max_size=4),
    kept=st.sets(st.sampled_from("abcde")),
)
def test_equals_the_products_that_torch_runs(terms, kept):
    equation = ",".join(terms) + "->" + "".join(sorted(kept & set("".join(terms))))
    operands = [torch.rand([SIZES[label] for label in term]) for term in terms]
    with FlopCounterMode(display=False) as oracle:
        torch.einsum(equation, *operands)
    assert 2 * counts(partial(torch.einsum, equation), *operands)["macs"] == oracle.get_total_flops()
