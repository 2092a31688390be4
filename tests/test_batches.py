"""The samples and tokens that are read from a model's inputs."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from analyzer import Gpu, estimate
from analyzer.batches import batch_of
from analyzer.trace import Job
from tests.nets import Net, dense
from tests.predict.speed.cards import card


def ids(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


def batch(model, *args, **kwargs):
    return batch_of(Job(model, args, kwargs))


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((torch.ones(3, 5),), {}, (3, None)),
        ((torch.ones(2, 3, 8, 9),), {}, (2, None)),
        ((ids(3, 7),), {}, (3, 3 * 7)),
        ((ids(3, 7, dtype=torch.int32),), {}, (3, 3 * 7)),
        ((ids(3, 7, dtype=torch.uint8),), {}, (3, None)),  # pixels
        ((ids(3, 7, dtype=torch.bool),), {}, (3, None)),
        ((ids(3, 7, 4),), {}, (3, None)),
        ((torch.ones(5),), {}, (None, None)),
        ((), {}, (None, None)),
        ((0.5, torch.ones(11), torch.ones(4, 5), torch.ones(6, 5)), {}, (4, None)),
        (([{"image": torch.ones(4, 5)}],), {}, (4, None)),
        ((), {"input_ids": ids(3, 7)}, (3, 3 * 7)),
        ((), {"inputs_embeds": torch.ones(3, 7, 16)}, (3, 3 * 7)),
        ((), {"input_ids": None, "inputs_embeds": torch.ones(3, 7, 16)}, (3, 3 * 7)),
        ((torch.ones(6, 3, 8, 9),), {"input_ids": ids(2, 7)}, (2, 2 * 7)),
        ((), {"attention_mask": ids(3, 101), "past_key_values": [torch.ones(3, 2, 100, 4)], "x": ids(3, 1)}, (3, 3)),
        ((), {"position_ids": ids(1, 7), "tokens": ids(3, 7)}, (3, 3 * 7)),
    ],
)
def test_the_batch_is_the_first_dimension_and_tokens_are_ids(args, kwargs, expected):
    assert batch(dense(5, 4), *args, **kwargs) == expected


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        lambda **options: nn.LSTM(6, 4, **options),
        lambda **options: nn.Sequential(nn.Dropout(), nn.GRU(6, 4, **options)),
        lambda **options: nn.TransformerEncoderLayer(6, 2, 8, **options),
    ],
)
def test_torchs_layers_for_sequences_say_where_the_batch_is(layer, batch_first):
    model = layer(batch_first=batch_first)
    assert batch(model, torch.ones(9, 3, 6)) == (9 if batch_first else 3, None)
    assert batch(model, torch.ones(9, 6)) == (1, None)


def test_a_recurrent_layer_says_nothing_of_inputs_that_it_cannot_take():
    model = Net(None, rnn=nn.GRU(6, 4), conv=nn.Conv2d(3, 6, 3))
    assert batch(model, torch.ones(2, 3, 8, 9)) == (2, None)
    assert batch(model, torch.ones(2, 50)) == (2, None)


def test_a_list_of_images_has_a_sample_for_each():
    model = Net(lambda m, images: m.conv(torch.stack(images)), conv=nn.Conv2d(3, 64, 3))
    assert batch(model, [torch.ones(3, 8, 9), torch.ones(3, 7, 5)]) == (2, None)
    assert batch(model, torch.ones(3, 8, 9)) == (1, None)
    found = estimate(model, ([torch.ones(3, 256, 256)] * 5,), gpu=card(memory="4MiB", context=0))
    assert found.time.samples == 5 and "5 samples" in found.table()
    assert [remedy.change for remedy in found.remedies] == ["bfloat16 weights"]


def test_a_list_of_unequal_tensors_shows_no_batch():
    assert batch(dense(5, 4), [torch.ones(9, 5), torch.ones(7, 5)]) == (None, None)
    assert batch(dense(5, 4), [torch.ones(2, 9, 5), torch.ones(2, 7, 5)]) == (2, None)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_recurrent_layer_behind_an_embedding_says_where_the_batch_is(batch_first, transposes):
    layers = {"embed": nn.Embedding(9, 6), "rnn": nn.LSTM(6, 4, batch_first=batch_first)}
    model = Net(lambda m, x: m.rnn(m.embed(x.T if transposes else x))[0], **layers)
    time = estimate(model, ids(35, 20), gpu="t4").time
    assert (time.samples, time.tokens) == (35 if batch_first != transposes else 20, 35 * 20)


def test_a_packed_batch_has_a_sample_for_each_sequence():
    assert batch(nn.LSTM(5, 7), pack_sequence([torch.ones(n, 5) for n in (6, 4, 1)])) == (3, None)
    assert batch(nn.Embedding(9, 5), x=pack_sequence([ids(n) for n in (6, 4, 1)])) == (3, 6 + 4 + 1)


def test_no_remedy_cuts_a_packed_batch():
    model = Net(lambda m, x: m.embed(x.data), embed=nn.Embedding(4096, 512, device="meta"))
    found = estimate(model, pack_sequence([ids(n) for n in (6, 4, 1)]), gpu=Gpu("small", "4MiB", context=0))
    assert [remedy.change for remedy in found.remedies] == ["bfloat16 weights"]


def test_an_exported_program_has_a_batch():
    x = torch.ones(3, 5)
    found = estimate(torch.export.export(dense(5, 4), (x,)), x, gpu="t4")
    assert found.samples_per_second == pytest.approx(3 / found.ms * 1e3)
