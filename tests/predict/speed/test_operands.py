import pytest
import torch

from analyzer.graph import Placement
from analyzer.predict.speed.operands import innermost, is_channels_last, is_dense, stored_bytes, total_bytes
from handles import TensorSpec

X = torch.arange(2 * 3 * 4 * 5, dtype=torch.float32).view(2, 3, 4, 5)
VIEWS = {
    "whole": X,
    "transposed": X.transpose(1, 3),
    "channels last": X.contiguous(memory_format=torch.channels_last),
    "every other": X[..., ::2],
    "one channel": X[:, 1:2],
    "expanded": X[0, 0, 0].expand(7, 5),
    "windows": X.flatten().unfold(0, 4, 1),
    "one value": X[0, 0, 0, 0],
}


def placement(x, storage=0):
    return Placement(TensorSpec(tuple(x.shape)), x.stride(), x.storage_offset(), "cuda", storage)


@pytest.mark.parametrize("x", VIEWS.values(), ids=VIEWS)
def test_a_view_stores_its_distinct_elements_and_is_dense_if_they_have_no_gaps(x):
    distinct = x.unique()
    assert stored_bytes(placement(x)) == 4 * len(distinct)
    assert is_dense(placement(x)) == (x.numel() == len(distinct) == distinct.max() - distinct.min() + 1)


def test_the_innermost_dimension_has_the_smallest_step():
    assert [innermost(placement(x)) for x in VIEWS.values()] == [3, 1, 1, 3, 3, 1, 0, None]


@pytest.mark.parametrize("x", [X, VIEWS["channels last"], X[:, :1].clone(), X[..., :1, :1].clone()])
def test_channels_last_is_as_torch_says(x):
    assert is_channels_last(placement(x)) == x.is_contiguous(memory_format=torch.channels_last)


def test_an_operand_that_is_given_twice_is_read_once():
    assert total_bytes([placement(X), placement(X)]) == X.nbytes
    assert total_bytes([placement(X), placement(X, storage=1)]) == 2 * X.nbytes
