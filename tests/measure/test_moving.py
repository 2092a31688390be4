"""``profile(device=)`` runs a copy on another device."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from analyzer import AnalysisError, profile
from tests.nets import Net, torchscript

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

QUICK = {"warmup": 0, "repeats": 1, "peak_flops": 1e12, "bandwidth": 1e11}
STEP = 3 * 5 * (3 + 5)  # a GRU(3, 5)'s MACs for one token
X, LENGTHS = torch.ones(4, 2, 3), torch.tensor([4, 3])


def macs(model, inputs, device="cuda:0"):
    result = profile(model, inputs, device=device, **QUICK)
    assert result.timings.device == device
    return result.report.macs


class Packer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 5)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths))[1]


@pytest.mark.parametrize("start", ["cpu", "cuda:0", "cuda:1"])
def test_lengths_stay_on_the_cpu(start):
    assert macs(Packer().to(start), (X.to(start), LENGTHS)) == (4 + 3) * STEP


def test_lengths_stay_on_the_cpu_for_torchscript():
    assert macs(torchscript("script")(Packer()), (X, LENGTHS)) == (4 + 3) * STEP


def test_only_the_integers_that_must_stay_do():
    def body(m, x, ids, source, target):
        seen.append([tensor.device.type for tensor in (ids, source, target)])
        return m.table(ids), m.packer(x, source), m.packer(x, target - 1)

    seen, model = [], Net(body, table=nn.Embedding(9, 3), packer=Packer())
    assert macs(model, (X, torch.tensor([1, 2]), LENGTHS, LENGTHS.clone())) == (4 + 3 + 3 + 2) * STEP
    assert seen[-1] == ["cuda", "cpu", "cpu"]


@pytest.mark.parametrize("first", [lambda x, at: x.tensor_split(at)[0], lambda x, at: x[: at.numpy()[0]]])
def test_other_integers_that_torch_wants_on_the_cpu(first):
    model = Net(lambda m, x, at: m.layer(first(x, at)), layer=nn.Linear(3, 5))
    assert macs(model, (X, torch.tensor([3]))) == 3 * 2 * 3 * 5


def test_a_model_that_cannot_run_there_gives_its_first_error():
    model = Net(lambda m, x, lengths: m.packer(x, lengths.to(x.device)), packer=Packer())
    with pytest.raises(AnalysisError, match="1D CPU int64 tensor"):
        macs(model, (X, LENGTHS))


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    model = Net(lambda m, batch: m.rnn(batch["packed"]), rnn=nn.GRU(3, 5))
    assert macs(model, {"packed": pack_padded_sequence(X, LENGTHS)}) == (4 + 3) * STEP


def test_lazy_layers_move():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyConv1d(2, 1))
    assert macs(model, torch.ones(4, 7)) == 4 * 7 * 5 + 5 * 4 * 2
    assert model[0].has_uninitialized_params()


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_data_parallel_moves(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = nn.DataParallel(nn.Linear(7, 5).cuda(), device_ids=[0, 1])
    assert macs(model, torch.ones(4, 7), device) == 4 * 7 * 5
    assert model.device_ids == [0, 1]


class NamesItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 5)

    def forward(self, x):
        x = x + torch.arange(7, device=x.device).to(x.device, x.dtype)
        with torch.autocast(x.device.type, torch.bfloat16):
            y = self.layer(x + torch.ones(7, device=x.device))
        return y.float()


@pytest.mark.parametrize("form", [lambda program: program, lambda program: program.module(), torch.export.unflatten])
@pytest.mark.parametrize(("start", "end"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_an_exported_program_moves(start, end, form):
    x = torch.ones(4, 7, device=start)
    model = form(torch.export.export(NamesItsDevice().to(start), (x,)))
    result = profile(model, x, device=end, **QUICK)
    assert (result.report.macs, result.timings.roof.dtype) == (4 * 7 * 5, "bfloat16")
    assert (model if isinstance(model, nn.Module) else model.module())(x).device == x.device


def test_the_cpu_work_of_a_gpu_program_stays_there():
    model = Net(lambda m, x: m.layer(x).cpu() + m.shift, layer=nn.Linear(7, 5)).cuda()
    model.shift = torch.ones(5)
    program = torch.export.export(model, (torch.ones(4, 7, device="cuda"),))
    report = profile(program, torch.ones(4, 7), device="cuda", **QUICK).report
    assert report.by_operator("bytes")["to"] == 2 * 4 * 4 * 5
