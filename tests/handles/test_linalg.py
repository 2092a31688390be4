from functools import partial

import pytest
import torch
from torch import nn

from analyzer import analyze
from tests.handles.tables import case, table_test

MATRICES = torch.eye(6).repeat(2, 1, 1)

test_forward = table_test(
    {
        "inverse": case(torch.linalg.inv, MATRICES, flops=2 * (2 * 6**3)),
        "cholesky": case(torch.linalg.cholesky, MATRICES, flops=2 * (6**3 // 3)),
        "determinant": case(torch.linalg.det, MATRICES, flops=2 * (2 * 6**3 // 3)),
        "solve": case(torch.linalg.solve, MATRICES, (2, 6, 5), flops=2 * (2 * 6**3 // 3 + 2 * 6**2 * 5)),
        "triangular": case(partial(torch.linalg.solve_triangular, upper=True), MATRICES, (2, 6, 5), flops=2 * 6**2 * 5),
        "qr": case(lambda x: torch.linalg.qr(x)[0], (7, 3), flops=2 * (2 * 7 * 3**2 - 2 * 3**3 // 3)),
        "exponential": case(torch.matrix_exp, MATRICES, flops=2 * 5 * (2 * 6**3)),
        "householder": case(
            torch.linalg.householder_product, (2, 7, 3), (2, 3), flops=2 * (2 * 7 * 3**2 - 2 * 3**3 // 3)
        ),
        "reflect_columns": case(torch.ormqr, (7, 3), (3,), (7, 5), flops=4 * 7 * 5 * 3 - 2 * 5 * 3**2),
        "reflect_rows": case(
            partial(torch.ormqr, left=False), (7, 3), (3,), (5, 7), flops=4 * 5 * 7 * 3 - 2 * 5 * 3**2
        ),
    }
)


@pytest.mark.parametrize("method", ["matrix_exp", "cayley", "householder"])
def test_an_orthogonal_weight_is_counted_whole_in_training(method):
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(6, 6), orthogonal_map=method, use_trivialization=False)
    report = analyze(layer, torch.rand(3, 6), backward=True)
    assert report.unknown_ops == {}
    assert report.total(phase="forward") == 3 * 6 * 6
