"""Models whose weights are really on a GPU, and files that were made from them."""

import zipfile

import pytest
import torch
from torch import nn

from analyzer import Report
from analyzer.measure.result import Profile
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu

QUICK = "--warmup 0 --repeats 1 --peak-flops 1T --bandwidth 100G"
FACTORIES = """
    import torch
    from torch import nn

    def vectors():
        return nn.Linear(7, 5).cuda()

    def tokens():
        return nn.Sequential(nn.Embedding(9, 7), nn.Linear(7, 5)).cuda()

    def with_example():
        return vectors(), torch.ones(1, 7, device="cuda")

    class Packer(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 5, batch_first=True)

        def forward(self, x, lengths):
            return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1]

    def packer():
        return Packer().cuda(), (torch.ones(1, 4, 3, device="cuda"), torch.tensor([4]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["", "--real-weights", "--tracer jit", f"profile {QUICK}"])
@pytest.mark.parametrize(
    ("model", "macs"),
    [
        ("vectors --input 2x7", 2 * 7 * 5),
        ("tokens --seq 3", 3 * 7 * 5),
        ("with_example --batch 2", 2 * 7 * 5),
        ("packer --batch 2", 2 * 3 * 5 * (3 + 5)),  # each length is made up as one
        ("packer --input 2x4x3 --input 2:int64", 2 * 3 * 5 * (3 + 5)),
    ],
)
def test_inputs_are_made_where_the_weights_are(cli, command, model, macs):
    cli.write("on_gpu.py", FACTORIES)
    status, _, err = cli(f"{command} on_gpu.py:{model} -o result.json")
    assert status == 0, err
    if command.startswith("profile"):
        result = Profile.load("result.json")
        assert (result.report.macs, result.timings.device) == (macs, "cuda:0")
    else:
        assert Report.load("result.json").macs == macs


class Attends(nn.Module):
    """Names its device in each way that export records."""

    def __init__(self, autocast):
        super().__init__()
        self.conv, self.norm, self.layer = nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.Linear(8, 8)
        self.constant, self.autocast = torch.ones(8, device="cuda"), autocast

    def forward(self, x):
        x = self.norm(self.conv(x)) + self.constant + torch.arange(8).to(x.device, x.dtype)
        with torch.autocast("cuda", enabled=self.autocast):
            x = self.layer(x + torch.ones(8, device=x.device))[:, None]
            return nn.functional.scaled_dot_product_attention(x, x, x).float()


SAMPLE_MACS = 8 * 6 * 6 + 6 * 8 * 8 + 2 * 6 * 6 * 8


def export_on_the_gpu(folder):
    x, batch = torch.ones(2, 6, 8, device="cuda"), ({0: torch.export.Dim("batch", max=1024)},)
    for name in ("plain", "autocast"):
        program = torch.export.export(Attends(name == "autocast").cuda().eval(), (x,), dynamic_shapes=batch)
        torch.export.save(program, folder / f"{name}.pt2")
    torch.export.save(program.run_decompositions({}), folder / "lowered.pt2")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("it tests what happens without a GPU")
    on_mock_gpu(export_on_the_gpu, folder := tmp_path_factory.mktemp("exported"))
    return folder


@needs_mock_gpu
@pytest.mark.parametrize("name", ["plain", "autocast", "lowered"])
def test_a_pt2_from_a_gpu_is_counted_without_one(cli, exported, name):
    report = cli.report(f"{exported}/{name}.pt2")
    assert report.macs == 2 * SAMPLE_MACS
    assert report.by_operator("bytes")["linear"] == (4 if name == "plain" else 2) * (2 * 2 * 6 * 8 + 8 * 8 + 8)
    assert any("exported on cuda:0" in note for note in report.notes)
    assert cli.report(f"{exported}/{name}.pt2 --batch 5 --device cuda").macs == 5 * SAMPLE_MACS


@needs_mock_gpu
def test_a_pt2_from_a_gpu_is_timed_on_the_cpu(cli, exported):
    assert cli(f"profile {exported}/plain.pt2 {QUICK}").status == 0


@needs_mock_gpu
def test_a_pt2_from_a_gpu_is_still_checked_for_pickled_objects(cli, exported):
    torch.save(((nn.ReLU(),), {}), "inputs.pt")
    inputs = (cli.folder / "inputs.pt").read_bytes()
    with zipfile.ZipFile(exported / "plain.pt2") as clean, zipfile.ZipFile("net.pt2", "w") as changed:
        for name in clean.namelist():
            changed.writestr(name, inputs if "ample_inputs" in name else clean.read(name))
    assert "holds pickled objects" in cli.error("net.pt2")
