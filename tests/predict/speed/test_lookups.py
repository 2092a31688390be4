import pytest
import torch
import torch.nn.functional as F

from tests.predict.speed.cards import SMS, backward_demands, demands, floats, halves, ids, total

X = 2 * 3 * 9 * 11


@pytest.mark.parametrize(
    ("function", "nbytes", "elements"),
    [
        (lambda x: F.avg_pool2d(x, (3, 2), 2), 4 * (X + 2 * 3 * 4 * 5), 2 * 3 * 4 * 5 * 3 * 2),
        (lambda x: F.max_pool2d(x, 3, 2), 4 * X + (4 + 8) * 2 * 3 * 4 * 5, 2 * 3 * 4 * 5 * 3 * 3),
        (lambda x: F.avg_pool3d(x, 3), 4 * (X + 2 * 1 * 3 * 3), 2 * 1 * 3 * 3 * 3**3),
        (lambda x: F.adaptive_avg_pool2d(x, (3, 1)), 4 * (X + 2 * 3 * 3), X),
        (lambda x: F.interpolate(x, scale_factor=(2, 3)), 4 * (X + 2 * 3 * X), 2 * 3 * X),
    ],
)
def test_windows(function, nbytes, elements):
    (found,) = demands(function, floats(2, 3, 9, 11))
    assert (found.bytes, found.elements) == (nbytes, elements)


def test_interpolating_a_small_image_idles_the_chip_unless_the_channels_are_last():
    def elements(x):
        return total(demands(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), x), "elements")

    assert elements(floats(2, 3, 9, 11).contiguous(memory_format=torch.channels_last)) == 4 * X
    assert elements(floats(2, 3, 9, 11)) == elements(floats(2, 3, 5, 4)) > 2 * 3 * SMS * 32
    assert elements(floats(2, 3, 900, 1100)) == 4 * 2 * 3 * 900 * 1100


def test_an_embedding_reads_only_its_rows_but_its_gradient_fills_the_table():
    operands = ids(3, 5), floats(1000, 16)
    assert total(demands(F.embedding, *operands), "bytes") == 8 * 3 * 5 + 2 * 4 * 3 * 5 * 16
    backward = backward_demands("embedding", F.embedding, *operands)
    assert total(backward, "bytes") == 8 * 3 * 5 + 4 * 3 * 5 * 16 + 4 * 1000 * 16


@pytest.mark.parametrize(
    ("function", "read", "entries"),
    [
        (lambda x, i, rows: x.index_copy_(0, i, rows), 8 * 4 + 2 * 4 * 6, 4 * 6),
        (lambda x, i, rows: x.index_put_((i,), rows), 8 * 4 + 2 * 4 * 6, 4 * 6),
        (lambda x, i, rows: x.index_put_((i,), rows[0]), 8 * 4 + 2 * 6, 4 * 6),
        (lambda x, i, rows: x.index_put_((i,), rows[0, 0]), 8 * 4 + 2, 4 * 6),
        (lambda x, i, rows: x.index_put_((i[:, None], i[:3]), rows[0, 0]), 8 * (4 + 3) + 2, 4 * 3),
        (lambda x, i, rows: x.__setitem__((slice(None), i), rows[0, 0]), 8 * 4 + 2, 1000 * 4),
        (lambda x, i, rows: x.scatter_(0, i[:, None], 1.0), 8 * 4, 4),
        (lambda x, i, rows: x.scatter_add_(0, i[:, None].expand(4, 6), rows), 8 * 4 + 2 * 4 * 6, 4 * 6),
    ],
)
def test_in_place_only_the_entries_that_are_hit_are_written(function, read, entries):
    (found,) = demands(function, halves(1000, 6), ids(4), halves(4, 6))
    assert (found.bytes, found.elements, found.launches) == (read + 2 * entries, entries, 1)


def test_a_mask_may_hit_any_entry():
    found = demands(lambda x, mask: x.index_put_((mask,), x[0, 0]), halves(1000, 6), floats(1000, dtype=torch.bool))
    assert total(found, "elements") == 1000 * 6


def test_out_of_place_the_whole_tensor_is_copied_first():
    (found,) = demands(lambda x, i, rows: x.index_add(0, i, rows), halves(1000, 6), ids(4), halves(4, 6))
    assert (found.bytes, found.launches) == (2 * 2 * 1000 * 6 + 8 * 4 + 2 * 4 * 6, 2)


def test_a_loss_picks_one_score_for_each_target_but_its_gradient_has_them_all():
    operands = floats(6, 1000), ids(6)
    assert total(demands(F.nll_loss, *operands), "bytes") < 6 * 32
    assert total(backward_demands("nll_loss", F.nll_loss, *operands), "bytes") == pytest.approx(4 * 6 * 1000, rel=0.01)


def test_a_sort_moves_values_and_indices_once_for_each_byte_and_topk_only_reads():
    assert total(demands(torch.sort, floats(6, 5000)), "bytes") == 4 * 2 * (4 + 8) * 6 * 5000
    assert total(demands(torch.sort, halves(6, 5000)), "bytes") == 2 * 2 * (2 + 8) * 6 * 5000
    assert total(demands(lambda x: x.topk(3), floats(6, 5000)), "bytes") == 4 * 4 * 6 * 5000
