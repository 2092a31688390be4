"""analyzer.ptflops, beside hand formulas and the real library."""

import copy
import inspect
import io
import itertools
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from analyzer import AnalysisError
from analyzer.errors import AnalysisWarning
from analyzer.ptflops import FLOPS_BACKEND, flops_to_string, get_model_complexity_info, params_to_string
from tests.compat.nets import Swish, small_cnn, with_swish, with_unknown
from tests.nets import Net

aten = torch.ops.aten
LAYERS = (7 * 5 + 5) + (5 * 2 + 2)  # the count of with_swish on one row, and its parameters too
BACKENDS = pytest.mark.parametrize("backend", ["pytorch", "aten"])


@pytest.fixture
def ptflops():
    return pytest.importorskip("ptflops")


def count(model, shape, **options):
    return get_model_complexity_info(model, shape, False, False, **options)[0]


def add_outputs(module, inputs, output):
    module.__flops__ += output.numel()


def outputs(arguments, results):
    return results[0].numel()


def test_the_names_and_arguments_are_ptflops(ptflops):
    import analyzer.ptflops as ours

    assert sorted(ours.__all__) == sorted(ptflops.__all__)
    for name in ("get_model_complexity_info", "flops_to_string", "params_to_string"):
        mine, theirs = (inspect.signature(getattr(home, name)).parameters for home in (ours, ptflops))
        assert list(mine) == list(theirs)
        plain = [key for key in theirs if isinstance(theirs[key].default, int)]
        assert [mine[key].default for key in plain] == [theirs[key].default for key in plain]
    assert count(nn.ReLU(), (7,), backend=ptflops.FLOPS_BACKEND.ATEN) == 0


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_cnn_by_hand(device):
    model, size = small_cnn().train().to(device, torch.float64), 4 * 5 * 7
    model.head.bias.requires_grad_(False)
    products = size * (27 + 1) + 6 * (size + 1)
    result = get_model_complexity_info(model, (3, 7, 9), False, False)
    assert result == (products + 2 * size + size, (4 * 27 + 4) + 2 * 4 + size * 6)
    assert list(map(type, result)) == [int, int]
    assert count(model, (3, 7, 9), backend=FLOPS_BACKEND.ATEN) == products


@pytest.mark.parametrize(
    ("layer", "shape", "with_biases", "terms"),
    [
        (nn.ConvTranspose1d(4, 6, 3, stride=2), (4, 5), 4 * 5 * 6 * 3 + 6 * 11, 0),
        (nn.BatchNorm1d(4, affine=False), (4, 5), 0, 4 * 5),
        (nn.InstanceNorm1d(4, affine=True), (4, 5), 0, 2 * 4 * 5),
        (nn.GroupNorm(2, 4), (4, 5), 0, 2 * 4 * 5),
        (nn.LayerNorm(5), (4, 5), 0, 4 * 5),
        (nn.ReLU6(), (4, 5), 0, 4 * 5),
        (nn.LeakyReLU(inplace=True), (4, 5), 0, 4 * 5),
        (nn.GELU(), (4, 5), 0, 4 * 5),
        (nn.Softmax(1), (4, 5), 0, 4 * 5),
        (nn.MaxPool2d(2), (3, 4, 6), 0, 3 * 4 * 6),
        (nn.AdaptiveAvgPool2d(1), (3, 4, 6), 0, 3 * 4 * 6),
        (nn.Upsample(scale_factor=2), (3, 4, 6), 0, 3 * 8 * 12),
        (nn.RNN(8, 3, bias=False), (5, 8), 5 * 3 * (8 + 3), 5 * 3),
        (nn.GRU(8, 3), (5, 8), 5 * 3 * 3 * (8 + 3 + 2), 5 * 3 * 7),
        (nn.LSTM(8, 3, bidirectional=True), (5, 8), 2 * 5 * 4 * 3 * (8 + 3 + 2), 2 * 5 * 3 * 10),
        (Net(lambda m, x: F.scaled_dot_product_attention(x, x, x)), (2, 5, 8), 2 * 2 * 5 * 5 * 8, 2 * 5 * 5),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_terms(layer, shape, with_biases, terms):
    assert (count(layer, shape, backend="aten"), count(layer, shape)) == (with_biases, with_biases + terms)


def test_a_packed_sequence_counts_its_own_steps():
    model = Net(lambda m, x: m.rnn(pack_padded_sequence(x[0], [4, 1])), rnn=nn.GRU(8, 3))
    assert count(model, (4, 2, 8)) == (4 + 1) * 3 * (3 * (8 + 3 + 2) + 7)


def test_input_constructor():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    tokens, each = torch.ones(3, 5, dtype=torch.long), 5 * (4 * 2 + 2)
    assert count(model, (5,), input_constructor=lambda _: tokens) == each
    assert count(model, (5,), input_constructor=lambda _: {"input": tokens}) == 3 * each
    assert count(model, (5,), input_constructor=lambda _: tokens, backend="aten") == 3 * each


def test_a_pair_of_inputs_is_no_batch_of_two():
    model = Net(lambda m, pair: pair[0] @ pair[1])
    with pytest.warns(UserWarning, match="divide by 2") as caught:
        assert count(model, (3, 7), input_constructor=lambda shape: (torch.ones(shape), torch.ones(7, 5))) == 3 * 7 * 5
    assert caught[0].filename == __file__


def test_a_mapping_that_is_no_dict_is_one_argument():
    model = Net(lambda m, batch: batch["left"] @ batch["right"])
    batch = UserDict(left=torch.ones(3, 7), right=torch.ones(7, 5))  # as a tokenizer's result is
    with pytest.warns(UserWarning, match="UserDict .* divide by 2"):
        assert count(model, (7,), input_constructor=lambda _: batch) == 3 * 7 * 5


def test_an_array_is_a_batch_as_a_tensor_is():
    numpy = pytest.importorskip("numpy")
    model = Net(lambda m, array: m.fc(torch.tensor(array)), fc=nn.Linear(7, 5))
    assert count(model, (4, 7), input_constructor=lambda shape: numpy.ones(shape, "float32")) == 7 * 5 + 5


def test_a_hook_replaces_all_the_work_in_a_module():
    model = Net(lambda m, x: m.head(m.body_(x)), body_=with_swish(), head=nn.Linear(2, 4))
    assert count(model, (7,), custom_modules_hooks={Swish: add_outputs}) == LAYERS + 5 + (2 * 4 + 4)
    assert count(model, (7,), custom_modules_hooks={Swish: add_outputs, nn.Sequential: add_outputs}) == 2 + (2 * 4 + 4)


def test_leaving_work_out():
    model = Net(lambda m, x: F.relu(m.fc(x)), fc=nn.Linear(7, 5))
    assert count(model, (7,), ignore_modules=[nn.Linear]) == 5
    assert count(model, (7,), backend_specific_config={"count_functional": False}) == 7 * 5 + 5
    assert count(model, (7,), ignore_modules=[aten.addmm], backend="aten") == 0


def test_hooks_for_operators():
    hooks = {aten.sigmoid: outputs, aten.addmm: lambda arguments, results: arguments[2].numel()}
    assert count(with_swish(), (7,), custom_modules_hooks=hooks, backend="aten") == 7 * 5 + 5 + 5 * 2
    with pytest.raises(AnalysisError, match=r"the hook for aten\.mul raised"):
        count(with_swish(), (7,), custom_modules_hooks={aten.mul: lambda *_: None}, backend="aten")


@pytest.mark.parametrize(
    "options",
    [
        {"custom_modules_hooks": {aten.mul: outputs}},
        {"ignore_modules": [nn.Linear], "backend": "aten"},
        {"backend_specific_config": {"count_functionals": False}},
    ],
)
def test_an_option_without_effect_is_warned_of(options):
    with pytest.warns(UserWarning, match="has no effect"):
        assert count(with_swish(), (7,), **options) == LAYERS


@BACKENDS
def test_an_unknown_operator_is_warned_of(backend):
    stream = io.StringIO()
    with pytest.warns(AnalysisWarning, match="compat_tests::opaque x2") as caught:
        assert count(with_unknown(), (7,), backend=backend, verbose=True, ost=stream) == 7 * 5 + 5
    assert caught[0].filename == __file__
    assert "compat_tests::opaque" in stream.getvalue()


@BACKENDS
def test_a_model_that_fails_gives_nones_and_says_why(backend, capsys):
    assert get_model_complexity_info(with_swish(), (8,), backend=backend) == (None, None)
    assert "forward failed in module '0'" in capsys.readouterr().err


def test_bad_input():
    with pytest.raises(ValueError, match="choose from 'pytorch', 'aten'"):
        count(with_swish(), (7,), backend="jit")
    for shape in (7, (), ((7,), (7,)), (-1,)):
        with pytest.raises(ValueError, match="input_res must be"):
            count(with_swish(), shape)


@BACKENDS
def test_the_model_is_left_as_it_was(backend, capsys):
    model = small_cnn().train()
    state = copy.deepcopy(model.state_dict())
    before = repr(model), [set(vars(module)) for module in model.modules()]
    hooks = {nn.ReLU: add_outputs} if backend == "pytorch" else {aten.relu: outputs}
    get_model_complexity_info(model, (3, 7, 9), custom_modules_hooks=hooks, backend=backend)
    assert "KMac" in capsys.readouterr().out
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (repr(model), [set(vars(module)) for module in model.modules()]) == before
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flops_units": "MMac", "param_units": "K", "output_precision": 4},
        {"custom_modules_hooks": {Swish: add_outputs}, "as_strings": False},
        {"input_constructor": lambda shape: torch.ones(4, *shape)},
        {"backend": "aten"},
        {"backend": "aten", "custom_modules_hooks": {aten.sigmoid: outputs, aten.convolution: lambda x, y: len(x)}},
    ],
)
def test_results_and_printed_text_equal_ptflops(options, ptflops):
    def run(function):
        stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), Swish())
        model, stream = nn.Sequential(stem, nn.Flatten(), nn.Linear(4 * 5 * 7, 9)), io.StringIO()
        return function(model, (3, 7, 9), ost=stream, **options), stream.getvalue()

    assert run(get_model_complexity_info) == run(ptflops.get_model_complexity_info)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_equal_ptflops(kind, ptflops):
    model = kind(8, 3, num_layers=2, bidirectional=True)
    assert count(model, (5, 8)) == ptflops.get_model_complexity_info(model, (5, 8), False, False)[0]


def test_the_strings_equal_ptflops(ptflops):
    numbers = [10**power + step for power in range(14) for step in (-1, 0, 234)]
    for number, units in itertools.product(numbers, [None, "GMac", "MMac", "KMac", "B", "M", "K", "other"]):
        assert flops_to_string(number, units, 3) == ptflops.flops_to_string(number, units, 3)
        assert params_to_string(number, units) == ptflops.params_to_string(number, units)
