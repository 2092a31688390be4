"""Stand-ins beside real tensors on torch's own database of operators, OpInfo. It runs only with --zoo."""

import contextlib
import itertools
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from analyzer import AnalysisError, analyze
from tests.nets import Net

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = 6  # of each operator
MOST_ACCEPTED = 10
# Stand-ins draw only the numbers that are asked for, and so other ones than a real run.
INDEFINITE = re.compile(
    "empty|rand|normal$|uniform|bernoulli|cauchy|exponential|geometric|multinomial|dropout|rrelu|attention|lowrank|fractional"
)


@pytest.fixture(scope="module")
def operators(request):
    if not request.config.getoption("zoo"):
        pytest.skip("pass --zoo")
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def arguments(sample):
    """A copy, since some operators write to theirs."""
    return tree_map_only(torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs))


def call(op, first, args, kwargs):
    return op(first, *args, **kwargs)


def on_stand_ins(op, sample, read):
    """What ``read`` makes of the operator's result in the first pass of an analysis."""
    seen = []
    analyze(Net(lambda m, *given: seen.append(read(call(op, *given)))), arguments(sample))
    return seen[0]


def cases(operators, dtype):
    for op in operators:
        if dtype in op.supported_dtypes("cpu"):
            torch.manual_seed(0)
            yield from ((op, sample) for sample in itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES))


def results(value):
    return [item for item in tree_leaves(value) if isinstance(item, torch.Tensor) and item.layout is torch.strided]


def differing(operators, dtype, read, same, context=contextlib.nullcontext):
    """How many cases torch can run, and the operators that ``read`` otherwise on stand-ins."""
    total, names = 0, set()
    for op, sample in cases(operators, dtype):
        with context():
            try:
                expected = read(call(op, *arguments(sample)))
            except Exception:
                continue
            total += 1
            if not same(on_stand_ins(op, sample, read), expected):
                names.add(op.full_name)
    return total, names


def test_calls_that_torch_rejects(operators, show):
    total, accepted = 0, []
    for op in operators:
        for wrong in op.error_inputs("cpu") if op.error_inputs_func else ():
            sample = wrong.sample_input
            with contextlib.suppress(Exception):
                call(op, sample.input, sample.args, sample.kwargs)
                continue
            total += 1
            with contextlib.suppress(AnalysisError):
                analyze(Net(lambda m, *given, op=op: call(op, *given)), (sample.input, sample.args, sample.kwargs))
                accepted.append(f"{op.full_name} ({str(wrong.error_regex)[:60]})")
    show(f"OpInfo: {len(accepted)} of {total} wrong calls are accepted: {', '.join(accepted)}")
    assert total > 500
    assert len(accepted) <= MOST_ACCEPTED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shapes_and_dtypes_under_autocast(operators, dtype, show):
    def read(result):
        return [(tuple(tensor.shape), tensor.dtype) for tensor in results(result)]

    total, names = differing(operators, dtype, read, list.__eq__, lambda: torch.autocast("cpu", torch.bfloat16))
    show(f"OpInfo: in {total} calls on {dtype} under autocast, {len(names)} operators differ in shape or dtype")
    assert total > 1000
    assert names == set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_values(operators, dtype, show):
    def read(result):
        return [tensor.tolist() for tensor in results(result)]

    def same(ours, theirs):
        pairs = [[torch.tensor(values, dtype=torch.complex128) for values in pair] for pair in zip(ours, theirs)]
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-3, equal_nan=True) for a, b in pairs)

    definite = [op for op in operators if not op.has_nondeterministic_output and not INDEFINITE.search(op.name)]
    total, names = differing(definite, dtype, read, same)
    show(f"OpInfo: in {total} calls on {dtype}, {len(names)} operators differ in their values")
    assert total > 1000
    assert names == set()
