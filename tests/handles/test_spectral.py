import pytest
import torch

from analyzer import analyze
from tests.handles.tables import Apply, case, table_test

SQUARE, TALL = torch.eye(6).repeat(2, 1, 1), (9, 3)
THIN_SVD = 14 * 9 * 3**2 + 8 * 3**3

test_forward = table_test(
    {
        "symmetric_values": case(torch.linalg.eigvalsh, SQUARE, flops=2 * (4 * 6**3 // 3)),
        "symmetric_vectors": case(lambda x: torch.linalg.eigh(x)[1], SQUARE, flops=2 * 9 * 6**3),
        "values": case(torch.linalg.eigvals, SQUARE, flops=2 * 10 * 6**3),
        "vectors": case(lambda x: torch.linalg.eig(x)[1], SQUARE, flops=2 * 25 * 6**3),
        "singular_values": case(torch.linalg.svdvals, TALL, flops=4 * 9 * 3**2 - 4 * 3**3 // 3),
        "wide": case(torch.linalg.svdvals, (3, 9), flops=4 * 9 * 3**2 - 4 * 3**3 // 3),
        "thin": case(lambda x: torch.linalg.svd(x, full_matrices=False)[0], TALL, flops=THIN_SVD),
        "full": case(lambda x: torch.linalg.svd(x)[0], TALL, flops=4 * 9**2 * 3 + 8 * 9 * 3**2 + 9 * 3**3),
        "pseudoinverse": case(torch.linalg.pinv, TALL, flops=THIN_SVD + 9 * 3 * 2 * 3),
    }
)


def test_least_squares():
    report = analyze(Apply(lambda a, b: torch.linalg.lstsq(a, b).solution), (torch.rand(9, 3), torch.rand(9, 5)))
    assert (report.macs, report.flops) == (0, 2 * 9 * 3**2 - 2 * 3**3 // 3 + 5 * 4 * 9 * 3)


@pytest.mark.parametrize(
    "function", [torch.linalg.eigh, torch.linalg.svdvals, torch.pinverse, torch.linalg.matrix_rank]
)
def test_a_note_says_that_the_count_is_a_typical_one(function):
    report = analyze(Apply(function), torch.empty(6, 6, device="meta"))
    assert report.unknown_ops == {}
    assert ["textbook count" in note for note in report.notes] == [True]


def test_the_pseudoinverse_obeys_autocast():
    x = torch.rand(9, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert analyze(Apply(torch.linalg.pinv), x).memory.outputs == torch.linalg.pinv(x).nbytes
