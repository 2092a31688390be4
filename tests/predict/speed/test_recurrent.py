import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from tests.predict.speed.cards import backward_demands, card, demands, floats, total

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "lstm": (nn.LSTM(5, 7), 4 * 7 * (5 + 7), 1),
    "gru without biases": (nn.GRU(5, 7, bias=False), 3 * 7 * (5 + 7), 1),
    "two layers": (nn.RNN(5, 7, 2), 7 * (5 + 7) + 7 * (7 + 7), 2),
    "both ways": (nn.GRU(5, 7, 2, bidirectional=True), 2 * 3 * 7 * ((5 + 7) + (14 + 7)), 4),
    "projected": (nn.LSTM(5, 7, proj_size=3), 4 * 7 * (5 + 3) + 3 * 7, 2),
}


def products(*args, **options):
    return [demand for demand in demands(*args, **options) if demand.flops]


@pytest.mark.parametrize(("layer", "weights", "in_turn"), LAYERS.values(), ids=LAYERS)
def test_each_token_meets_each_weight_and_the_states_take_launches_for_each_step(layer, weights, in_turn):
    short, long = (products(layer, torch.ones(steps, 2, 5)) for steps in (9, 10))
    assert total(short, "flops") == 2 * 9 * 2 * weights
    assert total(long, "launches") - total(short, "launches") == 2 * in_turn
    assert total(backward_demands("rnn", layer, torch.ones(9, 2, 5)), "flops") == 2 * 2 * 9 * 2 * weights


def test_batch_first_changes_nothing():
    assert products(nn.GRU(5, 7, batch_first=True), torch.ones(2, 9, 5)) == products(nn.GRU(5, 7), torch.ones(9, 2, 5))


def test_a_packed_batch_has_no_padding():
    packed = pack_sequence([torch.ones(steps, 5) for steps in (6, 4, 1)])
    assert total(products(nn.GRU(5, 7), packed), "flops") == 2 * (6 + 4 + 1) * 3 * 7 * (5 + 7)


def test_the_same_tokens_in_more_steps_fill_fewer_tiles():
    layer = nn.LSTM(64, 256, device="meta")
    long, wide = (products(layer, floats(*shape, 64)) for shape in ((512, 1), (2, 256)))
    assert total(long, "flops") == total(wide, "flops")
    assert total(long, "padded_flops") > 4 * total(wide, "padded_flops")


def test_weights_beyond_the_cache_are_read_in_each_step():
    layer, x = nn.RNN(8, 1024, device="meta"), floats(9, 2, 8)
    cached, missed = (total(products(layer, x, gpu=card(l2_cache=size)), "bytes") for size in ("4MiB", "1MiB"))
    assert missed - cached == 9 * (4 * 1024 * 1024 - 2**20)
