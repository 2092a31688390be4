from functools import partial

import torch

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
    }
)
