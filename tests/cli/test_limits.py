import pytest

from analyzer.cli.limits import check_counts
from analyzer.cli.models import builder
from analyzer.cli.options import Request


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("absent.py:f --seq 100000000", "16,777,216"),
        ("absent.py:f --past 100000000", "16,777,216"),
        ("absent.py:f --batch 100000000", "16,777,216"),
        ("profile absent.py:f --resolution 224x1000000", "65,536"),
        ("scale absent.py:f --vary seq=1,100000000", "16,777,216"),
        ("absent.py:f --arg n_layer=10000000", "10,000"),
        ("absent.py:f --arg depth=1e7", "10,000"),
        ("absent.py:f --arg depths=2,2,10000000", "10,000"),
        ("absent.py:f --arg text_config.num_hidden_layers=10000000", "10,000"),
        ("absent.py:f --arg num_labels=1000000000", "4,194,304"),
    ],
)
def test_absurd_sizes_are_refused_before_the_model_is_looked_for(cli, line, limit):
    assert f"over the limit of {limit}" in cli.error(line)


def test_real_sizes_pass():
    Request(seq=10 * 2**20, past=10 * 2**20, batch=65536, resolution=(4320, 7680))
    check_counts({"num_layers": 1202, "layers": [784, 16384, 10], "n_routed_experts": 2048, "block_size": 2**20})


@pytest.mark.parametrize("layer", ["nn.Linear(2, 2)", "nn.ReLU()"])
def test_a_count_under_any_other_name_stops_the_build(cli, monkeypatch, layer):
    monkeypatch.setattr(builder, "MOST_PARTS", 100)
    cli.write("deep.py", f"from torch import nn\nbuild = lambda n: nn.ModuleList().extend({layer} for _ in range(n))")
    assert "over 100 modules or parameter tensors" in cli.error("deep.py:build --arg n=10000000")


def test_a_huge_table_of_indices_is_not_allocated(cli):
    cli.write(
        "table.py",
        """
        import torch

        def build(n):
            model = torch.nn.Linear(7, 5)
            model.register_buffer("positions", torch.arange(n * n))
            model.register_buffer("mask", torch.ones(n, n, dtype=torch.bool))
            return model
        """,
    )
    assert cli.report("table.py:build --arg n=1000000").macs == 7 * 5
