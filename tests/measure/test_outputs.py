import collections
import dataclasses
import math

import pytest
import torch
from torch import nn

from analyzer import dump_activations
from analyzer.measure import outputs

NAN, INF = math.nan, math.inf


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self):
        return self.make()


def dump(make, folder):
    entries = dump_activations(Returns(make), (), folder, layers="")["entries"]
    return entries, torch.load(folder / entries[0]["file"], weights_only=True)


@pytest.mark.parametrize(
    ("tensor", "figures"),
    [
        (torch.tensor([1.0, NAN, -3.0, INF, NAN, -INF, 8.0]), (-3, 8, 2, 2, 2)),
        (torch.tensor([NAN]), (None, None, None, 1, 0)),
        (torch.ones(0, 3), (None, None, None, 0, 0)),
        (torch.tensor(2.5), (2.5, 2.5, 2.5, 0, 0)),
        (torch.tensor([2**62 + 1, -(2**62)]), (-(2**62), 2**62 + 1, 0, 0, 0)),
        (torch.tensor([200, 250], dtype=torch.uint8), (200, 250, 225, 0, 0)),
        (torch.tensor([True, False, False, False]), (0, 1, 0.25, 0, 0)),
        (torch.tensor([3 + 4j, 1j, complex(NAN, 0)]).conj(), (1, 5, 3, 1, 0)),
        (torch.tensor([256, 1, 1], dtype=torch.bfloat16), (1, 256, 86, 0, 0)),
        (torch.tensor([6e4, 6e4], dtype=torch.float16), (6e4, 6e4, 6e4, 0, 0)),
        (torch.tensor([1e308] * 3, dtype=torch.float64), (1e308, 1e308, 1e308, 0, 0)),
        (torch.tensor([[0.0, 6.0], [2.0, 0.0]]).to_sparse(), (0, 6, 2, 0, 0)),
    ],
)
@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_kinds_of_tensor(tmp_path, monkeypatch, tensor, figures):
    monkeypatch.setattr(outputs, "_CHUNK", 2)
    (entry,), loaded = dump(lambda: tensor, tmp_path)
    assert tuple(entry[key] for key in ("min", "max", "mean", "nan_count", "inf_count")) == figures
    assert (entry["shape"], f"torch.{entry['dtype']}") == (list(tensor.shape), str(tensor.dtype))
    torch.testing.assert_close(loaded, tensor, rtol=0, atol=0, equal_nan=True)


def test_a_view_is_saved_without_the_rest_of_its_storage(tmp_path):
    _, loaded = dump(lambda: torch.arange(100_000.0)[5:8], tmp_path)
    assert (loaded.tolist(), loaded.untyped_storage().nbytes()) == ([5, 6, 7], 3 * 4)


def test_containers_and_subclasses_become_plain(tmp_path):
    class Marked(torch.Tensor):
        pass

    pair = collections.namedtuple("Pair", "first second")
    record = dataclasses.make_dataclass("Record", ["value", "cache"])

    def make():
        one = torch.ones(())
        jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(1) * 5], layout=torch.jagged)
        return {"a": pair(one.as_subclass(Marked), [None, 7, one * 2]), 3: record(one * 3, object()), "n": jagged}

    entries, loaded = dump(make, tmp_path)
    assert loaded == {"a": (1, [None, 7, 2]), 3: {"value": 3, "cache": None}, "n": [1, 5]}
    paths = [(["a", 0], 1), (["a", 1, 2], 2), ([3, "value"], 3), (["n", 0], 1), (["n", 1], 5)]
    assert [(entry["path"], entry["max"]) for entry in entries] == paths
