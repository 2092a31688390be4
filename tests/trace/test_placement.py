"""The private torch names and error texts that moving a model relies on."""

import pytest
import torch
from torch import fx, nn

from analyzer.trace.torch_internals import placement
from tests.nets import Net


def test_export_records_operators_and_regions_of_autocast():
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.layer(x)
        return y.relu()

    nodes = torch.export.export(Net(body, layer=nn.Linear(7, 5)), (torch.ones(3, 7),)).graph.nodes
    assert [node.args[0] for node in nodes if placement.is_autocast_region(node.target)] == ["cpu"]
    assert [node.name for node in nodes if placement.is_operator(node.target)] == ["relu"]


def test_a_copy_with_its_own_graph_leaves_the_original():
    original = fx.symbolic_trace(lambda x: x + 1)
    twin = object.__new__(type(original))
    vars(twin).update(vars(original))
    placement.set_own_graph(twin, fx.symbolic_trace(lambda x: x * 5).graph)
    assert (original(2), twin(2), type(twin).__name__) == (3, 10, type(original).__name__)


@pytest.mark.gpu
@pytest.mark.parametrize("use", [nn.utils.rnn.pack_padded_sequence, torch.tensor_split, lambda _, sizes: sizes.numpy()])
def test_the_errors_that_ask_for_a_cpu_tensor(use):
    with pytest.raises((RuntimeError, TypeError), match=placement.WANTS_CPU_TENSOR):
        use(torch.ones(4, 2, device="cuda"), torch.tensor([4, 3], device="cuda"))
