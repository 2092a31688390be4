"""The user's own models, and when their weights are allocated."""

import pytest
import torch

from analyzer.cli.models import memory, weights

NETS = """
    import torch
    from torch import nn

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.fc = nn.Embedding(11, 7), nn.Linear(7, 5)

        def forward(self, ids, mask, scale=1.0):
            assert mask.all() and 0 <= ids.min() and ids.max() < 11
            return self.fc(self.table(ids)) * scale

    class Batch(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    class Sparse(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y[y.abs() >= 0]

    class Chancy(nn.Linear):
        def forward(self, x):
            return super().forward(x.expand(int(torch.randint(1, 9999, ())), 7))

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = nn.Parameter(torch.randn(3, 3))
            self.register_buffer("turn", torch.ones(3, dtype=torch.complex64))

        def forward(self, x):
            assert self.turn.is_complex()
            return x @ self.a @ self.b

    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.bool)
    instance = nn.Linear(7, 5)

    def tensor(): return nn.Linear(7, 5), torch.ones(2, 3, 7)
    def positional(): return Pair(), (ids, mask)
    def flat(): return Pair(), ids, mask
    def keywords(): return Pair(), {"ids": ids, "mask": mask, "scale": 2.0}
    def both(): return Pair(), (ids,), {"mask": mask}
    def batch(): return Batch(7, 5), {"x": torch.ones(2, 3, 7)}
    def exported(): return torch.export.export(nn.Linear(7, 5), (torch.ones(2, 3, 7),))
    def moved(): return nn.Linear(7, 5).to("cpu").cpu(), torch.ones(2, 3, 7)
    def reads():
        model, x = tensor()
        model.bias[0].item()
        return model, x
    def chatty():
        print("hello")
        return tensor()
    def loads():
        model, x = tensor()
        model.load_state_dict({"weight": torch.ones(5, 7), "bias": torch.ones(5)})
        return model, x

    def sized(seq=3): return nn.Linear(7, 5), torch.ones(seq, 2, 7)
    def tokens(): return nn.Sequential(nn.Embedding(11, 7), nn.Linear(7, 5))
    def digits(): return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 10))
    def recurrent(): return nn.LSTM(7, 5)
    def chancy(): return Chancy(7, 5)
    def sparse(): return Sparse(7, 5)
    def huge(): return nn.Linear(2**20, 2**20)
    def huge_sparse(): return Sparse(2**20, 2**20)
    def needy(width): return nn.Linear(width, 5)
    def weights(): return nn.Linear(7, 5).state_dict()
"""


@pytest.fixture(autouse=True)
def nets(cli):
    cli.write("nets.py", NETS)


@pytest.mark.parametrize(
    "name",
    [
        *["tensor", "positional", "flat", "keywords", "both", "batch", "exported", "moved", "chatty", "loads"],
        "reads",
        "tensor()",
        "instance --input 2x3x7",
        "Pair --input 2x3:int64 --input mask=2x3:bool",
        "Pair --input ids=2x3 --input mask=2x3",
        "tokens --batch 2 --seq 3",
    ],
)
def test_the_ways_to_give_a_model_and_its_inputs(cli, name):
    assert cli.report(f"nets.py:{name}").macs == 2 * 3 * 7 * 5
    assert cli.last.out.startswith("Model: ")
    assert ("real weights" in cli.last.err) == (name in ("reads", "exported"))


def test_sizes_reach_the_inputs_or_the_factory(cli):
    assert [spec.shape for spec in cli.report("nets.py:both --batch 4 --seq 9").inputs] == [(4, 9), (4, 9)]
    assert [spec.shape for spec in cli.report("nets.py:sized --seq 9").inputs] == [(9, 2, 7)]
    assert cli.report("nets.py:tensor --dtype half").inputs[0].dtype == "float16"


def test_a_parameter_in_two_places_counts_once_and_complex_buffers_stay_so(cli):
    report = cli.report("nets.py:Tied --input 2x3 --dtype bfloat16")
    assert (report.params, report.memory.params, report.macs) == (9, 2 * 9, 2 * 2 * 3 * 3)


def test_modules_packages_and_files_of_one_name(cli):
    cli.write("cli_package/__init__.py", "")
    cli.write("cli_package/sizes.py", "WIDTH = 9")
    cli.write(
        "cli_package/net.py", "from torch import nn\nfrom .sizes import WIDTH\nbuild = lambda: nn.Linear(WIDTH, 2)"
    )
    assert cli.report("cli_package.net:build").macs == cli.report("cli_package/net.py:build").macs == 9 * 2
    for folder, width in (("old", 3), ("new one", 4)):
        cli.write(f"{folder}/json.py", f"from torch import nn\nbuild = lambda: nn.Linear({width}, 2)")
    assert ["MACs", "6", "8", "+2", "+33.3%"] in map(
        str.split, cli("diff old/json.py:build 'new one/json.py:build'").out.splitlines()
    )


def test_a_count_that_depends_on_chance_is_the_same_on_each_run(cli):
    counts = set()
    for seed in range(3):
        torch.manual_seed(seed)
        counts.add(cli.report("nets.py:chancy").macs)
    assert len(counts) == 1


def test_four_terabytes_of_weights_are_never_allocated(cli):
    assert cli.report("nets.py:huge").macs == 2**40
    assert "take 4 TiB; add --real-weights" in cli.error("nets.py:huge_sparse")


def test_a_model_that_needs_values_gets_real_weights_up_to_a_limit(cli, monkeypatch):
    assert cli.report("nets.py:sparse").macs == 7 * 5
    assert "built with real weights" in cli.last.err
    monkeypatch.setattr(weights, "UNASKED_LIMIT", 7 * 5 * 4 - 1)
    for line in ("nets.py:sparse", "nets.py:reads", "nets.py:tensor --tracer jit"):
        assert "add --real-weights" in cli.error(line)
        assert cli(f"{line} --real-weights").status == 0
    monkeypatch.setattr(memory, "free_memory", lambda: 100)
    assert "this machine's memory" in cli.error("nets.py:sparse --real-weights")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("nets.py", "such as nets.py:build"),
        ("absent.py:build", "no file named 'absent.py'"),
        ("nets.py:tensr", "did you mean 'tensor'"),
        ("absent_package.net:build", "no Python module named 'absent_package'"),
        ("broken.py:build", "ModuleNotFoundError at broken.py:1: No module named 'absent_library'"),
        ("nets.py:needy", "needs a value for width; add --arg width=VALUE"),
        ("nets.py:needy --arg widht=3", "choose from 'width'"),
        ("nets.py:tensor --arg width=3", "it takes no arguments"),
        ("nets.py:instance --arg width=3", "it is built already"),
        ("nets.py:sized --arg seq=3 --seq 4", "keep one"),
        ("nets.py:needy --arg width=3 --arg width=4", "gives width twice"),
        ("nets.py:tensor --revision main", "not on the Hugging Face hub"),
        ("nets.py:weights", "must return a torch.nn.Module"),
        ("nets.py:Pair", "--input"),
        ("nets.py:recurrent", "--input"),
        ("nets.py:digits", "1x1x224x224 was a guess from the first layer; pass the right one with --input"),
        ("nets.py:tokens --resolution 8", "--resolution does not apply"),
        ("nets.py:tokens --seq 1000000 --batch 1000", "keep it under 2 GiB"),
    ],
)
def test_bad_factories(cli, line, advice):
    cli.write("broken.py", "import absent_library")
    assert advice in cli.error(line)


def test_arguments_reach_a_function_or_a_class_in_every_subcommand(cli):
    assert cli.report("nets.py:needy --arg width=3").macs == 3 * 5
    linear = "torch.nn:Linear --arg in_features=7 --arg out_features=5 --arg bias=false"
    assert cli.report(linear).params == 7 * 5
    assert cli(f"check {linear} --params 35").status == 0
    assert "MACs = 35*batch" in cli(f"scale {linear} --vary batch=1,2,3").out
    assert "No module's counts differ" in cli("diff nets.py:needy nets.py:needy --arg width=3").out
    assert "Linear" in cli(f"profile {linear} --repeats 1 --peak-flops 1T --bandwidth 1G").out


def test_a_count_that_needs_values_says_whose_they_were(cli):
    assert "trained weights" in cli.report("nets.py:sparse").notes[-1]
    assert not cli.report("nets.py:tensor --real-weights").notes
    profiled = cli("profile nets.py:sparse --warmup 0 --repeats 1 --peak-flops 1T --bandwidth 1G")
    assert "these very weights" in profiled.out


def test_from_pretrained_is_called_once_at_any_size_and_gets_tokens(cli, monkeypatch):
    library = pytest.importorskip("transformers")
    config = library.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=11, bos_token_id=0, eos_token_id=0)
    library.GPT2LMHeadModel(config).save_pretrained("trained")
    cli.write(
        "trained.py",
        """
        from transformers import GPT2LMHeadModel

        def build():
            print("called")
            return GPT2LMHeadModel.from_pretrained("trained").to("cpu")
        """,
    )
    monkeypatch.setattr(weights, "UNASKED_LIMIT", 1)
    assert cli.report("trained.py:build --seq 5").macs == 5 * (12 * 8 * 8 + 2 * 5 * 8 + 8 * 11)
    assert cli.last.err.count("called") == 1
    assert cli.report("trained.py:build --past 5").macs == 12 * 8 * 8 + 2 * 6 * 8 + 8 * 11
    monkeypatch.setattr(memory, "free_memory", lambda: 100)
    assert "loads more weights than this machine's memory" in cli("trained.py:build").err


def test_a_factory_may_give_a_function(cli):
    cli.write(
        "calls.py",
        """
        import torch
        from torch import nn

        def build(steps=2):
            encoder, decoder = nn.Linear(7, 5), nn.Sequential(nn.Dropout(), nn.Linear(5, 3))
            return lambda x: [decoder(encoder(x)) for _ in range(steps)], torch.ones(4, 7)

        def bare():
            return build()[0]
        """,
    )
    report = cli.report("calls.py:build --steps 3 --batch 2 --dtype bf16")
    assert (report.total(module="encoder"), report.memory.params, report.mode) == (3 * 2 * 7 * 5, 2 * 58, "eval")
    assert cli.report("calls.py:bare --input 1x7 --train").memory.gradients == 4 * 58
    assert "return (function, inputs)" in cli.error("calls.py:bare")
    assert "no parameter of that name" in cli.error("calls.py:build --frames 2")
    assert "only models of transformers" in cli.error("calls.py:build --generate 2")
