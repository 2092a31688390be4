import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.predict.speed.cards import L2, SMS, backward_demands, card, demands, floats, total

SHAPE, NBYTES = (6, 16, 20, 48), 4 * 6 * 16 * 20 * 48


def passes(found, nbytes=NBYTES):
    """Over the input. The statistics and weights are small beside it."""
    return pytest.approx(total(found, "bytes") / nbytes, abs=0.1)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.BatchNorm2d(16).eval(), 2),
        (nn.BatchNorm2d(16), 1 + 2),  # the statistics come first
        (nn.GroupNorm(4, 16), 1 + 2),
        (nn.LayerNorm(48), 2),
        (nn.Softmax(-1), 2),
        (lambda x: x.sum(), 1),
        (lambda x: x.mean((2, 3)), 1),
        (lambda x: x.amax(0), 1 + 1 / 6),
    ],
)
def test_passes_over_the_input(model, expected):
    assert passes(demands(model, floats(*SHAPE))) == expected


def test_a_batch_norms_gradient_reads_both_operands_twice():
    def body(x, weight):
        return F.batch_norm(x, None, None, weight, training=True).sin()

    assert passes(backward_demands("batch_norm", body, floats(*SHAPE), floats(16))) == 2 * 2 + 1


def test_a_layer_norms_weight_takes_a_second_pass_backward():
    def backward(*weight):
        return backward_demands(
            "layer_norm", lambda x, *w: F.layer_norm(x, (480,), *w).sin(), floats(192, 480), *weight
        )

    assert (passes(backward()), passes(backward(floats(480)))) == (3, 3 + 2)


@pytest.mark.parametrize("function", [lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: x.softmax(-1)])
def test_an_input_that_is_not_contiguous_is_copied_first(function):
    assert passes(demands(function, floats(6, 16, 20, 48).transpose(1, 2))) == 2 + 2


def test_a_long_row_is_read_again_only_where_the_cache_misses():
    x = floats(4 * SMS, L2)
    cached, missed = (demands(nn.Softmax(-1), x, gpu=card(l2_cache=size)) for size in (1000 * L2, L2))
    assert (passes(cached, x.nbytes), passes(missed, x.nbytes)) == (2, 2 + 2)


def test_a_few_rows_cannot_fill_the_chip():
    one, two, many = (demands(nn.LayerNorm(4096), torch.ones(rows, 4096))[0].busy for rows in (1, 2, 100 * SMS))
    assert 2 * one == two <= 2 / SMS < many == 1


def test_a_short_softmax_is_padded_to_a_power_of_two():
    elements = [total(demands(nn.Softmax(-1), floats(7, length)), "elements") for length in (128, 129, 256)]
    assert elements == [7 * 128, 7 * 256, 7 * 256]
