"""Things that libraries of models do: graph batches, chunked losses, leaves in graphs, backends by class."""

import abc

import pytest
import torch
from torch import nn

from analyzer import FlopAnalyzer, analyze


class Rebinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(7, 5)

    def forward(self, data):
        data.x = self.fc(data.x)
        return data.x


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_an_input_whose_class_was_made_at_run_time_is_left_alone(tracer):
    batch = abc.ABCMeta("Batch", (abc.ABC,), {})()  # as torch_geometric makes DataBatch
    assert type(batch).__module__ == "abc"
    batch.x = x = torch.rand(3, 7)
    assert analyze(Rebinds(), batch, tracer=tracer).macs == 3 * 7 * 5
    assert batch.x is x


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss")
def test_the_chunked_loss_has_a_backward_pass():
    loss = nn.LinearCrossEntropyLoss(7, 11, options=nn.LinearCrossEntropyOptions(batch_chunk_size=4))
    report = analyze(loss, (torch.rand(12, 7, requires_grad=True), torch.randint(11, (12,))), backward=True)
    assert report.by_phase() == {"forward": 12 * 7 * 11, "backward": 2 * 12 * 7 * 11}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(7, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.b(self.a(x))


@pytest.mark.parametrize("tracer", ["auto", "dispatch", "jit"])
def test_children_of_a_leaf_in_a_graph_module_keep_their_work(tracer):
    class Leaves(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, Pair)

    root = nn.Sequential(Pair())
    model = torch.fx.GraphModule(root, Leaves().trace(root))  # as torch_geometric's to_hetero does
    report = analyze(model, torch.rand(3, 7), tracer=tracer)
    assert report.by_module() == {"": 135, "0": 135, "0.a": 3 * 7 * 5, "0.b": 3 * 5 * 2}
    assert not report.uncalled_modules
    assert FlopAnalyzer(model, torch.rand(3, 7), tracer=tracer).by_module()["0.a"] == 3 * 7 * 5


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_library_that_picks_its_backend_by_the_class_sees_torch(device):
    class Contracts(nn.Linear):
        def forward(self, x):
            if type(x).__module__.partition(".")[0] == "torch":  # as opt_einsum does
                return x @ self.weight.T
            return torch.as_tensor(x.detach().numpy() @ self.weight.detach().numpy().T)

    report = analyze(Contracts(7, 5, device=device), torch.rand(3, 7))
    assert (report.macs, report.notes) == (3 * 7 * 5, ())


class Packed(torch.Tensor):
    """A weight that looks like float32 and is stored as int8, as torchao's are."""

    @staticmethod
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.detach.default
        return cls(args[0].codes)


def test_a_wrapped_weight_counts_as_a_float_one_and_takes_its_stored_size():
    layer = nn.Linear(7, 5)
    layer.weight = nn.Parameter(Packed(torch.zeros(5, 7, dtype=torch.int8)), requires_grad=False)
    report = analyze(layer, torch.rand(3, 7))
    assert (report.macs, report.params, report.memory.params, report.notes) == (3 * 7 * 5, 35 + 5, 35 + 4 * 5, ())
    assert "Packed were differentiated as plain" in analyze(layer, torch.rand(3, 7), backward=True).notes[0]
