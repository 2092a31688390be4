"""Each optimizer's state and temporaries, against arithmetic and against the real one on the mock GPU."""

import importlib.util
from itertools import accumulate

import pytest

from analyzer.analysis.memory import OPTIMIZER_STATES
from analyzer.errors import AnalysisError
from analyzer.predict.optimizers import OPTIMIZERS, plain_name, state_bytes, step_of
from handles import TensorSpec
from tests.mock_gpu import needs_mock_gpu, needs_modelled_torch, on_mock_gpu

SHAPES = [(96, 50), (50,), (5, 3, 7, 2), (), (64, 64), (4095,), (33, 200)]
PARAMETERS = {
    "float32": [TensorSpec(shape) for shape in SHAPES],
    "bfloat16": [TensorSpec(shape, "bfloat16") for shape in SHAPES],
    "mixed": [TensorSpec(shape, ("bfloat16", "float32")[index % 2]) for index, shape in enumerate(SHAPES)],
    "complex": [TensorSpec((30, 7), "complex64"), TensorSpec((11, 3)), TensorSpec((9,), "complex64")],
}
HAS_BITSANDBYTES = importlib.util.find_spec("bitsandbytes") is not None
CASES = [
    (name, dtypes, master_weights)
    for name in OPTIMIZERS
    for dtypes in PARAMETERS
    for master_weights in (False, True)
    if (dtypes != "complex" or name in OPTIMIZER_STATES) and (HAS_BITSANDBYTES or "8bit" not in name)
]


@pytest.mark.parametrize(
    ("name", "state", "temporaries"),
    [
        ("sgd", 0, 0),
        ("sgd-momentum", (100 * 70 + 70) * 2, 0),
        ("adamw", 2 * (100 * 70 + 70) * 2, (100 * 70 + 70) * 2),
        ("adamw-fused", 2 * (100 * 70 + 70) * 2 + 2 * 4, 0),
        # 7,000 elements are 28 blocks of 256. The bias is too small to be quantized.
        ("adamw-8bit", 2 * (100 * 70 + 28 * 4) + 2 * 70 * 4 + 2 * 256 * 4, 0),
        # The matrix's means and its update are still there when the bias gets its squares and its update.
        ("adafactor", (100 + 70 + 70) * 2, (100 + 70 + 100 * 70 + 70 + 70) * 2),
    ],
)
def test_a_linear_layer_in_bfloat16(name, state, temporaries):
    parameters = [TensorSpec((100, 70), "bfloat16"), TensorSpec((70,), "bfloat16")]
    assert state_bytes(name, parameters) == state
    levels = [0, *accumulate(change.nbytes for change in step_of(name, parameters, first=False).changes)]
    assert (max(levels), levels[-1]) == (temporaries, 0)


def test_master_weights_are_for_the_narrow_parameters_only():
    parameters = [TensorSpec((5, 7), "float16"), TensorSpec((3,)), TensorSpec((11,), "float64")]
    assert state_bytes("adam", parameters, master_weights=True) == 5 * 7 * 4 + 2 * (5 * 7 * 4 + 3 * 4 + 11 * 8)


def test_plain_names():
    plain = ["sgd", "sgd-momentum", "adam", "adamw", "adam", "adamw", None, None, None]
    assert [plain_name(name) for name in OPTIMIZERS] == plain
    assert set(plain) - {None} == set(OPTIMIZER_STATES)
    assert plain_name(None) is None


@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw-fused", "complex64"), ("adafactor", "complex128"), ("adam-8bit", "float64")]
)
def test_a_dtype_that_the_optimizer_refuses(name, dtype):
    with pytest.raises(AnalysisError, match=rf"cannot train a {dtype} parameter.*\[3, 5\]"):
        state_bytes(name, [TensorSpec((7,)), TensorSpec((3, 5), dtype)])


def real_optimizer(name, parameters):
    import torch

    if name.startswith("sgd"):
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9 if name == "sgd-momentum" else 0)
    if name == "adafactor":
        return torch.optim.Adafactor(parameters)
    kind = "AdamW" if name.startswith("adamw") else "Adam"
    if name.endswith("8bit"):
        import bitsandbytes

        return getattr(bitsandbytes.optim, kind + "8bit")(parameters)
    return getattr(torch.optim, kind)(parameters, fused=name.endswith("fused") or None)


def real_steps(name, dtypes, master_weights):
    """The bytes that each of two steps asks for and gives back, in order."""
    import torch

    weights = [torch.empty(s.shape, dtype=getattr(torch, s.dtype), device="cuda") for s in PARAMETERS[dtypes]]
    masters = [weight.float() if master_weights and weight.element_size() < 4 else weight for weight in weights]
    pairs = [(weight, master) for weight, master in zip(weights, masters) if master is not weight]
    optimizer, steps = real_optimizer(name, masters), []
    signs = {"alloc": 1, "free_completed": -1}
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        before = len(torch.cuda.memory._snapshot()["device_traces"][0])
        for weight, master in pairs:
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for weight, master in pairs:
            weight.copy_(master)
            master.grad = None
        trace = torch.cuda.memory._snapshot()["device_traces"][0][before:]
        steps.append([signs[entry["action"]] * entry["size"] for entry in trace if entry["action"] in signs])
    return steps


def all_real_steps():
    import torch

    ones = torch.ones(2, 2, device="cuda")
    ones @ ones  # cuBLAS takes its workspace here, and not in Adafactor's step
    results = {}
    for case in CASES:
        torch.cuda.memory._record_memory_history(context=None)
        results[case] = real_steps(*case)
        torch.cuda.memory._record_memory_history(None)
    return results


def allocations(changes):
    """Each allocation with the level that it brings, and the last level. Frees in a row have no order that matters."""
    levels = [0, *accumulate(changes)]
    return [(change, level) for change, level in zip(changes, levels[1:]) if change > 0], levels[-1]


@pytest.fixture(scope="module")
def measured():
    return on_mock_gpu(all_real_steps)


@needs_mock_gpu
@needs_modelled_torch
@pytest.mark.parametrize(("name", "dtypes", "master_weights"), CASES)
def test_every_allocation_of_two_steps_is_the_real_optimizers(measured, name, dtypes, master_weights):
    for first, real in zip((True, False), measured[name, dtypes, master_weights]):
        step = step_of(name, PARAMETERS[dtypes], first=first, master_weights=master_weights)
        assert allocations([change.nbytes for change in step.changes]) == allocations(real)
