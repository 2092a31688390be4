from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from analyzer.predict.optimizers import OPTIMIZERS
from analyzer.predict.speed.optimizers import step
from handles import TensorSpec
from tests.predict.speed.cards import total

SHAPES = (24, 40), (56,)
N = 24 * 40 + 56


def parameters(dtype="float32"):
    return [TensorSpec(shape, dtype) for shape in SHAPES]


class Traffic(TorchDispatchMode):
    """The bytes of each of torch's foreach kernels, but for the one that counts steps on the host."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "foreach" in func.name() and args[0][0].dim():
            lists = {tuple(map(id, arg)): arg for arg in args if isinstance(arg, list) and torch.is_tensor(arg[0])}
            self.kernels.append(sum(x.nbytes for tensors in (*lists.values(), result or args[0]) for x in tensors))
        return result


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("sgd", torch.optim.SGD),
        ("sgd-momentum", partial(torch.optim.SGD, momentum=0.9)),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
    ],
)
def test_it_has_the_kernels_and_bytes_of_torchs_foreach_step(name, optimizer):
    weights = [torch.ones(shape) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    real = optimizer(weights, lr=0.1, foreach=True)
    real.step()
    with Traffic() as seen:
        real.step()
    found = step(name, parameters(), master_weights=False)
    assert (total(found, "launches"), total(found, "bytes")) == (len(seen.kernels), pytest.approx(sum(seen.kernels)))


@pytest.mark.parametrize(
    ("name", "dtype", "read", "written"),
    [
        ("adamw-fused", "float32", 4 * 4, 3 * 4),  # the weight, its gradient and two moments
        ("adamw-fused", "bfloat16", 4 * 2, 3 * 2),
        ("adamw-8bit", "float32", 2 * 4 + 2, 4 + 2),
    ],
)
def test_a_fused_step_touches_each_tensor_once(name, dtype, read, written):
    assert total(step(name, parameters(dtype), master_weights=False), "bytes") == (read + written) * N


def test_master_weights_are_updated_in_float32_between_two_casts():
    assert total(step("sgd", parameters("bfloat16"), master_weights=True), "bytes") == (2 * (2 + 4) + 3 * 4) * N
    assert total(step("sgd", parameters(), master_weights=True), "bytes") == 3 * 4 * N


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_many_parameters_take_more_launches_and_none_is_left_out(name):
    few, many = (step(name, parameters() * copies, master_weights=False) for copies in (1, 101))
    assert total(many, "bytes") == pytest.approx(101 * total(few, "bytes"))
    assert total(many, "launches") > total(few, "launches") > 0
