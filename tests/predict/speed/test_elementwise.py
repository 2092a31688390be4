import pytest
import torch
import torch.nn.functional as F

from tests.predict.speed.cards import demands, floats, halves, total

N = 24 * 40


@pytest.mark.parametrize(
    ("function", "nbytes", "launches"),
    [
        (lambda x, y: x.relu(), 4 * 2 * N, 1),
        (lambda x, y: x.relu_(), 4 * 2 * N, 1),
        (lambda x, y: x + y, 4 * 3 * N, 1),
        (lambda x, y: x * x, 4 * 2 * N, 1),
        (lambda x, y: x + y[0], 4 * (2 * N + 40), 1),
        (lambda x, y: x + y[0].expand(24, 40), 4 * (2 * N + 40), 1),
        (lambda x, y: x > y, (4 + 4 + 1) * N, 1),
        (lambda x, y: x.half(), (4 + 2) * N, 1),
        (lambda x, y: x.copy_(y), 4 * 2 * N, 1),
        (lambda x, y: torch.zeros_like(x), 4 * N, 1),
        (lambda x, y: x.T.contiguous(), 4 * 2 * N, 1),
        (lambda x, y: x.T.reshape(-1), 4 * 2 * N, 1),
        (lambda x, y: x.reshape(40, 24).T[1:], 0, 0),
        (lambda x, y: x.contiguous().float(), 0, 0),
        (lambda x, y: F.dropout(x, 0.1), (4 + 4 + 1) * N, 1),
        (lambda x, y: F.dropout(x, 0.1, training=False), 0, 0),
        (lambda x, y: torch.cat([x, y[:5]]), 4 * 2 * (24 + 5) * 40, 1),
        (lambda x, y: F.pad(x, (1, 2)), 4 * (24 * 43 + 2 * N), 2),
        (lambda x, y: x.roll((1, 2), (0, 1)), 2 * 4 * 2 * N, 2),
    ],
)
def test_bytes_and_launches(function, nbytes, launches):
    found = demands(function, floats(24, 40), floats(24, 40))
    assert (total(found, "bytes"), total(found, "launches"), total(found, "flops")) == (nbytes, launches, 0)


def test_how_the_operands_lie_chooses_the_kernel():
    def family(function):
        return demands(function, halves(24, 40), halves(24, 40), halves(40, 24))[0].family

    alike = family(lambda x, y, z: x + y)
    assert family(lambda x, y, z: x.T + y.T) == alike
    assert len({alike, family(lambda x, y, z: x + z.T), family(lambda x, y, z: x + y[0])}) == 3
